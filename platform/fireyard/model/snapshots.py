"""Saved machines: where one can be loaded, and what control and workers say about them."""

from datetime import datetime

from pydantic import Field

from fireyard.model.fields import Model, Name, Request
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import TemplateVersion

SNAPSHOT_FORMAT = 1
PERIODIC_CHECKPOINT = "periodic"


class SnapshotTraits(Model):
    """What a snapshot was made on. Its guest bundle is inside it, so any host can have that."""

    format_version: int
    vmm: str
    vmm_version: str
    cpu_model: str
    host_kernel: str
    guest_bundle: str

    def __str__(self) -> str:
        return f"{self.vmm} {self.vmm_version}, CPU {self.cpu_model}, Linux {self.host_kernel}"


class CaptureRequest(Model):
    """Control's order to save a sandbox on its host's own disk."""

    snapshot_id: str
    stays_paused: bool
    is_durable: bool
    is_forced: bool = False
    """Take the snapshot even if the guest does not flush its disks promptly."""


class CaptureLeftDisk(Model):
    """Control's request to make a snapshot of the disks that a failed sandbox left."""

    snapshot_id: str
    size: MachineSize


class Captured(Model):
    id: str
    base_id: str
    traits: SnapshotTraits
    volumes: list[str] = []
    """The version on each volume drive."""
    has_lost_writes: bool = False
    """True if a write to one of the VM's disks has failed."""
    is_unflushed: bool = False
    """True if a forced snapshot's disks lack writes that only its memory holds."""


class StoreSnapshot(Model):
    base_object: str
    release: TemplateVersion


class Stored(Model):
    sha256: str
    bytes: int


class SnapshotSource(Model):
    """Without `sha256` it was never stored, and only the host that made it has it."""

    id: str
    traits: SnapshotTraits
    base_id: str
    base_object: str | None
    sha256: str | None
    bytes: int
    volumes: list[str] = []


class FetchSnapshot(Model):
    source: SnapshotSource
    release: TemplateVersion


class Restore(Model):
    source: SnapshotSource
    is_continuation: bool
    """The sandbox carries on from where it stopped, and its clients with it."""
    from_disk: bool = False


class CreateCheckpoint(Request):
    name: Name | None = Field(None, description="Unique in its sandbox. By default, its id.")


class RollBack(Request):
    checkpoint: Name = Field(description="An id or a name.")


class CheckpointInfo(Model):
    id: str
    name: str
    sandbox: str
    project: str
    template: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    stored_bytes: int
    traits: SnapshotTraits
    created_at: datetime


def snapshot_object(snapshot_id: str) -> str:
    return f"snapshots/v{SNAPSHOT_FORMAT}/{snapshot_id}"


def base_object(object_id: str) -> str:
    return f"bases/v{SNAPSHOT_FORMAT}/{object_id}"
