"""The record that a worker writes beside each VM, so that the next worker can adopt the VM."""

import asyncio
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal, Self

from fireyard.model.fields import Model
from fireyard.model.gateway import EgressSettings
from fireyard.model.sandboxes import MachineSize
from fireyard.system.files import write_atomically
from fireyard.system.hardware import boot_id
from fireyard.system.threads import in_thread

_RECORD_FILE = "record.json"


class VmRecord(Model):
    """The content of record.json. A VM's folder without a record is an interrupted start.

    The status `parked` means hibernated. `is_spare` marks a standby VM: a pooled VM, or the
    unfinished copy of a move.
    """

    format_version: Literal[1] = 1
    generation: int
    size: MachineSize
    uid: int
    egress: EgressSettings
    status: Literal["running", "parked", "stopped"]
    vmm_version: str
    is_paused: bool = False
    is_flushed: bool = False
    """True if the VM is not running, and its guest flushed its disks before it stopped."""
    has_lost_writes: bool = False
    """True if a flush has ever reported that a write to one of the VM's disks failed."""
    unreported_loss: str | None = None
    """The error of a lost write that only an automatic save has seen."""
    detach_began_at: float | None = None
    """When control first asked for the VM's volumes, as a Unix time."""
    is_spare: bool = False
    sequence: int = 0
    """The sequence number of the last request to pause, unpause or save."""
    last_snapshot: str | None = None
    parent: str | None = None
    """The VM's last stored snapshot or step, or else the snapshot that it was restored from."""
    template_disk: str | None = None
    largest_volume_mib: int = 0
    host_boot: str | None = None
    """The host's boot id. After a host restart, the VM's disks may lack some of its writes."""

    @property
    def is_from_earlier_boot(self) -> bool:
        """Whether the host is known to have restarted since the VM started."""
        return self.host_boot not in (None, boot_id())

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the record in a VM's folder."""
        return cls.model_validate_json((folder / _RECORD_FILE).read_bytes())

    @staticmethod
    def is_in(folder: Path) -> bool:
        """Return whether the folder has a record, which means that the VM finished starting."""
        return (folder / _RECORD_FILE).exists()

    def write(self, folder: Path) -> None:
        """Replace the record in a VM's folder."""
        # Only a hibernated VM survives a host restart, so only its record needs an fsync.
        durable = self.status == "parked"
        write_atomically(folder / _RECORD_FILE, self.model_dump_json(), durable)


class RecordKeeper:
    """Keeps one VM's record in memory and in its folder. A stalled disk stalls only this VM."""

    def __init__(self, record: VmRecord, folder: Path) -> None:
        self.record = record
        self._folder = folder
        self._is_behind = False
        self._writing = asyncio.Lock()

    def change(self, **changes: object) -> None:
        """Change the record in memory only. The next write includes the change."""
        self.record = self.record.model_copy(update=changes)

    async def write(self, **changes: object) -> None:
        """Change the record on disk, and only then in memory."""

        def write_unless_removed(record: VmRecord) -> None:
            with suppress(FileNotFoundError):
                record.write(self._folder)

        async with self._writing:
            await in_thread(partial(write_unless_removed, self.record.model_copy(update=changes)))
            self.change(**changes)

    async def write_eventually(self, **changes: object) -> None:
        """Record something that has already happened. If the disk is full, `catch_up` retries."""
        self.change(**changes)
        self._is_behind = True
        await self.catch_up()

    async def catch_up(self) -> None:
        """Retry a write that `write_eventually` could not complete."""
        if self._is_behind:
            self._is_behind = False
            try:
                await self.write()
            except OSError:
                self._is_behind = True
