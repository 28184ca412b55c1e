"""Finding the pages in which a file differs from its parent."""

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice, product

from fireyard.model import limits
from fireyard.packs.extents import Extent, Extents, Range
from fireyard.system.extents import extents_of, unshared_ranges

Read = Callable[[int, int], bytes]
"""Returns the bytes of a file at an offset, up to a length."""

NEW, ZEROED = -1, -2
"""The part number of a change: the range has new data, or now reads as zeros."""

PAGE_BYTES = 4096
_STEP_BYTES = limits.MIB
_RANGES_AHEAD = 128
_ZERO_PAGE = bytes(PAGE_BYTES)


def reader_of(descriptor: int) -> Read:
    """Return a function that reads the open file."""
    return lambda offset, length: os.pread(descriptor, length, offset)


def find_changes(file: int, parent: int | None) -> Extents:
    """Compare two open files on the data disk. Blocks that they share are not read."""
    size = os.fstat(file).st_size
    unshared = unshared_ranges(extents_of(file), iter(()) if parent is None else extents_of(parent))
    ranges = ((start, min(end, size)) for start, end in unshared)
    if parent is None:
        return compare(reader_of(file), None, ranges)
    return compare(reader_of(file), reader_of(parent), _reading_ahead(ranges, (file, parent)))


def compare(read: Read, read_parent: Read | None, ranges: Iterable[Range]) -> Extents:
    """Return the changes within these ranges. With no parent, that is every page with data."""
    changes = Extents()
    for start, end in ranges:
        for offset in range(start, end, _STEP_BYTES):
            after = read(offset, min(_STEP_BYTES, end - offset))
            before = read_parent(offset, len(after)) if read_parent else b""
            for change in compare_pages(after, before.ljust(len(after), b"\0"), offset):
                changes.append(change)
    return changes


def compare_pages(after: bytes, before: bytes, offset: int) -> Iterator[Extent]:
    """Yield the runs of pages that differ between two versions of the range at `offset`."""
    if before == after:
        return

    def kind_of(at: int) -> int | None:
        page = after[at : at + PAGE_BYTES]
        if before.startswith(page, at):
            return None
        return ZEROED if _ZERO_PAGE.startswith(page) else NEW

    for kind, run in groupby(range(0, len(after), PAGE_BYTES), kind_of):
        if kind is not None:
            pages = list(run)
            yield Extent(offset + pages[0], offset + min(pages[-1] + PAGE_BYTES, len(after)), kind)


def _reading_ahead(ranges: Iterator[Range], files: Iterable[int]) -> Iterator[Range]:
    """Have the kernel read many scattered ranges at once. A reflink starts with no page cache."""
    while batch := list(islice(ranges, _RANGES_AHEAD)):
        for file, (start, end) in product(files, batch):
            if end > start:
                os.posix_fadvise(file, start, min(end - start, _STEP_BYTES), os.POSIX_FADV_WILLNEED)
        yield from batch
