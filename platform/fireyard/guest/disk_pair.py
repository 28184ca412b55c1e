"""The `disk.*` calls, which run in a disposable VM that has copies of a sandbox's disks."""

import json
import os
import threading
from itertools import islice

from . import linux
from .errors import CallError, printable
from .framing import WINDOW_BYTES, Message
from .volumes import await_drive

_ROOTS = ("/run/before", "/run/after")
_READ_ONLY_AND_INERT = 0x1 | 0x2 | 0x4 | 0x8  # ro, nosuid, nodev, noexec


class DiskPair:
    """Compares two disks, once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._devices: list[str] = []
        self._changes: bytes | None = None
        self._is_complete = False

    def mount(self, *, sizes: list[int]) -> None:
        """Mount the two disks. The kernel replays a journal even for a read-only mount."""
        with self._lock:
            for slot in range(len(self._devices), len(sizes)):
                device = await_drive(slot, sizes[slot])
                os.makedirs(_ROOTS[slot], exist_ok=True)
                try:
                    # Otherwise the kernel skips a damaged directory, whose files then seem removed.
                    linux.mount(device, _ROOTS[slot], "ext4", _READ_ONLY_AND_INERT, "errors=panic")
                except OSError as error:
                    detail = f"its filesystem cannot be mounted: {error.strerror}"
                    raise CallError("guest_error", detail) from error
                self._devices.append(device)

    def compare(
        self, *, mounted_at: str, path: str, limits: dict[str, int], data: bytes = b""
    ) -> dict[str, bool]:
        """Find the changes, and keep them for `read_changes`."""
        # These are imported late, so that no sandbox's agent holds them in memory.
        from .inodes import ChangedBytes, InodeFilter
        from .patches import Describer
        from .tree_changes import find_changes

        with self._lock:
            if self._changes is None:
                describer = Describer(limits["patched_file_bytes"], limits["patch_bytes"])
                try:
                    inodes = InodeFilter(self._devices[0], self._devices[1], ChangedBytes(data))
                    changes = find_changes(_ROOTS, inodes, mounted_at, path)
                    found = list(islice(changes, limits["files"] + 1))
                    self._is_complete = len(found) <= limits["files"]
                    described = map(describer.describe, found if self._is_complete else [])
                    self._changes = "".join(f"{json.dumps(it)}\n" for it in described).encode()
                except OSError as error:
                    name = printable(error.filename or "its filesystem")[-200:]
                    detail = f"{name} cannot be read: {error.strerror}"
                    raise CallError("guest_error", detail) from error
            return {"is_complete": self._is_complete}

    def read_changes(self, *, offset: int) -> Message:
        """Return a window of the result."""
        return Message({}, (self._changes or b"")[offset : offset + WINDOW_BYTES])
