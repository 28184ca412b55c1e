"""Finding where two files may differ without reading them: reflinked files share their extents."""

import fcntl
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_FS_IOC_FIEMAP = 0xC020660B
_REQUEST = struct.Struct("=QQIIII")
_EXTENT = struct.Struct("=QQQ16xI12x")
_FLUSH_FIRST = 0x1
_LAST, _UNWRITTEN, _SHARED = 0x1, 0x800, 0x2000
_PER_CALL = 4096
_EVERYTHING = 2**63


@dataclass(frozen=True)
class Extent:
    """A range of a file that has blocks on the disk."""

    start: int
    end: int
    displacement: int | None
    """The offset on the disk minus the offset in the file. None if that is not certain."""


def extents_of(descriptor: int) -> Iterator[Extent]:
    """Flush an open file, and yield its extents in order."""
    position = 0
    while True:
        header = _REQUEST.pack(position, _EVERYTHING - position, _FLUSH_FIRST, 0, _PER_CALL, 0)
        buffer = bytearray(header + bytes(_PER_CALL * _EXTENT.size))
        fcntl.ioctl(descriptor, _FS_IOC_FIEMAP, buffer)
        count = _REQUEST.unpack_from(buffer)[3]
        found = buffer[_REQUEST.size : _REQUEST.size + count * _EXTENT.size]
        for start, physical, length, flags in _EXTENT.iter_unpack(found):
            is_plain = not flags & ~(_LAST | _SHARED)
            if flags & ~(_LAST | _SHARED) != _UNWRITTEN:  # An unwritten extent reads as a hole.
                yield Extent(
                    max(start, position), start + length, physical - start if is_plain else None
                )
            position = start + length
        if count < _PER_CALL:
            return


def unshared_ranges(ours: Iterator[Extent], theirs: Iterator[Extent]) -> Iterator[tuple[int, int]]:
    """Yield every range except those where both files have a hole, or have the same blocks."""
    end_of_file = Extent(_EVERYTHING, _EVERYTHING + 1, None)
    position, pair = 0, (next(ours, end_of_file), next(theirs, end_of_file))
    while (position := max(position, min(extent.start for extent in pair))) < _EVERYTHING:
        end = min(extent.end if extent.start <= position else extent.start for extent in pair)
        first, second = (e.displacement if e.start <= position else None for e in pair)
        if first is None or first != second:
            yield position, end
        position = end
        pair = (
            next(ours, end_of_file) if pair[0].end <= end else pair[0],
            next(theirs, end_of_file) if pair[1].end <= end else pair[1],
        )


def share_all_blocks(one: Path, other: Path) -> bool:
    """Return whether two files use the same disk blocks throughout, and so are identical."""
    with one.open("rb") as ours, other.open("rb") as theirs:
        return not any(unshared_ranges(extents_of(ours.fileno()), extents_of(theirs.fileno())))
