"""Proving that a file is the same on two ext4 disks, without reading the file.

Times and sizes prove nothing, because root in the sandbox can forge them, or write to the disk
itself. A file is the same if its inode has the same bytes, and none of its blocks has changed. The
offsets here are those of the kernel's Documentation/filesystems/ext4.
"""

import errno
import os
import stat
import struct
from bisect import bisect_right
from functools import lru_cache

_SUPERBLOCK_AT = 1024
_SPARSE_SUPER2, _META_BG, _64_BIT, _SPARSE_SUPER = 0x200, 0x10, 0x80, 0x1
_HAS_EXTENTS = 0x80000
_INODE = struct.Struct("<H26xII4x60s4xI10xH")
_NODE_HEADER = struct.Struct("<2xH2xH4x")
_EXTENT, _INDEX = struct.Struct("<4xHHI"), struct.Struct("<4xIH2x")
_LONGEST_EXTENT = 32768  # A greater length marks an extent that is allocated and not yet written.
_DEEPEST_TREE = 5
_INODES_PER_READ = 64
_CACHED_READS = 1024


class ChangedBytes:
    """The ranges in which the host has found that the disks may differ."""

    def __init__(self, packed: bytes) -> None:
        self._bounds = list(memoryview(packed).cast("Q"))

    def overlaps(self, start: int, length: int) -> bool:
        """Return whether any byte of the range may differ."""
        following = bisect_right(self._bounds, start)
        return following % 2 == 1 or (
            following < len(self._bounds) and self._bounds[following] < start + length
        )


class _Disk:
    def __init__(self, device: str) -> None:
        self._descriptor = os.open(device, os.O_RDONLY)
        superblock = self.read(_SUPERBLOCK_AT, 1024)

        def field(offset: int, size: int = 4) -> int:
            return int.from_bytes(superblock[offset : offset + size], "little")

        compatible, incompatible, read_only = field(0x5C), field(0x60), field(0x64)
        if compatible & _SPARSE_SUPER2 or not read_only & _SPARSE_SUPER:
            raise OSError(errno.EOPNOTSUPP, "the filesystem was made with other options")
        self.block_bytes = 1024 << field(0x18)
        self._first_block, self._group_blocks = field(0x14), field(0x20)
        self._group_inodes, self._inode_bytes = field(0x28), field(0x58, 2)
        self._descriptor_bytes = field(0xFE, 2) if incompatible & _64_BIT else 32
        self._first_meta_group = field(0x104) if incompatible & _META_BG else None
        self._read_inodes = lru_cache(_CACHED_READS)(self._read_inodes_uncached)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, offset)

    def inode(self, number: int) -> bytes:
        group, index = divmod(number - 1, self._group_inodes)
        run, index = divmod(index, _INODES_PER_READ)
        size = self._inode_bytes
        return self._read_inodes(group, run)[index * size : (index + 1) * size]

    def _read_inodes_uncached(self, group: int, run: int) -> bytes:
        per_block = self.block_bytes // self._descriptor_bytes
        block, index = divmod(group, per_block)
        if block and self._first_meta_group is not None and block >= self._first_meta_group:
            block = self._first_block + block * per_block * self._group_blocks  # A grown disk.
        else:
            block += _SUPERBLOCK_AT // self.block_bytes + 1
        size = self._descriptor_bytes
        descriptor = self.read(block * self.block_bytes + index * size, size)
        table = int.from_bytes(descriptor[0x8:0xC] + descriptor[0x28:0x2C], "little")
        length = _INODES_PER_READ * self._inode_bytes
        return self.read(table * self.block_bytes + run * length, length)


class InodeFilter:
    """Decides which inodes need a closer look."""

    def __init__(self, before: str, after: str, changed: ChangedBytes) -> None:
        self._before, self._after, self._changed = _Disk(before), _Disk(after), changed

    def unchanged_type(self, number: int) -> int | None:
        """Return the inode's file type, as `stat.S_IFMT` does. Return None if it may differ."""
        inode, size = self._after.inode(number), self._after.block_bytes
        if len(inode) < _INODE.size or inode != self._before.inode(number):
            return None
        mode, sectors, flags, root, attributes, attributes_high = _INODE.unpack_from(inode)
        attributes |= attributes_high << 32
        if size != self._before.block_bytes or (
            attributes and self._changed.overlaps(attributes * size, size)
        ):
            return None
        if flags & _HAS_EXTENTS:
            return None if self._has_changed_block(root, _DEEPEST_TREE) else stat.S_IFMT(mode)
        # Without extents, only a short link or a special file is known to have no blocks.
        return None if sectors or stat.S_ISREG(mode) or stat.S_ISDIR(mode) else stat.S_IFMT(mode)

    def _has_changed_block(self, node: bytes, deepest: int) -> bool:
        size, overlaps = self._after.block_bytes, self._changed.overlaps
        count, depth = _NODE_HEADER.unpack_from(node)
        entries = node[_NODE_HEADER.size : _NODE_HEADER.size + count * _EXTENT.size]
        if depth > deepest or len(entries) != count * _EXTENT.size:
            return True
        if depth == 0:
            for length, high, low in _EXTENT.iter_unpack(entries):
                blocks = length if length <= _LONGEST_EXTENT else length - _LONGEST_EXTENT
                if overlaps((high << 32 | low) * size, blocks * size):
                    return True
            return False
        for low, high in _INDEX.iter_unpack(entries):
            offset = (high << 32 | low) * size
            child = self._after.read(offset, size)
            if len(child) < size or overlaps(offset, size):
                return True
            if self._has_changed_block(child, depth - 1):
                return True
        return False
