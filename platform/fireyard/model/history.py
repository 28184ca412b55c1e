"""The command log, the steps of a sandbox with history, and the differences between steps."""

from datetime import datetime
from typing import Literal

from pydantic import Field, computed_field

from fireyard.model.fields import Model
from fireyard.model.network import EgressDecision
from fireyard.model.snapshots import SnapshotSource
from fireyard.model.templates import TemplateVersion

COMMANDS_ENDED_PATH = "/internal/v1/commands-ended"
KEPT_STATUSES = ("pending", "uploading", "stored")
"""A step with one of these statuses can be restored, if necessary after a wait for its upload."""

_COMMAND = (
    "The first 4 KiB of the command line. The value of an environment variable is shown as "
    "`[$NAME]`."
)
_CWD = "The working directory. `~` is the user's home."
_KEY = "The id of the API key that ran the command."


class LoggedCommand(Model):
    """An entry of a sandbox's command log."""

    id: str = Field(description="The command's id.")
    command: str = Field(description=_COMMAND)
    user: str
    cwd: str = Field(description=_CWD)
    env_names: list[str] = Field(description="The names of the variables that the request set.")
    key_id: str = Field(description=_KEY)
    started_at: datetime
    ended_at: datetime | None
    exit_code: int | None
    reason: str | None = Field(
        description="`exited`, `signalled`, `timed_out`, `out_of_memory`, `not_started`, or `lost` "
        "if the command disappeared, as in a rollback or a delete. Null while the command runs."
    )


class Step(Model):
    """The state of a sandbox after one command, and before the next. Step 0 has no command."""

    step: int
    previous: int | None = Field(description="The step that this step continued from.")
    is_abandoned: bool = Field(
        description="Whether the sandbox was rolled back to before this step. An abandoned step "
        "can still be restored."
    )
    status: str = Field(
        description="`pending`, `uploading` and then `stored`. A step that cannot be restored is "
        "`thinned`, `over_quota`, `lost` or `deleted`."
    )
    problem: str | None = Field(description="Why the step was lost, or why its upload is delayed.")
    command_id: str | None
    command: str | None = Field(description=_COMMAND)
    user: str | None
    cwd: str | None = Field(description=_CWD)
    key_id: str | None = Field(description=_KEY)
    started_at: datetime
    ended_at: datetime
    exit_code: int | None
    reason: str | None = Field(description="`exited`, `signalled`, `timed_out` or `out_of_memory`.")
    output: str | None = Field(
        description="The first and the last 2 KiB of stdout and stderr together."
    )
    overlaps_with: list[str] = Field(
        description="The ids of other commands that ran between this command's start and the "
        "capture. The step includes their changes so far."
    )
    egress: list[EgressDecision] = Field(
        [], description="The first 20 egress decisions since the step before."
    )
    omitted_egress: int = Field(0, description="How many more egress decisions there were.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_stored(self) -> bool:
        """Whether the step is in the object store, and so survives the loss of its host."""
        return self.status == "stored"


class FileChange(Model):
    """A file, link or directory that differs between two steps."""

    path: str
    change: Literal["added", "modified", "removed"]
    patch: str | None = Field(
        None, description="A unified diff, if patches were requested and the file is text."
    )
    note: str | None = Field(
        None, description="What a patch does not show, such as `mode 644 to 755` or `binary`."
    )


class CompareSnapshots(Model):
    """The control plane's request for one page of the files that differ between two snapshots."""

    before: SnapshotSource
    after: SnapshotSource
    release: TemplateVersion
    volume_paths: list[str]
    """Where each volume of the snapshots is mounted."""
    path: str
    with_patches: bool
    offset: int
    limit: int


class CommandsEnded(Model):
    """A worker's report that a command has ended with no client reading its exit."""

    host: str
    sandbox_id: str
