"""Inside each Python kernel: what happens before and after a cell."""

import os
import random
import sys
from collections.abc import Mapping
from typing import Any

from . import formats
from .sandbox import SandboxWatch


def load_ipython_extension(shell: Any) -> None:
    """Register the hooks and result formats. IPython calls this function."""
    sandbox = SandboxWatch()
    hidden: dict[str, str | None] = {}

    def before_cell() -> None:
        if sandbox.was_cloned():
            _reseed()
        _set_env(sandbox.env_changes())
        for_this_cell = shell.kernel.get_parent()["metadata"].get("env", {})
        hidden.update({name: os.environ.get(name) for name in for_this_cell})
        _set_env(for_this_cell)

    def after_cell() -> None:
        _set_env(hidden)
        hidden.clear()

    shell.events.register("pre_execute", before_cell)
    shell.events.register("post_execute", after_cell)
    formats.register(shell.display_formatter.mimebundle_formatter)


def _reseed() -> None:
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _set_env(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
