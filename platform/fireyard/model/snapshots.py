"""Snapshots and checkpoints, and the messages with which workers take, store and restore them.

Field names call the boot snapshot that a snapshot descends from its `base`.
"""

from datetime import datetime
from typing import Self

from pydantic import Field, model_validator

from fireyard.model.fields import Model, Name, Request, StepNumber
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import TemplateVersion

PERIODIC_CHECKPOINT = "periodic"
UNSTORED_SECONDS = 24 * 3600
"""How long a host keeps a snapshot that was never stored, in case control still asks for it."""


class SnapshotTraits(Model):
    """The kind of host that took a snapshot, which decides where it can be restored."""

    format_version: int
    vmm: str
    vmm_version: str
    cpu_model: str
    host_kernel: str
    guest_bundle: str = Field(
        description="The guest kernel and agent. Both are inside the snapshot, so they do not "
        "limit the choice of host."
    )

    def __str__(self) -> str:
        return f"{self.vmm} {self.vmm_version}, CPU {self.cpu_model}, Linux {self.host_kernel}"


class CaptureRequest(Model):
    """The control plane's request to take a snapshot on the host's data disk."""

    snapshot_id: str
    stays_paused: bool
    """Whether the VM stays paused afterwards."""
    is_durable: bool
    """Whether the snapshot will be stored, in which case the guest first flushes its disks."""
    is_forced: bool = False
    """Take the snapshot even if the guest does not flush its disks promptly."""
    is_automatic: bool = False
    """No user waits for the result, so a lost write is also reported to the next user who saves."""
    is_step: bool = False
    """The VM's next snapshot may be taken before this one is stored, and is a change to it."""


class CaptureLeftDisk(Model):
    """The control plane's request to take a snapshot of the disks that a failed sandbox left."""

    snapshot_id: str
    size: MachineSize


class Captured(Model):
    """A snapshot that a worker has taken, and has not yet stored."""

    id: str
    base_id: str
    """The boot snapshot that this snapshot descends from."""
    traits: SnapshotTraits
    volumes: list[str] = []
    """The id of the volume version on each volume drive."""
    has_lost_writes: bool = False
    """True if a write to one of the VM's disks has failed."""
    is_unflushed: bool = False
    """True if a forced snapshot's disks lack writes that only its memory holds."""


class Changed(Model):
    """Whether a VM may have changed since a snapshot was taken of it."""

    has_changed: bool


class StoreSnapshot(Model):
    """The control plane's request to upload a snapshot, and some of its volume versions."""

    snapshot_id: str
    volumes: list[str]
    is_background: bool
    """Whether the upload has a lower priority than other transfers."""
    is_thorough: bool
    """Whether every pack that the snapshot reuses must be checked first."""


class SnapshotSource(Model):
    """Everything that a worker needs to find a snapshot and verify it."""

    id: str
    traits: SnapshotTraits
    base_id: str
    base_object: str | None
    """Set only if release 0.1.0 stored the snapshot, as a difference from this object."""
    sha256: str | None
    """None if the snapshot was never stored, so that only the host that took it has a copy."""
    bytes: int
    volumes: list[str] = []


class FetchSnapshot(Model):
    """The control plane's request to download a snapshot to the host's data disk."""

    source: SnapshotSource
    release: TemplateVersion


class Restore(Model):
    """Which snapshot a VM starts from, and how."""

    source: SnapshotSource
    is_continuation: bool
    """True if the same sandbox continues, with its clients. False for a copy or a rollback."""
    from_disk: bool = False
    """Boot from the snapshot's disk, and discard the snapshot's memory."""


class CreateCheckpoint(Request):
    """A request to save a sandbox's memory and disks while the sandbox keeps running."""

    name: Name | None = Field(
        None,
        description="A name that is unique within the sandbox. The default is the checkpoint's id.",
    )


class RollBack(Request):
    """A request to return a sandbox to a checkpoint or a step. Set one of the two fields."""

    checkpoint: Name | None = Field(None, description="The checkpoint's id or name.")
    step: StepNumber | None = Field(None, description="A step of the sandbox's history.")

    @model_validator(mode="after")
    def _check_one_target(self) -> Self:
        if (self.checkpoint is None) == (self.step is None):
            raise ValueError("give exactly one of `checkpoint` and `step`")
        return self


class CheckpointInfo(Model):
    """A saved state of a sandbox. A checkpoint is kept until it is deleted."""

    id: str
    name: str
    sandbox: str = Field(
        description="The id of the sandbox that was saved, which may since have been deleted."
    )
    project: str
    template: str
    vcpus: int
    memory_mib: int
    disk_mib: int
    stored_bytes: int = Field(
        description="The compressed size in the object store, including what the checkpoint shares "
        "with other saves."
    )
    traits: SnapshotTraits
    created_at: datetime
