"""File downloads and uploads. Each call names an offset, so any call is safe to repeat."""

import errno
import io
import os
import stat
from dataclasses import dataclass
from typing import Any

from .accounts import Account, accessing, find_account
from .contents import StagedWrite, read_unsized, write_at
from .errors import CallError, printable, translating_os_errors
from .files import Describer, make_parents
from .framing import WINDOW_BYTES, Message
from .streams import Streams


@dataclass(frozen=True)
class _Download:
    file: io.FileIO
    content: bytes | None
    """The whole content, if the file misstates its size and so cannot be read by offset."""

    def read(self, offset: int, length: int) -> bytes:
        if self.content is None:
            return os.pread(self.file.fileno(), length, offset)
        return self.content[offset : offset + length]

    def close(self) -> None:
        self.file.close()


@dataclass(frozen=True)
class _Upload:
    staged: StagedWrite
    account: Account

    def close(self) -> None:
        self.staged.close()


class Transfers:
    """The `download.*` and `upload.*` calls. Each transfer is a stream."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams

    def open_download(self, *, stream: str, lease_seconds: float, path: str, user: str) -> Message:
        """Open and describe a file. If the file fits in one window, the reply has its content."""
        with accessing(path, user) as path:
            _require_regular_file(path, os.stat(path))
            file = io.FileIO(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
            status = os.fstat(file.fileno())
            entry = Describer()(path, status)
            # Files under /proc and /sys state a small size, whatever they contain.
            content = read_unsized(file) if status.st_size <= WINDOW_BYTES else None
        if content is not None:
            entry["size"] = len(content)
            if len(content) <= WINDOW_BYTES:
                file.close()
                return Message(entry, content)
        self._streams.open(stream, _Download(file, content), lease_seconds)
        return Message(entry)

    def download(self, *, stream: str, offset: int, length: int) -> Message:
        """Read one window of an open download."""
        return Message({}, self._streams.get(stream, _Download).read(offset, length))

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
        """Create a staging file. Fail at once if the disk has less than `size` bytes free."""
        with accessing(path, user) as path:
            if path.endswith("/"):
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            make_parents(os.path.realpath(path))
            staged = StagedWrite(path, mode)
        self._streams.open(stream, _Upload(staged, find_account(user)), lease_seconds)
        room = os.fstatvfs(staged.file.fileno())
        if size and room.f_blocks and size > (free := room.f_bavail * room.f_frsize):
            detail = f"{printable(path)}: the upload has {size} bytes, and {free} are free."
            raise CallError("disk_full", detail, "path")

    def upload(self, *, stream: str, offset: int, data: bytes = b"") -> None:
        """Write one window to the staging file."""
        staged = self._streams.get(stream, _Upload).staged
        with translating_os_errors(staged.path):
            write_at(staged.file, data, offset)

    def commit_upload(self, *, stream: str, offset: int, data: bytes = b"") -> dict[str, Any]:
        """Write the last window, and put the content in place."""
        self.upload(stream=stream, offset=offset, data=data)
        upload = self._streams.get(stream, _Upload)
        with translating_os_errors(upload.staged.path), upload.account.accessing_files():
            status = upload.staged.commit()
        self._streams.close(stream)
        return Describer()(upload.staged.path, status)


def _require_regular_file(path: str, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a directory" if stat.S_ISDIR(status.st_mode) else "a device, pipe or socket"
        raise CallError("invalid_path", f"{printable(path)} is {kind}, not a file.", "path")
