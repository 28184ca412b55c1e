"""Reading what release 0.1.0 stored. Nothing writes this format any more.

A snapshot, boot snapshot or volume version is one archive, which holds each file as a diff:

    archive = zstd(header length, JSON header, record..., end record, SHA-256 of all before it)
    record  = file number (1 byte), offset (8), length (4), data

A template disk is one zstd stream, whose SHA-256 is the disk's id.
"""

import hashlib
import io
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import zstandard
from pydantic import ValidationError

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.packs.errors import DamagedError
from fireyard.system.files import reflink

References = Mapping[str, Path | None]
"""For each file of an archive, the file that its diff applies to, if any."""

_LENGTH = struct.Struct(">I")
_RECORD = struct.Struct(">BQI")
_END = 255
_RECORD_BYTES = limits.MIB
_ZEROS = bytes(256 * limits.KIB)


class _Header(Model):
    format_version: Literal[1]
    id: str
    sizes: dict[str, int]


def unpack_archive(
    key: str, source: io.BufferedIOBase, archive_id: str, folder: Path, references: References
) -> str:
    """Write the archive's files, and return its SHA-256. If this raises, discard the files."""
    archive = _Archive(key, source)
    header = archive.header
    if header.id != archive_id or header.sizes.keys() != references.keys():
        raise DamagedError(key, f"it holds the files of {header.id[:64]!r}")
    with ExitStack() as stack:
        targets = [
            stack.enter_context(_start_file(folder / name, references[name], size))
            for name, size in header.sizes.items()
        ]
        for number, offset, data in archive.records():
            targets[number].seek(offset)
            targets[number].write(data)
    return archive.finish()


def verify_archive(key: str, source: io.BufferedIOBase) -> None:
    """Read a whole archive, and raise `DamagedError` if it is not as it was written."""
    archive = _Archive(key, source)
    for _ in archive.records():
        pass
    archive.finish()


def verify_disk(key: str, source: io.BufferedIOBase, sha256: str) -> None:
    """Read a whole template disk, and raise `DamagedError` unless it has this hash."""
    if hashlib.file_digest(source, "sha256").hexdigest() != sha256:
        raise DamagedError(key, "its checksum is wrong")


def unpack_disk(packed: Path, destination: Path) -> None:
    """Decompress a template disk into a new sparse file."""
    with packed.open("rb") as source, destination.open("xb") as disk:
        for block in zstandard.ZstdDecompressor().read_to_iter(source, write_size=len(_ZEROS)):
            if _ZEROS.startswith(block):
                disk.seek(len(block), os.SEEK_CUR)
            else:
                disk.write(block)
        disk.truncate()


class _Archive:
    def __init__(self, key: str, source: io.BufferedIOBase) -> None:
        self._key = key
        self._digest = hashlib.sha256()
        self._stream = zstandard.ZstdDecompressor().stream_reader(source)
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        try:
            self.header = _Header.model_validate_json(self._read(length))
        except ValidationError as error:
            raise DamagedError(key, "its header is unreadable") from error
        largest = limits.MAX_DISK_MIB * limits.MIB
        if not all(0 <= size <= largest for size in self.header.sizes.values()):
            raise DamagedError(key, "it has a file of an impossible size")

    def records(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield each record's file number, offset and data."""
        sizes = list(self.header.sizes.values())
        while (record := _RECORD.unpack(self._read(_RECORD.size)))[0] != _END:
            number, offset, length = record
            if number >= len(sizes) or offset + length > sizes[number]:
                raise DamagedError(self._key, "it has a record that is out of bounds")
            yield number, offset, self._read(length)

    def finish(self) -> str:
        """Check the SHA-256 that follows the records, and return it."""
        expected = self._digest.digest()
        if self._read(len(expected)) != expected:
            raise DamagedError(self._key, "its checksum is wrong")
        return expected.hex()

    def _read(self, length: int) -> bytes:
        if length > _RECORD_BYTES:
            raise DamagedError(self._key, "it has a record that is too long")
        try:
            data = self._stream.read(length) if length else b""
        except zstandard.ZstdError as error:
            raise DamagedError(self._key, "it cannot be decompressed") from error
        if len(data) != length:
            raise DamagedError(self._key, "it is truncated")
        self._digest.update(data)
        return data


def _start_file(path: Path, reference: Path | None, size: int) -> io.BufferedRandom:
    if reference:
        reflink(reference, path)
    file = path.open("r+b" if reference else "x+b")
    file.truncate(size)
    return file
