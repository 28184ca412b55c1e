"""The format of a stored snapshot or base: files, each as a diff against a reference file.

    object = zstd(header length, JSON header, record..., end record, SHA-256 of all before it)
    record = file number (1 byte), offset (8), length (4), data

An archive is written and read in one pass. The header has the format's version, the archive's id,
and each file's name and size.
"""

import hashlib
import io
import mmap
import os
import struct
from collections.abc import Collection, Generator, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import zstandard
from pydantic import ValidationError

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.snapshots import SNAPSHOT_FORMAT
from fireyard.system.extents import extents_of, unshared_ranges
from fireyard.system.files import reflink

References = Mapping[str, Path | None]
"""For each file of an archive, the file that its diff applies to, if any."""

_LENGTH = struct.Struct(">I")
_RECORD = struct.Struct(">BQI")
_END = 255
_RECORD_BYTES = limits.MIB
_PAGE = mmap.PAGESIZE


class DamagedError(Exception):
    """An object's content differs from what was written."""


class _Header(Model):
    format_version: int
    id: str
    sizes: dict[str, int]


class Packer(io.RawIOBase):
    """A readable stream of the archive of some files. The archive is produced as it is read."""

    def __init__(self, archive_id: str, files: Mapping[str, Path], references: References) -> None:
        self.size = 0
        self._digest = hashlib.sha256()
        self._parts = self._compress(_records(archive_id, files, references))
        self._unread = memoryview(b"")

    @property
    def sha256(self) -> str:
        """The SHA-256 of the uncompressed records. It is final once the stream has been read."""
        return self._digest.hexdigest()

    def readable(self) -> bool:
        """Return True, as `io.BufferedReader` requires."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill `buffer` with the next compressed bytes, and return their count."""
        while not self._unread and (part := next(self._parts, None)) is not None:
            self._unread = memoryview(part)
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        self.size += count
        return count

    def close(self) -> None:
        """Close the stream, and any source file that is open."""
        self._parts.close()
        super().close()

    def _compress(self, records: Iterator[bytes]) -> Generator[bytes, None, None]:
        compressor = zstandard.ZstdCompressor(level=1).compressobj()
        for record in records:
            self._digest.update(record)
            yield compressor.compress(record)
        yield compressor.compress(self._digest.digest()) + compressor.flush()


def unpack(
    source: io.BufferedIOBase, archive_id: str, files: Mapping[str, Path], references: References
) -> str:
    """Write the archive's files, and return its SHA-256. If this raises, discard the files."""
    with ExitStack() as stack:
        archive = _Reader(stack, source, archive_id, files)
        targets = [
            stack.enter_context(_start_file(files[name], references[name], size))
            for name, size in archive.sizes.items()
        ]
        for number, offset, data in archive.records():
            targets[number].seek(offset)
            targets[number].write(data)
        return archive.finish()


def verify(source: io.BufferedIOBase, archive_id: str, names: Collection[str]) -> None:
    """Read the whole archive, and raise DamagedError if `unpack` would."""
    with ExitStack() as stack:
        archive = _Reader(stack, source, archive_id, names)
        for _ in archive.records():
            pass
        archive.finish()


class _Reader:
    def __init__(
        self, stack: ExitStack, source: io.BufferedIOBase, archive_id: str, names: Collection[str]
    ) -> None:
        self._digest = hashlib.sha256()
        self._stream = stack.enter_context(zstandard.ZstdDecompressor().stream_reader(source))
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        self.sizes = _read_header(self._read(length), archive_id, names)

    def records(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each record's file number, offset and data."""
        sizes = list(self.sizes.values())
        while (record := _RECORD.unpack(self._read(_RECORD.size)))[0] != _END:
            number, offset, length = record
            if number >= len(sizes) or offset + length > sizes[number]:
                raise DamagedError("it has a record that is out of bounds")
            yield number, offset, self._read(length)

    def finish(self) -> str:
        """Check the SHA-256 that follows the records, and return it."""
        expected = self._digest.digest()
        if self._read(len(expected)) != expected:
            raise DamagedError("its checksum is wrong")
        return expected.hex()

    def _read(self, length: int) -> bytes:
        if length > _RECORD_BYTES:
            raise DamagedError("it has a record that is too long")
        try:
            data = self._stream.read(length) if length else b""
        except zstandard.ZstdError as error:
            raise DamagedError("it cannot be decompressed") from error
        if len(data) != length:
            raise DamagedError("it is truncated")
        self._digest.update(data)
        return data


def _read_header(text: bytes, archive_id: str, names: Collection[str]) -> dict[str, int]:
    try:
        header = _Header.model_validate_json(text)
    except ValidationError as error:
        raise DamagedError("its header is unreadable") from error
    if (header.format_version, header.id) != (SNAPSHOT_FORMAT, archive_id):
        raise DamagedError(f"it is {header.id[:64]!r}, in format {header.format_version}")
    is_possible = all(
        0 <= size <= limits.MAX_DISK_MIB * limits.MIB for size in header.sizes.values()
    )
    if header.sizes.keys() != set(names) or not is_possible:
        raise DamagedError("it has the wrong files")
    return header.sizes


def _start_file(path: Path, reference: Path | None, size: int) -> io.BufferedRandom:
    if reference:
        reflink(reference, path)
    file = path.open("r+b" if reference else "x+b")
    file.truncate(size)
    return file


def _records(archive_id: str, files: Mapping[str, Path], references: References) -> Iterator[bytes]:
    sizes = {name: path.stat().st_size for name, path in files.items()}
    header = _Header(format_version=SNAPSHOT_FORMAT, id=archive_id, sizes=sizes)
    text = header.model_dump_json().encode()
    yield _LENGTH.pack(len(text)) + text
    for number, (name, path) in enumerate(files.items()):
        for offset, data in _differences(path, references[name]):
            yield _RECORD.pack(number, offset, len(data)) + data
    yield _RECORD.pack(_END, 0, 0)


def _differences(path: Path, reference: Path | None) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as new, open(reference or os.devnull, "rb") as old:
        theirs = extents_of(old.fileno()) if reference else iter(())
        for start, end in unshared_ranges(extents_of(new.fileno()), theirs):
            for offset in range(start, end, _RECORD_BYTES):
                after = os.pread(new.fileno(), min(_RECORD_BYTES, end - offset), offset)
                before = os.pread(old.fileno(), len(after), offset).ljust(len(after), b"\0")
                for first, last in _changed_runs(before, after):
                    yield offset + first, after[first:last]


def _changed_runs(before: bytes, after: bytes) -> Iterator[tuple[int, int]]:
    if before == after:
        return
    first = None
    for at in range(0, len(after) + _PAGE, _PAGE):  # The step past the end closes the last run.
        if after[at : at + _PAGE] != before[at : at + _PAGE]:
            first = at if first is None else first
        elif first is not None:
            yield first, at
            first = None
