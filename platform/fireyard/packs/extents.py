"""Ranges of a file, each with the place where its bytes are stored."""

import struct
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import NamedTuple

Range = tuple[int, int]
"""A start and an end in a file. Sequences of ranges are sorted, and do not overlap."""

_RECORD = struct.Struct("<QQiI")
_PAST_THE_END = (2**64, 2**64 + 1)


class Extent(NamedTuple):
    """The bytes of a file from `start` to `end` are at `offset` in the part with this number."""

    start: int
    end: int
    part: int
    offset: int = 0


class Extents:
    """A file's extents in order. They are kept encoded, because a file can have millions."""

    RECORD_BYTES = _RECORD.size

    def __init__(self, encoded: bytes = b"") -> None:
        self.encoded = bytearray(encoded)

    @classmethod
    def of(cls, extents: Iterable[Extent]) -> "Extents":
        """Collect extents that are already in order."""
        collected = cls()
        for extent in extents:
            collected.append(extent)
        return collected

    def __iter__(self) -> Iterator[Extent]:
        """Yield the extents in order."""
        return starmap(Extent, _RECORD.iter_unpack(self.encoded))

    def __len__(self) -> int:
        """Count the extents."""
        return len(self.encoded) // _RECORD.size

    def append(self, extent: Extent) -> None:
        """Add an extent that follows all the others."""
        self.encoded += _RECORD.pack(*extent)

    def ranges(self) -> Iterator[Range]:
        """Yield the range of each extent."""
        return ((extent.start, extent.end) for extent in self)


def inside(extents: Iterable[Extent], ranges: Iterable[Range]) -> Iterator[Extent]:
    """Yield the pieces of the extents that are within the ranges."""
    return (piece for piece, is_inside in _split(extents, iter(ranges)) if is_inside)


def outside(extents: Iterable[Extent], ranges: Iterable[Range]) -> Iterator[Extent]:
    """Yield the pieces of the extents that no range covers."""
    return (piece for piece, is_inside in _split(extents, iter(ranges)) if not is_inside)


def _split(extents: Iterable[Extent], ranges: Iterator[Range]) -> Iterator[tuple[Extent, bool]]:
    low, high = next(ranges, _PAST_THE_END)
    for first, end, part, offset in extents:
        start = first
        while start < end:
            while high <= start:
                low, high = next(ranges, _PAST_THE_END)
            is_inside = low <= start
            stop = min(end, high if is_inside else low)
            yield Extent(start, stop, part, offset + start - first), is_inside
            start = stop
