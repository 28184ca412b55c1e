"""Turning a file's changes into new packs and a manifest.

A save also compacts. It copies the pages that it still needs out of packs that it mostly does not
need, and out of small packs once there are many. The old packs are collected with the last
manifest that uses them, so no manifest is ever rewritten, and a database backup stays valid.
"""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import zstandard

from fireyard.model import limits
from fireyard.model.storage import pack_key
from fireyard.packs.changes import NEW, ZEROED, Read
from fireyard.packs.extents import Extent, Extents, inside, outside
from fireyard.packs.manifest import (
    PACK_BYTES,
    PART_BYTES,
    Manifest,
    Pack,
    Part,
    StoredFile,
    checksum_of,
)

_ANCESTORS = 8
_LEAST_USED_SHARE = 0.5
_SMALL_PACK_BYTES = limits.MIB
_SMALL_PACKS = 32
_NO_PARENT = Manifest("", [], [], [], {})


@dataclass(frozen=True)
class ChangedFile:
    """A file to save, and how it differs from the parent's file of the same name."""

    size: int
    read: Read
    changes: Extents
    """Each change is `NEW`, `ZEROED`, or a piece of one of the parent's parts."""


@dataclass
class _NewPart:
    number: int
    read: Read
    pieces: Extents = field(default_factory=Extents)
    size: int = 0


@dataclass
class NewPack:
    """A pack that a save has to build and upload."""

    number: int
    parts: list[_NewPart] = field(default_factory=list)
    raw_bytes: int = 0


class Save:
    """The plan for one manifest. Build each of `new_packs`, in any order, and then `finish`.

    The same files and parent always give the same packs, so a repeated save can skip the packs
    that an interrupted save has already uploaded.
    """

    def __init__(
        self,
        object_id: str,
        files: Mapping[str, ChangedFile],
        parent: Manifest | None,
        *,
        prefix: str,
        is_shared: bool,
        damaged: Collection[str] = (),
    ) -> None:
        self.new_packs: list[NewPack] = []
        self._id = object_id
        self._parent = parent or _NO_PARENT
        self._prefix = prefix
        self._is_shared = is_shared
        self._packs: list[Pack | None] = []
        self._parts: list[Part | None] = []
        self._kept_packs: dict[int, int] = {}
        self._kept_parts: dict[int, int] = {}
        merged = {name: Extents.of(self._merge(name, file)) for name, file in files.items()}
        abandoned = _choose_packs_to_abandon(self._parent, merged.values(), damaged)
        self._files = {
            name: StoredFile(file.size, Extents.of(self._place(merged[name], file, abandoned)))
            for name, file in files.items()
        }

    def build(self, pack: NewPack) -> tuple[str, bytes]:
        """Read and compress a new pack. Return its key and content. Threads may share a save."""
        compressor = zstandard.ZstdCompressor(level=1)
        frames, offset = [], 0
        for part in pack.parts:
            raw = b"".join(part.read(start, end - start) for start, end in part.pieces.ranges())
            if len(raw) != part.size:
                raise OSError(f"a file of {self._id} became shorter while it was being stored")
            frames.append(frame := compressor.compress(raw))
            self._parts[part.number] = Part(
                pack.number, offset, len(frame), len(raw), checksum_of(frame)
            )
            offset += len(frame)
        content = b"".join(frames)
        key = self._key_of(content)
        self._packs[pack.number] = Pack(
            key=key, bytes=len(content), raw_bytes=pack.raw_bytes, is_shared=self._is_shared
        )
        return key, content

    def finish(self) -> tuple[str, bytes]:
        """Return the manifest's key and content."""
        packs, parts = list(filter(None, self._packs)), list(filter(None, self._parts))
        assert len(packs) == len(self._packs), "every new pack has been built"
        ancestors = list(filter(None, [self._parent.id, *self._parent.ancestors]))[:_ANCESTORS]
        content = Manifest(self._id, ancestors, packs, parts, self._files).encode()
        return self._key_of(content), content

    def _key_of(self, content: bytes) -> str:
        return pack_key(self._prefix, hashlib.sha256(content).hexdigest())

    def _merge(self, name: str, file: ChangedFile) -> Iterator[Extent]:
        """Yield the parent's extents that still hold, and the ranges that have new data."""
        inherited = inside(self._parent.files.get(name, StoredFile()).extents, [(0, file.size)])
        new = (change for change in file.changes if change.part != ZEROED)
        return heapq.merge(outside(inherited, file.changes.ranges()), new)

    def _place(self, extents: Extents, file: ChangedFile, abandoned: set[int]) -> Iterator[Extent]:
        """Yield the file's final extents, giving each new or copied range a place in a new part."""
        part = None
        for extent in extents:
            if extent.part != NEW and self._parent.parts[extent.part].pack not in abandoned:
                yield extent._replace(part=self._keep(extent.part))
                continue
            start = extent.start
            while start < extent.end:
                if part is None or part.size == PART_BYTES:
                    part = self._add_part(file.read)
                length = min(extent.end - start, PART_BYTES - part.size)
                part.pieces.append(piece := Extent(start, start + length, part.number, part.size))
                part.size += length
                self.new_packs[-1].raw_bytes += length
                start += length
                yield piece

    def _keep(self, old_number: int) -> int:
        """Add one of the parent's parts to this manifest, and return its number here."""
        if old_number not in self._kept_parts:
            part = self._parent.parts[old_number]
            if part.pack not in self._kept_packs:
                self._kept_packs[part.pack] = len(self._packs)
                self._packs.append(self._parent.packs[part.pack])
            self._kept_parts[old_number] = len(self._parts)
            self._parts.append(part._replace(pack=self._kept_packs[part.pack]))
        return self._kept_parts[old_number]

    def _add_part(self, read: Read) -> _NewPart:
        if not self.new_packs or self.new_packs[-1].raw_bytes + PART_BYTES > PACK_BYTES:
            self.new_packs.append(NewPack(len(self._packs)))
            self._packs.append(None)
        self.new_packs[-1].parts.append(part := _NewPart(len(self._parts), read))
        self._parts.append(None)
        return part


def _choose_packs_to_abandon(
    parent: Manifest, files: Collection[Extents], damaged: Collection[str]
) -> set[int]:
    """Return the numbers of the parent's packs whose remaining pages are to be stored again."""
    used: defaultdict[int, float] = defaultdict(float)
    for extents in files:
        for start, end, number, _ in extents:
            if number != NEW:
                part = parent.parts[number]
                used[part.pack] += (end - start) * part.length / part.raw_length
    packs = {number: parent.packs[number] for number in used}
    own = {number: pack for number, pack in packs.items() if not pack.is_shared}
    small = {number for number, pack in own.items() if pack.raw_bytes < _SMALL_PACK_BYTES}
    return {
        *(number for number, pack in packs.items() if pack.key in damaged),
        *(number for number in own if used[number] < _LEAST_USED_SHARE * own[number].bytes),
        *(small if len(small) > _SMALL_PACKS else ()),
    }
