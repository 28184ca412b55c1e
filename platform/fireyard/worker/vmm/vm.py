"""A VM's identity and paths on its host."""

from dataclasses import dataclass
from pathlib import Path

from fireyard.model import limits
from fireyard.model.bundle import AGENT_DRIVE_FILE
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import DISK_FILE
from fireyard.system.cgroups import Cgroup

# A snapshot records these names, so they are the same in every jail and every snapshot folder.
ROOT_DISK_FILE = DISK_FILE
MEMORY_FILE = "memory"
STATE_FILE = "state"
# A snapshot fixes the list of devices, so the drives for volumes must exist from the first boot.
VOLUME_FILES = tuple(f"volume{number}" for number in range(4))
DRIVE_FILES = (ROOT_DISK_FILE, AGENT_DRIVE_FILE, *VOLUME_FILES)

# The base is the boot snapshot that a VM or snapshot descends from. Only the host that booted the
# base has links to its memory and disk. A VM's first save is stored as a change to them.
BASE_PREFIX = "base."
BASE_FILE, BASE_MEMORY_FILE, BASE_DISK_FILE = "base.json", "base.memory", "base.ext4"

CHANNEL_SOCKET = "channel.sock"
API_SOCKET = "api.sock"


@dataclass(frozen=True)
class Vm:
    """Where a VM lives. This is a plain value, so a new worker recomputes it to adopt the VM."""

    id: str
    size: MachineSize
    uid: int
    folder: Path
    cgroup: Cgroup
    vmm_version: str
    largest_volume_mib: int = 0

    @property
    def jail(self) -> Path:
        """The only folder that the VMM can see. The VMM can write here, so trust no name in it."""
        return self.folder / "root"

    @property
    def disk_bytes(self) -> int:
        """The root disk's size, which may have grown since the VM started."""
        return max(self.size.disk_mib * limits.MIB, (self.jail / ROOT_DISK_FILE).lstat().st_size)

    @property
    def vmm_log(self) -> Path:
        """The file that receives the VMM's stderr."""
        return self.folder / "vmm.log"

    @property
    def vmm_messages(self) -> Path:
        """The log of a VMM that does not log to stderr."""
        return self.folder / "vmm-messages.log"

    @property
    def console_log(self) -> Path:
        """The file that receives the guest's console during a cold boot."""
        return self.folder / "console.log"


class VmmError(Exception):
    """A VMM or its guest failed to carry out a request."""
