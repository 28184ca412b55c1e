"""What has become of the sandbox around a kernel, which may have started before it existed."""

import json
import os
import socket
from pathlib import Path


class SandboxWatch:
    def __init__(self) -> None:
        self._hostname = socket.gethostname()
        self._template_env = dict(os.environ)
        self._env: dict[str, str] = {}

    def was_cloned(self) -> bool:
        """True once in each new sandbox or fork."""
        before, self._hostname = self._hostname, socket.gethostname()
        return before != self._hostname

    def env_changes(self) -> dict[str, str | None]:
        """Only changes, so that what a cell has set stays. None means that it is to be unset."""
        before, self._env = self._env, self._read_env()
        removed = {name: self._template_env.get(name) for name in before.keys() - self._env.keys()}
        return removed | dict(self._env.items() - before.items())

    def _read_env(self) -> dict[str, str]:
        try:
            return dict(json.loads(Path(self._template_env["FIREYARD_ENV_FILE"]).read_bytes()))
        except FileNotFoundError:
            return {}
