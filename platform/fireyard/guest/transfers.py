"""The calls that move a file's bytes, a window at a time and by offset, so any can be repeated."""

import errno
import io
import os
import stat
from contextlib import suppress
from typing import Any

from . import linux
from .accounts import accessing, find_account
from .errors import RefusalError, printable, refusing_os_errors
from .files import REPLACING_SUFFIX, STAGING_PREFIX, Describer, make_parents
from .framing import WINDOW_BYTES, Message
from .streams import Streams


class _Upload:
    """A hidden file beside the destination, which takes its place only when it is whole."""

    def __init__(self, path: str, user: str, name: str) -> None:
        self.path = path
        self.user = user
        self.staging_path = os.path.join(os.path.dirname(path), STAGING_PREFIX + name)
        self.file = io.FileIO(self.staging_path, "x")

    def close(self) -> None:
        self.file.close()
        with suppress(OSError):  # It has taken the destination's place, or its folder is gone.
            os.unlink(self.staging_path)


class Transfers:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams

    def open_download(self, *, stream: str, lease_seconds: float, path: str, user: str) -> Message:
        """Describe the file. One that fits in a window comes with the reply."""
        with accessing(path, user) as path:
            _require_regular_file(path, os.stat(path))
            file = io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
            status = os.fstat(file.fileno())
            entry = Describer()(path, status)
            if status.st_size <= WINDOW_BYTES:
                # Read rather than trust the size: files under /proc and /sys misstate theirs.
                content = io.BufferedReader(file).read(WINDOW_BYTES + 1) or b""
                if len(content) > WINDOW_BYTES:
                    detail = f"{printable(path)} is longer than its size says. Download a copy."
                    raise RefusalError("invalid_path", detail, "path")
                return Message(entry | {"size": len(content)}, content)
        self._streams.open(stream, file, lease_seconds)
        return Message(entry)

    def download(self, *, stream: str, offset: int, length: int) -> Message:
        file = self._streams.get(stream, io.FileIO)
        return Message({}, os.pread(file.fileno(), length, offset))

    def open_upload(
        self,
        *,
        stream: str,
        lease_seconds: float,
        path: str,
        user: str,
        mode: int | None,
        size: int | None,
    ) -> None:
        with accessing(path, user) as path:
            if path.endswith("/"):
                raise OSError(errno.EISDIR, "")
            path = os.path.realpath(path)
            make_parents(path)
            old = _existing_writable_file(path)
            upload = _Upload(path, user, stream + REPLACING_SUFFIX if old else stream)
        self._streams.open(stream, upload, lease_seconds)
        descriptor = upload.file.fileno()
        with refusing_os_errors(path):
            if old:
                os.fchown(descriptor, old.st_uid, old.st_gid)
                os.fchmod(descriptor, old.st_mode & 0o777)
            if mode is not None:
                os.fchmod(descriptor, mode)
            room = os.fstatvfs(descriptor)
        if size and room.f_blocks and size > (free := room.f_bavail * room.f_frsize):
            detail = f"{printable(path)}: the upload has {size} bytes, and {free} are free."
            raise RefusalError("disk_full", detail, "path")

    def upload(self, *, stream: str, offset: int, data: bytes = b"") -> None:
        upload = self._streams.get(stream, _Upload)
        remaining = memoryview(data)
        with refusing_os_errors(upload.path):
            while remaining:
                written = os.pwrite(upload.file.fileno(), remaining, offset)
                remaining, offset = remaining[written:], offset + written

    def commit_upload(self, *, stream: str, offset: int, data: bytes = b"") -> dict[str, Any]:
        self.upload(stream=stream, offset=offset, data=data)
        upload = self._streams.get(stream, _Upload)
        with refusing_os_errors(upload.path), find_account(upload.user).accessing_files():
            os.rename(upload.staging_path, upload.path)
        entry = Describer()(upload.path, os.fstat(upload.file.fileno()))
        self._streams.close(stream)
        return entry


def _existing_writable_file(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    _require_regular_file(path, status)
    # A rename would replace even a file that the user may not write.
    if not linux.thread_may_write(path):
        raise OSError(errno.EACCES, "")
    return status


def _require_regular_file(path: str, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a device, pipe or socket"
        raise RefusalError("invalid_path", f"{printable(path)} is {kind}, not a file.", "path")
