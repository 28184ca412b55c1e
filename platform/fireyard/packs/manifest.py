"""The manifest, and its encoding.

    manifest = zstd(header length, JSON header, part..., the extents of each file)
    part     = pack number (4 bytes), offset (4), length (4), decompressed length (4), checksum (16)
    extent   = start (8), end (8), part number (4), offset in the decompressed part (4)

Numbers are little-endian. A range that has no extent reads as zeros. A manifest is stored like a
pack, under the SHA-256 of its bytes, so its key verifies the manifest and through it every part.
"""

import hashlib
import struct
from dataclasses import dataclass, field
from itertools import starmap
from typing import Literal, NamedTuple, Self

import zstandard
from pydantic import NonNegativeInt, ValidationError

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.storage import sha256_in
from fireyard.packs.errors import DamagedError
from fireyard.packs.extents import Extents

PART_BYTES = 512 * limits.KIB
PACK_BYTES = 8 * limits.MIB
"""The most that a part and a pack hold, before compression."""

_LENGTH = struct.Struct("<I")
_PART = struct.Struct("<IIII16s")
_HEADER_BYTES = 64 * limits.MIB


class Pack(Model):
    """A pack that a manifest uses."""

    key: str
    bytes: int
    raw_bytes: int
    """The size of all the pack's parts before compression."""
    is_shared: bool
    """True if other sandboxes use the pack, so that copying pages out of it would free nothing."""


class Part(NamedTuple):
    """Where a compressed part is in its pack."""

    pack: int
    offset: int
    length: int
    raw_length: int
    checksum: bytes


@dataclass(frozen=True)
class StoredFile:
    """The size of a file, and where its bytes are."""

    size: int = 0
    extents: Extents = field(default_factory=Extents)


class _FileHeader(Model):
    size: NonNegativeInt
    extents: NonNegativeInt


class _Header(Model):
    format_version: Literal[2] = 2
    id: str
    ancestors: list[str]
    packs: list[Pack]
    parts: NonNegativeInt
    files: dict[str, _FileHeader]


@dataclass(frozen=True)
class Manifest:
    """The content of one snapshot, boot snapshot, template disk or volume version."""

    id: str
    ancestors: list[str]
    """The ids of the nearest ancestors, newest first. A host that has one downloads less."""
    packs: list[Pack]
    parts: list[Part]
    files: dict[str, StoredFile]

    def encode(self) -> bytes:
        """Return the manifest as it is stored."""
        files = {
            name: _FileHeader(size=file.size, extents=len(file.extents))
            for name, file in self.files.items()
        }
        header = _Header(
            id=self.id,
            ancestors=self.ancestors,
            packs=self.packs,
            parts=len(self.parts),
            files=files,
        )
        text = header.model_dump_json().encode()
        sections: list[bytes | bytearray] = [_LENGTH.pack(len(text)), text]
        sections += starmap(_PART.pack, self.parts)
        sections += (file.extents.encoded for file in self.files.values())
        return zstandard.ZstdCompressor(level=1).compress(b"".join(sections))

    @classmethod
    def decode(cls, key: str, data: bytes) -> Self:
        """Return the manifest that was stored under `key`, or raise `DamagedError`."""
        reader = _Reader(key, data)
        header = reader.read_header()
        parts = list(starmap(Part, _PART.iter_unpack(reader.read(header.parts * _PART.size))))
        files = {
            name: StoredFile(file.size, Extents(reader.read(file.extents * Extents.RECORD_BYTES)))
            for name, file in header.files.items()
        }
        return cls(header.id, header.ancestors, header.packs, parts, files)


def list_pack_keys(key: str, data: bytes) -> list[str]:
    """Return the packs that an encoded manifest uses, without decoding its extents."""
    return [pack.key for pack in _Reader(key, data).read_header().packs]


def checksum_of(part: bytes | memoryview) -> bytes:
    """Return the checksum of a compressed part."""
    return hashlib.sha256(part).digest()[:16]


class _Reader:
    def __init__(self, key: str, data: bytes) -> None:
        if hashlib.sha256(data).hexdigest() != sha256_in(key):
            raise DamagedError(key, "its checksum is wrong")
        self._key = key
        self._stream = zstandard.ZstdDecompressor().stream_reader(data)

    def read_header(self) -> _Header:
        (length,) = _LENGTH.unpack(self.read(_LENGTH.size))
        try:
            return _Header.model_validate_json(self.read(min(length, _HEADER_BYTES)))
        except ValidationError as error:
            raise DamagedError(self._key, "it is not a manifest of format 2") from error

    def read(self, length: int) -> bytes:
        try:
            data = self._stream.read(length) if length else b""
        except zstandard.ZstdError as error:
            raise DamagedError(self._key, "it cannot be decompressed") from error
        if len(data) != length:
            raise DamagedError(self._key, "it is truncated")
        return data
