"""The `watch.*` calls.

Events wait in the kernel's bounded inotify queue until the host asks for them. A slow reader
therefore costs the agent no memory, and gets the kernel's overflow event if it missed changes.
"""

import errno
import io
import os
import select
import struct
import threading
from contextlib import suppress
from typing import Any

from . import linux
from .accounts import Account, accessing, find_account
from .contents import REPLACING_SUFFIX, STAGING_PREFIX
from .errors import CallError, printable
from .framing import WINDOW_BYTES
from .streams import Streams

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _IGNORED, _ONLY_DIRECTORY, _IS_DIRECTORY = 0x4000, 0x8000, 0x1000000, 0x40000000
_TYPES_AND_CAUSES = {
    _CREATE: ("created", "made"),
    _MOVED_TO: ("created", "moved_in"),
    _MODIFY: ("modified", "written"),
    _ATTRIB: ("modified", "attributes"),
    _DELETE: ("removed", "deleted"),
    _MOVED_FROM: ("removed", "moved_out"),
}
_WATCHED = sum(_TYPES_AND_CAUSES)
_EVENT = struct.Struct("=iIII")
_READ_BYTES = 8 * 1024
_EVENTS_PER_READ = 256
_READS_PER_TAKE = 32
_OVERFLOW_EVENT = {"type": "overflow", "cause": "overflow", "path": ""}


