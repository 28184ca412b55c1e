"""What a worker writes beside each VM, so that the next worker can adopt it."""

from pathlib import Path
from typing import Literal, Self

from fireyard.model.fields import Reply
from fireyard.model.gateway import EgressSettings
from fireyard.model.sandboxes import MachineSize
from fireyard.system.files import write_atomically

_RECORD_FILE = "record.json"


class VmRecord(Reply):
    """A VM's folder has no record until the VM is ready, so one without is a cut-off start."""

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
    detach_began_at: float | None = None
    """When control first asked for the VM's volumes, as a Unix time."""
    is_spare: bool = False
    sequence: int = 0
    """That of the last order to pause, unpause or save."""
    last_snapshot: str | None = None
    template_disk: str | None = None
    largest_volume_mib: int = 0
    host_boot: str | None = None
    """If the host has restarted since, only some of what the VM wrote has reached its disks."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls.model_validate_json((folder / _RECORD_FILE).read_bytes())

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / _RECORD_FILE).exists()

    def write(self, folder: Path) -> None:
        # Only a parked VM outlives its host's memory, so only its record must reach the disk.
        durable = self.status == "parked"
        write_atomically(folder / _RECORD_FILE, self.model_dump_json(), durable)
