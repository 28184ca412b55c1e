"""Reading an untrusted tar in one pass, in bounded memory. Every function blocks."""

import bz2
import gzip
import io
import lzma
import posixpath
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Self, cast

from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError

Member = tuple[tarfile.TarInfo, IO[bytes] | None]

_PEEK_BYTES = limits.MIB  # bzip2 gives nothing until it has read a whole block.
_EXTENSION_BYTES = 64 * limits.KIB
_EXTENSIONS = (b"x", b"X", b"g", b"L", b"K")
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile, RecursionError)


class _Header(tarfile.TarInfo):
    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Self:
        header = super().frombuf(buf, encoding, errors)
        if header.type in _EXTENSIONS and header.size > _EXTENSION_BYTES:
            raise tarfile.ReadError("a header is too long")
        return header


def peekable(source: IO[bytes]) -> io.BufferedReader:
    """Buffer a stream, so that its format can be detected without consuming any bytes."""
    return io.BufferedReader(cast(io.RawIOBase, source), _PEEK_BYTES)


def is_tar(source: io.BufferedReader) -> bool:
    """Return whether the stream starts like a tar, compressed or not."""
    try:
        start = _decompressed(peekable(io.BytesIO(source.peek(_PEEK_BYTES))))
        tarfile.TarInfo.frombuf(start.read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
    except (*_DAMAGE, OSError):
        return False
    return True


def read_members(source: io.BufferedReader) -> Iterator[Member]:
    """Yield each member, with a clean name. Content is readable only until the next member."""
    total = 0
    try:
        with tarfile.open(
            fileobj=_decompressed(source), mode="r|", tarinfo=_Header, bufsize=64 * limits.KIB
        ) as archive:
            for count, member in enumerate(iter(archive.next, None), start=1):
                archive.members.clear()  # type: ignore[attr-defined]
                total += member.size
                if count > limits.CONTEXT_ENTRIES or total > limits.UPLOAD_BYTES:
                    most = f"{limits.CONTEXT_ENTRIES} files, of {limits.UPLOAD_BYTES} bytes in all"
                    raise _unreadable(f"the limit is {most}")
                if max(len(member.name), len(member.linkname)) > limits.PATH_BYTES:
                    raise _unreadable("a name is too long")
                member.name = clean(member.name)
                yield member, archive.extractfile(member) if member.isreg() else None
    except _DAMAGE as error:
        raise _unreadable(str(error)) from error


def read_content(content: IO[bytes]) -> Iterator[bytes]:
    """Yield a member's content in parts."""
    try:
        while part := content.read(256 * limits.KIB):
            yield part
    except _DAMAGE as error:
        raise _unreadable(str(error)) from error


def write_member(member: tarfile.TarInfo, content: IO[bytes] | None) -> Iterator[bytes]:
    """Yield a member's header, content and padding."""
    yield member.tobuf(tarfile.PAX_FORMAT)
    if content:
        yield from read_content(content)
        yield bytes(-member.size % tarfile.BLOCKSIZE)


def clean(path: str) -> str:
    """Normalise a path so that it stays below the root. The root is the empty string."""
    return posixpath.normpath("/" + path.lstrip("/"))[1:]


def _decompressed(source: io.BufferedReader) -> IO[bytes]:
    start = source.peek(10)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=source))
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.BZ2File(source)
    return lzma.LZMAFile(source) if start.startswith(b"\xfd7zXZ") else source


def _unreadable(cause: str) -> InvalidRequestError:
    return InvalidRequestError(Code.INVALID_REQUEST, f"The tar cannot be used: {cause}.")
