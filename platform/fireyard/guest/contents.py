"""Reading a file as `cat file` does, and writing a file as `cat > file` does.

The SDK imports this module, and control sends its source to guests (see `archive_program`). It
may import only the standard library.
"""

import errno
import io
import os
import select
import stat
import threading
from contextlib import suppress

STAGING_PREFIX = ".fireyard-upload-"
REPLACING_SUFFIX = "-replacing"
UNSIZED_FILE_BYTES = 32 * 1024 * 1024
"""The most that is read from a file that misstates its size, as files under /proc do."""

_CHUNK_BYTES = 1024 * 1024
_PIPE_STALL_SECONDS = 20
_TEMPORARY_FOLDERS = ("/var/tmp", "/tmp", "/dev/shm")

_overwriting = threading.Lock()


def read_unsized(file: io.FileIO) -> bytes:
    """Read to the end of a file whose stated size cannot be trusted."""
    content = bytearray()
    while part := file.read(_CHUNK_BYTES):
        content += part
        if len(content) > UNSIZED_FILE_BYTES:
            raise OSError(
                f"It is longer than its stated size and than {UNSIZED_FILE_BYTES} bytes, the limit"
                " for such a file. Copy it to a regular file with `cat` first"
            )
    return bytes(content)


def write_at(file: io.FileIO, data: bytes, offset: int) -> None:
    """Write all of `data` at `offset`."""
    remaining = memoryview(data)
    while remaining:
        written = os.pwrite(file.fileno(), remaining, offset)
        remaining, offset = remaining[written:], offset + written


class StagedWrite:
    """New content for a path. The path does not change until `commit`.

    A new file is renamed into place. An existing file is overwritten in place, so it keeps its
    hard links, owner, attributes and open descriptors, and its folder need not be writable.
    Every method must be called as the user who writes.
    """

    def __init__(self, path: str, mode: int | None) -> None:
        self.path = os.path.realpath(path)
        self._mode = mode
        old = _writable_status(self.path)
        self._staging_path: str | None = os.path.join(
            os.path.dirname(self.path),
            STAGING_PREFIX + os.urandom(8).hex() + (REPLACING_SUFFIX if old else ""),
        )
        self.file = self._open_staging(self._staging_path, old)

    def commit(self) -> os.stat_result:
        """Give the path the content that was written to `file`, and return the path's status."""
        old = _writable_status(self.path)
        if old is None:
            return self._rename()
        if not stat.S_ISREG(old.st_mode):
            self._copy_to_device()
            return old
        try:
            return self._overwrite()
        except OSError as error:
            # A running program cannot be overwritten, and a disk may lack room for two copies.
            is_full = error.errno == errno.ENOSPC and old.st_nlink == 1
            if not (self._staging_path and (is_full or error.errno == errno.ETXTBSY)):
                raise
            try:
                os.fchown(self.file.fileno(), old.st_uid, old.st_gid)
            except PermissionError:
                raise error from None
        os.fchmod(self.file.fileno(), old.st_mode & 0o777)
        return self._rename()

    def close(self) -> None:
        """Close and remove the staging file. Content that was not committed is discarded."""
        self.file.close()
        if self._staging_path:
            with suppress(OSError):  # The file was renamed, or its folder was removed.
                os.unlink(self._staging_path)

    def _open_staging(self, beside: str, old: os.stat_result | None) -> io.FileIO:
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        if old is None:
            return io.FileIO(os.open(beside, flags, 0o666 if self._mode is None else 0o600), "r+")
        if stat.S_ISREG(old.st_mode):
            with suppress(OSError):
                return io.FileIO(os.open(beside, flags, 0o600), "r+")
        self._staging_path = None
        for folder in _TEMPORARY_FOLDERS[:-1]:
            with suppress(OSError):
                return _open_unnamed(folder)
        return _open_unnamed(_TEMPORARY_FOLDERS[-1])

    def _rename(self) -> os.stat_result:
        if self._staging_path is None:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        if self._mode is not None:
            os.fchmod(self.file.fileno(), self._mode)
        os.rename(self._staging_path, self.path)
        return os.fstat(self.file.fileno())

    def _overwrite(self) -> os.stat_result:
        size = os.fstat(self.file.fileno()).st_size
        with _overwriting, io.FileIO(os.open(self.path, os.O_WRONLY), "w") as target:
            old, disk = os.fstat(target.fileno()), os.fstatvfs(target.fileno())
            if disk.f_blocks and size - old.st_blocks * 512 > disk.f_bavail * disk.f_frsize:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if self._mode is not None and self._mode != stat.S_IMODE(old.st_mode):
                os.fchmod(target.fileno(), self._mode)
            for offset in range(0, size, _CHUNK_BYTES):
                write_at(target, os.pread(self.file.fileno(), _CHUNK_BYTES, offset), offset)
            if old.st_size > size or not size:
                target.truncate(size)
            return os.fstat(target.fileno())

    def _copy_to_device(self) -> None:
        try:
            descriptor = os.open(self.path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            if error.errno == errno.ENXIO:
                raise OSError("It is a socket, or a pipe that no process is reading") from error
            raise
        writable = select.poll()
        writable.register(descriptor, select.POLLOUT)
        with io.FileIO(descriptor, "w") as target:
            offset = 0
            while part := os.pread(self.file.fileno(), _CHUNK_BYTES, offset):
                if not writable.poll(_PIPE_STALL_SECONDS * 1000):
                    raise OSError(f"Its reader stopped after {offset} bytes")
                offset += target.write(part) or 0


def _open_unnamed(folder: str) -> io.FileIO:
    return io.FileIO(os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o600), "r+")


def _writable_status(path: str) -> os.stat_result | None:
    """Return the status of a file that may be written, or None if the path does not exist."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not os.access(path, os.W_OK, effective_ids=True):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return status
