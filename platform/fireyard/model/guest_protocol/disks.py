"""Calls that compare two disks, in a VM that exists only for that purpose.

The earlier disk is in the first volume drive, and the later disk is in the second.
"""

from dataclasses import dataclass, field

from fireyard.model.fields import Model
from fireyard.model.guest_protocol.call import Call, DataReply, EmptyReply


class Compared(Model):
    """The outcome of a comparison."""

    is_complete: bool
    """False if the comparison stopped at a limit."""


@dataclass(frozen=True, kw_only=True)
class DiskMountPair(Call[EmptyReply], method="disk.mount_pair"):
    """Mount both disks once they have these sizes. That replays their journals."""

    sizes: list[int]


@dataclass(frozen=True, kw_only=True)
class DiskCompare(Call[Compared], method="disk.compare"):
    """Find the files that differ, at or below `path`."""

    mounted_at: str
    """Where the sandbox had the disk mounted. Each reported path begins with this."""
    path: str
    limits: dict[str, int]
    """`files`, `patched_file_bytes`, and `patch_bytes`, which is 0 for no patches."""
    data: bytes = field(repr=False)
    """Every range of bytes in which the disks may differ: sorted, 64-bit starts and ends."""


@dataclass(frozen=True, kw_only=True)
class DiskReadChanges(Call[DataReply], method="disk.read_changes"):
    """Read part of the result, which is one `FileChange` in JSON on each line."""

    offset: int
