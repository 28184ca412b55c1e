"""A tree of files as one tar stream: `pack` writes the stream, and `Reader` reads it.

Names and link targets keep their bytes, and entries keep their permissions and modification
times. The SDK imports this module, and control sends its source to guests (see
`archive_program`). It may import only the standard library and `contents`.
"""

import errno
import io
import operator
import os
import stat
import tarfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import IO, NamedTuple

from .contents import read_unsized

BLOCK_BYTES = tarfile.BLOCKSIZE
ERROR_MARK = b"FIREYARD ERROR "
"""In place of a header, this begins one line of JSON that says why the archive stops here."""

# Set-user-id and the like do not cross between a sandbox and the world outside.
_PERMISSIONS = 0o777
_CHUNK_BYTES = 256 * 1024
# Two paths of 4,095 bytes fit with room to spare. tarfile would read a header of any size.
_HEADER_BYTES = 32 * 1024
_NANOSECONDS = 10**9
_LATEST_SECONDS = 2**33
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_TYPES = {"file": tarfile.REGTYPE, "directory": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE}
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class ArchiveError(Exception):
    """The stream is not a whole, well-formed archive."""


class ReportedError(Exception):
    """The archive's sender stopped early. The argument is the JSON that follows `ERROR_MARK`."""


class Entry(NamedTuple):  # Importing dataclasses would add a tenth to the start of each copy.
    """One file, directory or link in an archive."""

    name: str
    """A relative path, with no `..` in it."""
    kind: str
    """`file`, `directory`, `symlink`, `hardlink` or `other`."""
    mode: int
    modified_ns: int
    size: int = 0
    target: str = ""


@contextmanager
def naming(path: str) -> Iterator[None]:
    """Make any OSError in the block name `path`."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), path) from error


def is_excluded(path: str, patterns: Sequence[str]) -> bool:
    """Return whether a path below a tree's root matches a pattern.

    A pattern with no slash inside it matches a name at any depth. Any other matches the whole path.
    """
    name = path.rpartition("/")[2]
    stripped = (pattern.rstrip("/") for pattern in patterns)
    return any(
        fnmatchcase(path if "/" in pattern else name, pattern.removeprefix("./").lstrip("/"))
        for pattern in stripped
    )


def pack(
    root: str, name: str, note: Callable[[str, Entry], None], exclude: Sequence[str] = ()
) -> Generator[bytes, None, None]:
    """Yield an archive of `root`, stored under `name`. `note` is told each path and its entry.

    `root` itself is followed if it is a link. A device, pipe or socket is stored as an empty pipe.
    """
    pending = [(root, name)]
    while pending:
        path, name = pending.pop()
        if exclude and path != root and is_excluded(name.partition("/")[2], exclude):
            continue
        with naming(path):
            try:
                status = os.stat(path) if path == root else os.lstat(path)
            except FileNotFoundError:
                if path == root:
                    raise
                continue  # It was removed after its folder was listed.
            kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
            if kind == "file":
                note(path, (yield from _pack_file(path, name)))
                continue
            if kind == "directory":
                children = sorted(os.listdir(path), reverse=True)
                pending += [(os.path.join(path, child), f"{name}/{child}") for child in children]
            target = os.readlink(path) if kind == "symlink" else ""
        entry = Entry(name, kind, status.st_mode & _PERMISSIONS, status.st_mtime_ns, 0, target)
        note(path, entry)
        yield _header(entry)
    yield bytes(2 * BLOCK_BYTES)


def _pack_file(path: str, name: str) -> Generator[bytes, None, Entry]:
    with io.FileIO(os.open(path, _OPEN_FLAGS)) as file:
        status = os.fstat(file.fileno())
        # Files under /proc and /sys state a small size, whatever they contain.
        is_small = status.st_size <= _CHUNK_BYTES
        content = read_unsized(file) if is_small else b""
        size = len(content) if is_small else status.st_size
        entry = Entry(name, "file", status.st_mode & _PERMISSIONS, status.st_mtime_ns, size)
        yield _header(entry) + content
        remaining = size - len(content)
        while remaining:
            try:
                part = file.read(min(remaining, _CHUNK_BYTES))
            except OSError as error:
                raise ArchiveError(f"{path}: {error.strerror}.") from error
            if not part:
                raise ArchiveError(f"{path} shrank while it was read. Copy it again.")
            remaining -= len(part)
            yield part
        yield bytes(-size % BLOCK_BYTES)
    return entry


def _header(entry: Entry) -> bytes:
    member = tarfile.TarInfo(_as_stored(entry.name))
    member.type = _TYPES.get(entry.kind, tarfile.FIFOTYPE)
    member.linkname = _as_stored(entry.target)
    member.mode, member.size = entry.mode, entry.size
    member.mtime = entry.modified_ns // _NANOSECONDS
    if entry.modified_ns > 0 and (fraction := entry.modified_ns % _NANOSECONDS):
        member.pax_headers = {"mtime": f"{member.mtime}.{fraction:09}"}
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


class Reader:
    """Reads an archive from an untrusted sender, in bounded memory."""

    def __init__(self, source: IO[bytes]) -> None:
        self._headers = _HeaderSource(source)
        self._source = source
        self._unread = 0
        self._name = ""

    def __iter__(self) -> Iterator[Entry]:
        """Yield each entry. Raises unless the archive reaches its end marker."""
        archive = None
        while True:
            for _ in self.content():
                pass
            self._headers.allowance = _HEADER_BYTES
            try:
                archive = archive or tarfile.TarFile(fileobj=self._headers, encoding="utf-8")  # type: ignore[arg-type]
                member = archive.next()
                entry = _entry_of(member) if member else None
            except (tarfile.TarError, ValueError, OverflowError, IndexError) as error:
                raise self._failure(f"it has a bad header ({error})") from error
            if entry is None:
                if self._headers.last_read == bytes(BLOCK_BYTES):
                    return
                raise self._failure("it has no end marker")
            # tarfile would keep every member and every global header.
            archive.members.clear()  # type: ignore[attr-defined]
            archive.pax_headers = {}
            self._unread, self._name = entry.size, entry.name
            yield entry

    def content(self) -> Iterator[bytes]:
        """Yield the content of the current entry."""
        while self._unread:
            if not (part := self._source.read(min(self._unread, _CHUNK_BYTES))):
                raise ArchiveError(f"The archive ends in the middle of {self._name!r}.")
            self._unread -= len(part)
            self._headers.position += len(part)
            yield part

    def _failure(self, cause: str) -> Exception:
        block = self._headers.last_read
        if block.startswith(ERROR_MARK):
            rest = b"" if b"\n" in block else self._source.readline(_HEADER_BYTES)
            return ReportedError(block.removeprefix(ERROR_MARK) + rest)
        place = f" after {self._name!r}" if self._name else ""
        return ArchiveError(f"The stream is not a whole, uncompressed tar archive{place}: {cause}.")


class _HeaderSource:
    """The file that tarfile sees. It only moves forward, and gives at most `allowance` bytes."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self.position = 0
        self.allowance = 0
        self.last_read = b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowance:
            raise ValueError(f"the limit is {_HEADER_BYTES} bytes")
        self.allowance -= size
        self.last_read = self._source.read(size)
        self.position += len(self.last_read)
        return self.last_read

    def seek(self, position: int) -> None:
        self.read(position - self.position)

    def tell(self) -> int:
        return self.position


