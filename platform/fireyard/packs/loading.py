"""Rebuilding a manifest's files from ranges of its packs."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import zstandard

from fireyard.packs.errors import DamagedError
from fireyard.packs.extents import Extent, Extents, inside, outside
from fireyard.packs.manifest import PART_BYTES, Manifest, Part, checksum_of
from fireyard.packs.moves import copy_shared
from fireyard.system import extents as disk_extents
from fireyard.system.files import punch_hole


@dataclass
class PackRange:
    """The bytes of one pack that a load needs, and the pieces of each file that they hold."""

    key: str
    start: int
    end: int
    pieces: dict[str, Extents] = field(default_factory=lambda: defaultdict(Extents))


class Load:
    """The plan for filling open files. Download each of `needed`, and pass it to `write`.

    A file is empty, or else is a copy of the same file of `start_from`, an ancestor that the host
    has. Only the ranges in which the two manifests differ are then downloaded. With `originals`,
    the ancestor's own open files, data that the ancestor has at another offset is copied too.
    """

    def __init__(
        self,
        manifest: Manifest,
        files: Mapping[str, int],
        start_from: Manifest | None,
        originals: Mapping[str, int] | None = None,
    ) -> None:
        self._parts = manifest.parts
        self._files = files
        by_pack: dict[int, PackRange] = {}
        for name, descriptor in files.items():
            stored = manifest.files[name]
            os.ftruncate(descriptor, stored.size)
            different = Extents.of(_find_differences(name, manifest, start_from))
            for stale in outside(different, stored.extents.ranges()):
                punch_hole(descriptor, stale.start, stale.end)
            pieces: Iterable[Extent] = inside(stored.extents, different.ranges())
            if start_from and originals:
                pieces = copy_shared(
                    pieces, name, manifest, descriptor, start_from, originals[name]
                )
            for piece in pieces:
                pack, start, length, *_ = manifest.parts[piece.part]
                if (needed := by_pack.get(pack)) is None:
                    needed = by_pack[pack] = PackRange(manifest.packs[pack].key, start, start)
                needed.start, needed.end = min(needed.start, start), max(needed.end, start + length)
                needed.pieces[name].append(piece)
        self.needed = list(by_pack.values())

    def write(self, needed: PackRange, data: bytes | bytearray) -> None:
        """Verify a downloaded range, and write it to the files. Threads may share a load."""
        if len(data) != needed.end - needed.start:
            raise DamagedError(needed.key, "it is truncated")
        number, raw = None, memoryview(b"")
        for name, pieces in needed.pieces.items():
            for start, end, part, offset in pieces:
                if part != number:
                    number, raw = part, memoryview(_unpack(self._parts[part], needed, data))
                content = raw[offset : offset + end - start]
                if len(content) != end - start:
                    raise DamagedError(needed.key, "it has a part that is too short")
                while content:  # A write is cut short just before the disk is full.
                    written = os.pwrite(self._files[name], content, end - len(content))
                    content = content[written:]


def _unpack(part: Part, needed: PackRange, data: bytes | bytearray) -> bytes:
    frame = memoryview(data)[part.offset - needed.start :][: part.length]
    if checksum_of(frame) != part.checksum:
        raise DamagedError(needed.key, "its checksum is wrong")
    try:
        return zstandard.ZstdDecompressor().stream_reader(frame).read(PART_BYTES)
    except zstandard.ZstdError as error:
        raise DamagedError(needed.key, "it cannot be decompressed") from error


def _find_differences(name: str, ours: Manifest, theirs: Manifest | None) -> Iterator[Extent]:
    """Yield the ranges in which two manifests do not name the same bytes of the same part."""
    ranges = disk_extents.unshared_ranges(_addresses(name, ours), _addresses(name, theirs))
    return inside((Extent(start, end, 0) for start, end in ranges), [(0, ours.files[name].size)])


def _addresses(name: str, manifest: Manifest | None) -> Iterator[disk_extents.Extent]:
    """Yield a file's extents as if each part were on a disk, at an address made of its checksum."""
    if manifest and name in manifest.files:
        for start, end, part, offset in manifest.files[name].extents:
            address = int.from_bytes(manifest.parts[part].checksum) << 64
            yield disk_extents.Extent(start, end, address + offset - start)
