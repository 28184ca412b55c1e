"""Noticing changes to the sandbox. A kernel may have started in the template's boot snapshot."""

import json
import os
import socket
from pathlib import Path


class SandboxWatch:
    """Tracks the sandbox's identity and environment variables between cells."""

    def __init__(self) -> None:
        self._hostname = socket.gethostname()
        self._template_env = dict(os.environ)
        self._env: dict[str, str] = {}

    def was_cloned(self) -> bool:
        """Return True on the first call in each new sandbox or fork."""
        before, self._hostname = self._hostname, socket.gethostname()
        return before != self._hostname

    def env_changes(self) -> dict[str, str | None]:
        """Return the variables that changed since the last call. None means removed.

        Unchanged variables are left out, so that values set by a cell are kept.
        """
        before, self._env = self._env, self._read_env()
        removed = {name: self._template_env.get(name) for name in before.keys() - self._env.keys()}
        return removed | dict(self._env.items() - before.items())

    def _read_env(self) -> dict[str, str]:
        try:
            return dict(json.loads(Path(self._template_env["FIREYARD_ENV_FILE"]).read_bytes()))
        except FileNotFoundError:
            return {}
