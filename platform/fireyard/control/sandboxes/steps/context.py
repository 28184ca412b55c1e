"""What a step needs in order to run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fireyard.control.egress.enforcement import Egress
from fireyard.control.runtime.background import Background
from fireyard.control.sandboxes.steps.launcher import Launcher
from fireyard.control.settings import ControlSettings
from fireyard.control.workers.client import Workers
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


@dataclass(frozen=True)
class StepContext:
    """The collaborators that the steps share."""

    database: Database
    workers: Workers
    egress: Egress
    launcher: Launcher
    background: Background
    settings: ControlSettings


Step = Callable[[StepContext, SandboxRow], Awaitable[SandboxRow | None]]
