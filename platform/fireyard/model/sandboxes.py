from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, field_serializer

from fireyard.model import limits
from fireyard.model.fields import (
    Environment,
    Metadata,
    Model,
    Name,
    Request,
    TemplateReference,
    text_within,
)
from fireyard.model.network import NetworkPolicy, SetNetwork
from fireyard.model.volumes import MountedVolume, Mounts

DEFAULT_TEMPLATE = "base"

VmmName = Literal["firecracker", "qemu"]
CredentialNames = Annotated[list[Name], Field(max_length=limits.CREDENTIALS_PER_SCOPE)]
Seconds = Annotated[int, Field(ge=1, le=limits.IDLE_SECONDS)]
Vcpus = Annotated[int, Field(ge=1, le=limits.MAX_VCPUS)]
MemoryMib = Annotated[int, Field(ge=limits.MIN_MEMORY_MIB, le=limits.MAX_MEMORY_MIB)]
DiskMib = Annotated[int, Field(ge=limits.MIN_DISK_MIB, le=limits.MAX_DISK_MIB)]
Reason = Annotated[str, Field(min_length=1), AfterValidator(text_within(limits.REASON_BYTES))]
DEFAULT_SUSPEND_SECONDS = 6 * 3600


class State(StrEnum):
    CREATING = "creating"
    RUNNING = "running"
    PAUSED = "paused"
    SUSPENDED = "suspended"
    DELETED = "deleted"
    FAILED = "failed"


class MachineSize(Model):
    vcpus: int
    memory_mib: int
    disk_mib: int


class IdlePolicy(Model):
    pause_after: int | None = None
    suspend_after: int | None = DEFAULT_SUSPEND_SECONDS
    delete_after: int | None = None
    wake: bool = True


class SetIdle(Request):
    """Seconds without activity until each stage. Null leaves a stage out."""

    pause_after: Seconds | None = None
    suspend_after: Seconds | None = DEFAULT_SUSPEND_SECONDS
    delete_after: Seconds | None = None
    wake: bool = Field(True, description="Whether activity resumes a paused or suspended sandbox.")


class CreateSandbox(Request):
    """Sizes that are left out are the template's."""

    template: TemplateReference = DEFAULT_TEMPLATE
    checkpoint: Name | None = Field(None, description="An id or a name to start from instead.")
    vcpus: Vcpus | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    env: Environment = Field(default_factory=dict)
    metadata: Metadata = Field(default_factory=dict)
    network: SetNetwork | None = Field(None, description="By default, the organisation's, or none.")
    credentials: CredentialNames | None = Field(
        None, description="Those of its project and organisation that it may use. By default, all."
    )
    volumes: Mounts = []
    idle: SetIdle = SetIdle()
    lifetime: Seconds | None = Field(None, description="Seconds until it is deleted, in any state.")
    checkpoint_every: Seconds | None = Field(None, description="Seconds between periodic ones.")


class UpdateSandbox(Request):
    """Each field that is given replaces the old value whole."""

    env: Environment | None = None
    metadata: Metadata | None = None
    network: SetNetwork | None = None
    credentials: CredentialNames | None = Field(None, description="Null means all in its scope.")
    idle: SetIdle | None = None
    lifetime: Seconds | None = Field(None, description="Seconds from now. Null removes the limit.")
    checkpoint_every: Seconds | None = Field(None, description="Null stops periodic checkpoints.")

    @property
    def changes_egress(self) -> bool:
        return self.network is not None or "credentials" in self.model_fields_set


class ResumeSandbox(Request):
    recover: bool = Field(False, description="If it has failed, go back to its `saved_at`.")
    from_disk: bool = Field(
        False,
        description="Boot from its disk, and give up its memory. A failed sandbox boots the disk "
        "as it was left; with `recover` too, it boots the disk of its `saved_at`.",
    )


class ForkSandbox(Request):
    count: Annotated[int, Field(ge=1, le=limits.FORK_CHILDREN)] = 1


class QuarantineSandbox(Request):
    reason: Reason = Field(description="Its owner can read this.")


class Quarantine(Model):
    at: datetime
    reason: str
    by_operator: bool = Field(description="If so, only an operator can release it.")
    checkpoint: str | None = Field(None, description="The evidence, once that is stored.")


class SandboxInfo(Model):
    id: str
    state: State
    reason: str | None = Field(description="Why it is `failed`, or that its host is lost.")
    template: str
    release_id: str | None = Field(None, description="What the template's name meant at first.")
    vcpus: int
    memory_mib: int
    disk_mib: int
    metadata: dict[str, str]
    network: NetworkPolicy
    credentials: list[str] | None = Field(description="Null means all that are in its scope.")
    volumes: list[MountedVolume] = []
    volume_loss: str | None = Field(
        None, description="Why its volumes may lack its latest writes. A complete save clears it."
    )
    project: str
    host: str | None
    vmm: str = Field(description="`firecracker`, or `qemu`: emulation, for development only.")
    source: str = Field(description="`snapshot` or `pool`: where the VM came from.")
    created_at: datetime
    idle: IdlePolicy
    active_at: datetime
    expires_at: datetime | None
    checkpoint_every: int | None
    saved_at: datetime | None = Field(description="Its last durable point.")
    parent: str | None = Field(description="The sandbox that it was forked from.")
    quarantine: Quarantine | None = None

    @field_serializer("host")
    def _no_host_while_suspended(self, host: str | None) -> str | None:
        return None if self.state == State.SUSPENDED else host


class HostedSandbox(SandboxInfo):
    organisation: str
    refused_egress: int = Field(description="Refusals among its latest 1,000 egress decisions.")


class Forked(Model):
    items: list[SandboxInfo]
