"""Which paths on this machine an agent may copy from and to."""

import os
from pathlib import Path

from mcp.server.mcpserver.exceptions import ToolError


class AllowedFolders:
    """The folders that the user has named with --folder and --read-only-folder."""

    def __init__(self, writable: list[Path], read_only: list[Path]) -> None:
        self._writable = [folder.resolve() for folder in writable]
        self._read_only = [folder.resolve() for folder in read_only]

    def __bool__(self) -> bool:
        return bool(self._writable or self._read_only)

    def __str__(self) -> str:
        read_only = (f"{folder} (read-only)" for folder in self._read_only)
        return ", ".join([*map(str, self._writable), *read_only])

    def resolve(self, path: str, is_written: bool) -> Path:
        """Return the path with every link resolved, or raise if it is outside the folders.

        A relative path starts at the first folder.
        """
        folders = [*self._writable, *self._read_only]
        try:
            real = (folders[0] / Path(path).expanduser()).resolve()
        except (RuntimeError, ValueError) as error:
            raise ToolError(f"{path!r} is not a usable path: {error}.") from error
        # `resolve` stops following links at a loop, such as the first name in `loop/../link`.
        if any(map(os.path.islink, (real, *real.parents))):
            raise ToolError(f"{path!r} is not a usable path: it goes through a loop of links.")
        allowed = filter(real.is_relative_to, self._writable if is_written else folders)
        if (nearest := max(allowed, default=None)) is None:
            action = "write to" if is_written else "read"
            raise ToolError(f"You may not {action} {path!r}. The allowed folders are: {self}.")
        # A copy into a parent folder could also write inside a read-only folder.
        if is_written and any(
            real.is_relative_to(folder) or folder.is_relative_to(real)
            for folder in self._read_only
            if folder.is_relative_to(nearest)
        ):
            raise ToolError(f"{path!r} is in a read-only folder, or holds one. They are: {self}.")
        return real