class _Watch:
    def __init__(self, root: str, account: Account, recursive: bool) -> None:
        self.root = root
        self._account = account
        self._recursive = recursive
        self._inotify = io.FileIO(linux.inotify_init())
        self._directories: dict[int, str] = {}
        self._reading = threading.Lock()
        self._unacknowledged: list[dict[str, str]] = []
        self._offset = 0
        self._last_upload = (-1, "")
        self._add_tree("", found=None)

    def read(self, offset: int, wait: float) -> list[dict[str, str]]:
        """Acknowledge the events before `offset`, and return some that follow."""
        with self._reading:
            del self._unacknowledged[: offset - self._offset]
            self._offset = offset
            if not self._unacknowledged:
                if not self._directories:
                    detail = f"{printable(self.root)}: the watched directory was removed."
                    raise CallError("file_not_found", detail, "path")
                if self._has_records(wait) and not self._inotify.closed:
                    with self._account.accessing_files():
                        self._translate(self._inotify.read(_READ_BYTES) or b"")
            return self._unacknowledged[:_EVENTS_PER_READ]

    def take(self) -> list[dict[str, str]]:
        """Remove and return the pending events, for a reader that keeps no offset."""
        taken: list[dict[str, str]] = []
        for _ in range(_READS_PER_TAKE):
            if sum(len(event["path"]) for event in taken) > WINDOW_BYTES or (
                taken and not self._directories
            ):
                break
            events = self.read(self._offset, wait=0)
            with self._reading:
                del self._unacknowledged[: len(events)]
            taken += events
            if not self._unacknowledged and not self._has_records(wait=0):
                break
        return taken

    def close(self) -> None:
        # Removing the watches queues an event, which wakes a waiting read.
        for watch in list(self._directories):
            self._remove(watch)
        with self._reading:
            self._inotify.close()

    def _has_records(self, wait: float) -> bool:
        readable = select.poll()
        readable.register(self._inotify, select.POLLIN)
        return bool(readable.poll(wait * 1000))

    def _translate(self, records: bytes) -> None:
        start = 0
        while start < len(records):
            watch, mask, cookie, length = _EVENT.unpack_from(records, start)
            start += _EVENT.size + length
            name = os.fsdecode(records[start - length : start].rstrip(b"\0"))
            if mask & _OVERFLOW:
                self._unacknowledged.append(_OVERFLOW_EVENT)
                self._follow("", found=None)
            elif mask & _IGNORED:
                self._directories.pop(watch, None)
            elif name.startswith(STAGING_PREFIX):
                if mask & _MOVED_FROM:  # Its other half, with the same cookie, follows.
                    cause = "replaced" if name.endswith(REPLACING_SUFFIX) else "uploaded"
                    self._last_upload = (cookie, cause)
            elif name and watch in self._directories:
                self._report(os.path.join(self._directories[watch], name), mask, cookie)

    def _report(self, path: str, mask: int, cookie: int) -> None:
        kind, cause = _TYPES_AND_CAUSES[mask & _WATCHED]
        if cookie == self._last_upload[0]:
            cause = self._last_upload[1]
        self._unacknowledged.append({"type": kind, "cause": cause, "path": printable(path)})
        if not (self._recursive and mask & _IS_DIRECTORY):
            return
        if mask & (_CREATE | _MOVED_TO):
            self._follow(path, found=self._unacknowledged)
        elif mask & _MOVED_FROM:
            for watch, directory in list(self._directories.items()):
                if f"{directory}/".startswith(f"{path}/"):
                    self._remove(watch)

    def _follow(self, top: str, found: list[dict[str, str]] | None) -> None:
        try:
            self._add_tree(top, found)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass  # Either a later event reports the change, or the user may not read the folder.
        except OSError:  # The kernel's limit on watched directories.
            self._unacknowledged.append(_OVERFLOW_EVENT)

    def _add_tree(self, top: str, found: list[dict[str, str]] | None) -> None:
        """Watch `top` and its subdirectories. Report entries that already exist in `found`."""
        self._add(top)
        pending = [top] if self._recursive else []
        while pending:
            directory = pending.pop()
            with (
                suppress(FileNotFoundError, PermissionError),
                os.scandir(os.path.join(self.root, directory)) as entries,
            ):
                for entry in entries:
                    path = os.path.join(directory, entry.name)
                    if found is not None and not entry.name.startswith(STAGING_PREFIX):
                        if len(found) < 4 * _EVENTS_PER_READ:
                            is_file = entry.is_file(follow_symlinks=False)
                            cause = "found_file" if is_file else "made"
                            found.append(
                                {"type": "created", "cause": cause, "path": printable(path)}
                            )
                        elif found[-1] is not _OVERFLOW_EVENT:
                            found.append(_OVERFLOW_EVENT)
                    if entry.is_dir(follow_symlinks=False):
                        with suppress(FileNotFoundError, PermissionError):
                            self._add(path)
                            pending.append(path)

    def _add(self, directory: str) -> None:
        path = os.path.join(self.root, directory)
        watch = linux.inotify_add_watch(self._inotify.fileno(), path, _WATCHED | _ONLY_DIRECTORY)
        self._directories[watch] = directory

    def _remove(self, watch: int) -> None:
        self._directories.pop(watch, None)
        with suppress(OSError):  # The kernel has already dropped the watch.
            linux.inotify_remove_watch(self._inotify.fileno(), watch)


class Watches:
    """Opens and reads directory watches. Each watch is a stream."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams

    def open(
        self, *, stream: str, lease_seconds: float, path: str, user: str, recursive: bool
    ) -> None:
        """Start watching a directory as `user`."""
        account = find_account(user)
        with accessing(path, user) as path:
            try:
                watch = _Watch(path, account, recursive)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EMFILE):
                    raise
                detail = "The sandbox watches too many directories. Watch a smaller tree."
                raise CallError("invalid_path", detail, "path") from error
        self._streams.open(stream, watch, lease_seconds)

    def read(self, *, stream: str, offset: int, wait: float) -> dict[str, Any]:
        """Acknowledge the events before `offset`, and wait up to `wait` seconds for more."""
        watch = self._streams.get(stream, _Watch)
        return {"root": printable(watch.root), "events": watch.read(offset, wait)}

    def take(self, *, stream: str) -> dict[str, Any]:
        """Remove and return a watch's events, and renew its lease."""
        self._streams.renew(stream)
        watch = self._streams.get(stream, _Watch)
        return {"root": printable(watch.root), "events": watch.take()}