def _entry_of(member: tarfile.TarInfo) -> Entry:
    name, target = _as_local(member.name), _as_local(member.linkname)
    if "\0" in name + target or member.size < 0 or member.issparse():
        raise ValueError(f"{name!r} is sparse, or has a NUL in its name or a negative size")
    for path in (name, target) if member.islnk() else (name,):
        if not path or path.startswith("/") or ".." in path.split("/"):
            raise ValueError(f"{path!r} is not a path inside the archive")
    if member.isreg():
        kind = "file"
    elif member.isdir():
        kind = "directory"
    else:
        kind = "symlink" if member.issym() else "hardlink" if member.islnk() else "other"
    seconds, _, fraction = member.pax_headers.get("mtime", str(member.mtime)).partition(".")
    modified_ns = max(-_LATEST_SECONDS, min(int(seconds), _LATEST_SECONDS)) * _NANOSECONDS
    modified_ns += int(fraction[:9].ljust(9, "0"))
    size = member.size if kind == "file" else 0
    return Entry(name, kind, member.mode & _PERMISSIONS, modified_ns, size, target)


class Folders:
    """The folders from an archive's root down to the entry that is being unpacked.

    A new folder gets its mode and time when the archive leaves it, because the mode may forbid
    writing and each write changes the time. An existing folder keeps its mode.
    """

    def __init__(self, root: str, *, follow_links: bool) -> None:
        self._root = root
        self._follow_links = follow_links
        self._parts: list[str] = []
        self._open: list[tuple[str, bool, Entry | None]] = []

    @property
    def is_new(self) -> bool:
        """Whether the folder that was last entered did not exist before it was entered."""
        return self._open[-1][1]

    def enter(self, parts: list[str], entry: Entry | None = None) -> str:
        """Make the folder at `parts` below the root, and return its path. `entry` describes it."""
        if self._open and parts == self._parts:
            return self._open[-1][0]
        shared = sum(takewhile(bool, map(operator.eq, self._parts, parts)))
        self._leave_until(shared + 1)
        self._parts = parts
        for depth in range(len(self._open), len(parts) + 1):
            path = os.path.join(self._open[-1][0], parts[depth - 1]) if depth else self._root
            described = entry if depth == len(parts) else None
            self._open.append((path, self._make(path, described), described))
        return self._open[-1][0]

    def close(self) -> None:
        """Set the mode and time of every new folder that is still open."""
        self._leave_until(0)

    def _make(self, path: str, entry: Entry | None) -> bool:
        """Return whether the folder is new."""
        with suppress(FileNotFoundError):
            mode = os.stat(path, follow_symlinks=self._follow_links).st_mode
            if stat.S_ISDIR(mode):
                return False
            found = "A symbolic link" if stat.S_ISLNK(mode) else "A file"
            raise OSError(errno.ENOTDIR, f"{found} is where the copy needs a directory", path)
        os.mkdir(path, entry.mode | 0o700 if entry else 0o777)
        return True

    def _leave_until(self, depth: int) -> None:
        while len(self._open) > depth:
            path, is_new, entry = self._open.pop()
            if is_new and entry:
                os.chmod(path, entry.mode)
                set_time(path, entry)


def set_time(path: str, entry: Entry) -> None:
    """Give `path` the entry's modification time. A link is not followed."""
    times = (entry.modified_ns, entry.modified_ns)
    if entry.kind != "symlink":
        os.utime(path, ns=times)
    elif os.utime in os.supports_follow_symlinks:
        os.utime(path, ns=times, follow_symlinks=False)


def parts_of(name: str) -> list[str]:
    """Split an entry's name into file names."""
    return [part for part in name.split("/") if part not in ("", ".")]


def _as_stored(name: str) -> str:
    return os.fsencode(name).decode("utf-8", "surrogateescape")


def _as_local(name: str) -> str:
    return os.fsdecode(name.encode("utf-8", "surrogateescape"))
