"""Where one VM lives on its host. It is a plain value, so adopting a VM is only recomputing it."""

from dataclasses import dataclass
from pathlib import Path

from fireyard.model.bundle import AGENT_DRIVE_FILE
from fireyard.model.sandboxes import MachineSize
from fireyard.system.cgroups import Cgroup

# A snapshot records these names, so they are the same in every jail and every snapshot folder.
ROOT_DISK_FILE = "root.ext4"
MEMORY_FILE = "memory"
STATE_FILE = "state"
# A snapshot freezes the list of devices, so volumes must have their drives from the first boot.
VOLUME_FILES = tuple(f"volume{number}" for number in range(4))
DRIVE_FILES = (ROOT_DISK_FILE, AGENT_DRIVE_FILE, *VOLUME_FILES)

# Links to the base that a VM or snapshot descends from. Stored snapshots are differences from it.
BASE_FILE, BASE_MEMORY_FILE, BASE_DISK_FILE = "base.json", "base.memory", "base.ext4"

CHANNEL_SOCKET = "channel.sock"
API_SOCKET = "api.sock"


@dataclass(frozen=True)
class Vm:
    id: str
    size: MachineSize
    uid: int
    folder: Path
    cgroup: Cgroup
    vmm_version: str
    largest_volume_mib: int = 0

    @property
    def jail(self) -> Path:
        """All that the VMM can see. It can write here, so the host trusts no name in it."""
        return self.folder / "root"

    @property
    def vmm_log(self) -> Path:
        return self.folder / "vmm.log"

    @property
    def vmm_messages(self) -> Path:
        """The log of a VMM that does not log to stderr, which is `vmm_log`."""
        return self.folder / "vmm-messages.log"

    @property
    def console_log(self) -> Path:
        return self.folder / "console.log"


class VmmError(Exception):
    """A VMM did not do what it was asked."""
