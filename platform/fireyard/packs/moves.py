"""Sharing data that two files have at different offsets.

Two disks that are made from images with common layers have the same files, but not in the same
blocks. A manifest can map any range to any part, so the second disk refers to the first's packs.
"""

import math
import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby

from fireyard.packs.changes import NEW, PAGE_BYTES, Read
from fireyard.packs.extents import Extent, Extents, inside
from fireyard.packs.manifest import Manifest

# A larger parent has only every few pages indexed, so a moved run is found a few pages late.
_INDEXED_PAGES = 250_000


def reuse_moved_pages(changes: Extents, read: Read, parent: Extents, read_parent: Read) -> Extents:
    """Return `changes`, with the parent's own parts in place of new data that the parent has."""
    known, reused = list(parent), Extents()
    starts = [extent.start for extent in known]
    finder = _Finder(known, read_parent)
    for change in changes:
        if change.part != NEW:
            reused.append(change)
            continue
        pages = range(change.start, change.end, PAGE_BYTES)
        for shift, run in groupby(pages, lambda at: finder.shift_of(read(at, PAGE_BYTES), at)):
            offsets = list(run)
            start, end = offsets[0], min(offsets[-1] + PAGE_BYTES, change.end)
            pieces = []
            if shift is not None:
                near = known[
                    bisect_right(starts, start + shift) - 1 : bisect_right(starts, end + shift)
                ]
                pieces = [
                    piece._replace(start=piece.start - shift, end=piece.end - shift)
                    for piece in inside(near, [(start + shift, end + shift)])
                ]
            is_whole = sum(piece.end - piece.start for piece in pieces) == end - start
            for piece in pieces if is_whole else [Extent(start, end, NEW)]:
                reused.append(piece)
    return reused


class _Finder:
    """Looks for pages in the parent: first right after the previous match, and then by hash."""

    def __init__(self, parent: list[Extent], read_parent: Read) -> None:
        self._read = read_parent
        self._shift = 0
        pages = sum(extent.end - extent.start for extent in parent) / PAGE_BYTES
        step = PAGE_BYTES * max(1, math.ceil(pages / _INDEXED_PAGES))
        self._offsets = {
            hash(read_parent(at, PAGE_BYTES)): at
            for extent in parent
            for at in range(extent.start + -extent.start % step, extent.end, step)
        }

    def shift_of(self, page: bytes, at: int) -> int | None:
        """Return how far from `at` the parent has the same bytes, or None if they are not found."""
        for source in (at + self._shift, self._offsets.get(hash(page), -1)):
            if source >= 0 and self._read(source, PAGE_BYTES) == page:
                self._shift = source - at
                return self._shift
        return None


def copy_shared(
    extents: Iterable[Extent], name: str, ours: Manifest, file: int, theirs: Manifest, source: int
) -> Extents:
    """Fill extents of `file` from wherever `source` has the same bytes, and return the others.

    The manifests describe the two open files. On btrfs the files then share those blocks.
    """
    missing = Extents()
    pieces = _locate(extents, name, ours, theirs)
    run = None
    for piece, shift in pieces:
        if shift is None:
            missing.append(piece)
        elif run and run[1:] == (piece.start, shift):
            run = (run[0], piece.end, shift)
        else:
            _copy(run, source, file)
            run = (piece.start, piece.end, shift)
    _copy(run, source, file)
    return missing


def _locate(
    extents: Iterable[Extent], name: str, ours: Manifest, theirs: Manifest
) -> Iterator[tuple[Extent, int | None]]:
    """Split the extents, and yield how far away the other file has each piece, if it does."""
    places: defaultdict[bytes, list[Extent]] = defaultdict(list)
    for extent in sorted(theirs.files[name].extents, key=lambda extent: extent.offset):
        places[theirs.parts[extent.part].checksum].append(extent)
    for first, end, part, offset in extents:
        start, origin = first, first - offset
        for other in places.get(ours.parts[part].checksum, ()):
            low = max(start, origin + other.offset)
            high = min(end, origin + other.offset + other.end - other.start)
            if low < high:
                if start < low:
                    yield Extent(start, low, part, start - origin), None
                yield Extent(low, high, part, low - origin), other.start - other.offset - origin
                start = high
        if start < end:
            yield Extent(start, end, part, start - origin), None


def _copy(run: tuple[int, int, int] | None, source: int, file: int) -> None:
    start, end, shift = run or (0, 0, 0)
    while start < end:
        if not (copied := os.copy_file_range(source, file, end - start, start + shift, start)):
            raise OSError("a cached disk is shorter than its manifest says")
        start += copied
