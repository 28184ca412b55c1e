"""Sandboxes: their states, their description, and the requests that create and change them."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import Field, field_serializer, model_validator

from fireyard.model import limits
from fireyard.model.fields import (
    Environment,
    Metadata,
    Model,
    Name,
    Reason,
    Request,
    StepNumber,
    TemplateReference,
)
from fireyard.model.image_references import ImageReference
from fireyard.model.network import NetworkPolicy, SetNetwork
from fireyard.model.volumes import MountedVolume, Mounts

DEFAULT_TEMPLATE = "base"

VmmName = Literal["firecracker", "qemu"]
CredentialNames = Annotated[list[Name], Field(max_length=limits.CREDENTIALS_PER_SCOPE)]
Seconds = Annotated[int, Field(ge=1, le=limits.IDLE_SECONDS)]
Vcpus = Annotated[int, Field(ge=1, le=limits.MAX_VCPUS)]
MemoryMib = Annotated[int, Field(ge=limits.MIN_MEMORY_MIB, le=limits.MAX_MEMORY_MIB)]
DiskMib = Annotated[int, Field(ge=limits.MIN_DISK_MIB, le=limits.MAX_DISK_MIB)]
DEFAULT_SUSPEND_SECONDS = 6 * 3600
DEFAULT_CHECKPOINT_SECONDS = 300


class State(StrEnum):
    """A sandbox's state.

    A `paused` sandbox stays on its host. A `suspended` sandbox is in the object store, on no host.
    A `failed` sandbox has lost its VM, but may still be resumed from its disk or its last save.
    """

    CREATING = "creating"
    RUNNING = "running"
    PAUSED = "paused"
    SUSPENDED = "suspended"
    DELETED = "deleted"
    FAILED = "failed"


class MachineSize(Model):
    """A VM's processors, memory and root disk."""

    vcpus: int
    memory_mib: int
    disk_mib: int


class IdlePolicy(Model):
    """The seconds without activity after which a sandbox is paused, suspended or deleted.

    Null turns a stage off.
    """

    pause_after: int | None = None
    suspend_after: int | None = DEFAULT_SUSPEND_SECONDS
    delete_after: int | None = None
    wake: bool = Field(True, description="Whether activity resumes a paused or suspended sandbox.")


class SetIdle(Request):
    """An idle policy to apply: the seconds without activity until each stage.

    Null turns a stage off. Commands, file calls, port traffic and attached streams are activity.
    """

    pause_after: Seconds | None = None
    suspend_after: Seconds | None = DEFAULT_SUSPEND_SECONDS
    delete_after: Seconds | None = None
    wake: bool = Field(True, description="Whether activity resumes a paused or suspended sandbox.")


class CreateSandbox(Request):
    """A request to create a sandbox. A size that is omitted is the template's."""

    template: TemplateReference = DEFAULT_TEMPLATE
    image: ImageReference | None = Field(
        None,
        description="An OCI image to start from instead of a template, such as `python:3.12`. The "
        "image's CMD and ENTRYPOINT are not run.",
    )
    checkpoint: Name | None = Field(
        None, description="The id or name of a checkpoint to start from, instead of a template."
    )
    vcpus: Vcpus | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    env: Environment = Field(
        default_factory=dict, description="Environment variables for every command."
    )
    metadata: Metadata = Field(
        default_factory=dict, description="Your own labels, by which sandboxes can be listed."
    )
    network: SetNetwork | None = Field(
        None,
        description="The network policy. The default is the organisation's default policy, or else "
        "no network.",
    )
    credentials: CredentialNames | None = Field(
        None,
        description="The names of the project's and organisation's credentials that the sandbox "
        "may use. The default is all of them.",
    )
    volumes: Mounts = Field([], description="The volumes to mount.")
    idle: SetIdle = SetIdle()
    lifetime: Seconds | None = Field(
        None, description="Seconds until the sandbox is deleted, whether or not it is idle."
    )
    checkpoint_every: Seconds | None = Field(
        DEFAULT_CHECKPOINT_SECONDS,
        description="Seconds between background saves to the checkpoint named `periodic`. A "
        "sandbox that has not changed is not saved. Null turns the saves off.",
    )
    history: bool = Field(
        False,
        description="Save memory and disk after each command, as a step that can be forked, "
        "compared and rolled back to.",
    )
    wait: Annotated[float, Field(ge=0, le=limits.WAIT_SECONDS)] = Field(
        0,
        exclude=True,  # A retry sends the time that is left, and is still the same request.
        description="How many seconds to queue for quota or capacity, instead of failing at once.",
    )

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.image and (self.checkpoint or self.template != DEFAULT_TEMPLATE):
            raise ValueError("give only one of `image`, `template` and `checkpoint`")
        return self


class CreateBatch(CreateSandbox):
    """A request to create several identical sandboxes."""

    count: Annotated[int, Field(ge=1, le=limits.BATCH_SANDBOXES)] = Field(
        description="How many sandboxes to create. Either all are created, or none."
    )

    @model_validator(mode="after")
    def _check_total_size(self) -> Self:
        each = len(self.model_dump_json(include={"env", "metadata", "network"}).encode())
        if self.count * each > limits.BATCH_BYTES:
            raise ValueError(
                f"`env`, `metadata` and `network` have {each} bytes, so `count` can be at most "
                f"{limits.BATCH_BYTES // each}"
            )
        return self


class UpdateSandbox(Request):
    """A change to a sandbox. Each field that is given replaces the whole old value."""

    disk_mib: DiskMib | None = Field(None, description="A larger size for the disk.")
    env: Environment | None = None
    metadata: Metadata | None = None
    network: SetNetwork | None = None
    credentials: CredentialNames | None = Field(
        None,
        description="The names of the credentials that the sandbox may use. Null means all in "
        "scope.",
    )
    idle: SetIdle | None = None
    lifetime: Seconds | None = Field(
        None, description="Seconds from now until the sandbox is deleted. Null removes the limit."
    )
    checkpoint_every: Seconds | None = Field(
        None, description="Seconds between background saves. Null turns them off."
    )

    @property
    def changes_egress(self) -> bool:
        """Whether the sandbox's gateway needs new settings after this change."""
        return self.network is not None or "credentials" in self.model_fields_set


class ResumeSandbox(Request):
    """A request to resume a paused, suspended or failed sandbox."""

    recover: bool = Field(
        False,
        description="Restore a failed sandbox to its last save (`saved_at`). Later changes are "
        "lost.",
    )
    from_disk: bool = Field(
        False,
        description="Boot from the sandbox's disk, which keeps files but not processes. A failed "
        "sandbox boots the disk as it was left or, with `recover`, the disk of its last "
        "save.",
    )
    vcpus: Vcpus | None = Field(None, description="A new number of vCPUs. Needs `from_disk`.")
    memory_mib: MemoryMib | None = Field(None, description="A new memory size. Needs `from_disk`.")
    disk_mib: DiskMib | None = Field(None, description="A larger size for the disk.")

    @model_validator(mode="after")
    def _check_boots_to_resize(self) -> Self:
        if self.new_size and not self.from_disk:
            raise ValueError("`vcpus` and `memory_mib` can change only with `from_disk`")
        return self

    @property
    def new_size(self) -> dict[str, int]:
        """The vCPUs and memory that the request sets."""
        return self.model_dump(include={"vcpus", "memory_mib"}, exclude_none=True)


class ForkSandbox(Request):
    """A request to copy a sandbox, with its memory, processes and files."""

    count: Annotated[int, Field(ge=1, le=limits.FORK_CHILDREN)] = Field(
        1, description="How many copies to create. Either all are created, or none."
    )
    metadata: Metadata | list[Metadata] = Field(
        {},
        description="Labels to add to the original's: one object for all the copies, or a list "
        "with one object for each copy.",
    )
    step: StepNumber | None = Field(
        None,
        description="Copy the state at this step of the history, instead of the current state. "
        "The original may be deleted.",
    )
    network: SetNetwork | None = Field(
        None, description="The copies' network policy. The default is the original's."
    )
    history: bool | None = Field(
        None, description="Whether the copies have history. The default is as for the original."
    )
    lifetime: Seconds | None = Field(
        None,
        description="Seconds until the copies are deleted. The default is the time that the "
        "original has left, or its whole lifetime if the original is deleted.",
    )

    @model_validator(mode="after")
    def _check_one_for_each(self) -> Self:
        if isinstance(self.metadata, list) and len(self.metadata) != self.count:
            raise ValueError(
                f"`metadata` has {len(self.metadata)} items, and `count` is {self.count}"
            )
        return self

    @property
    def metadata_of_each(self) -> list[dict[str, str]]:
        """The labels to add to each copy, in order."""
        return self.metadata if isinstance(self.metadata, list) else [self.metadata] * self.count


class QuarantineSandbox(Request):
    """A request to cut a sandbox's network, pause the sandbox and save it as evidence."""

    reason: Reason = Field(description="Why. The sandbox's owner can read the reason.")


class Quarantine(Model):
    """When and why a sandbox was quarantined."""

    at: datetime
    reason: str
    by_operator: bool = Field(
        description="Whether an operator imposed the quarantine. If so, only an operator can lift "
        "it."
    )
    checkpoint: str | None = Field(
        None,
        description="The id of the checkpoint that holds the evidence, once the checkpoint is "
        "stored.",
    )


class SandboxInfo(Model):
    """A sandbox's settings and current state."""

    id: str
    state: State
    reason: str | None = Field(
        description="Why the sandbox has failed, or a notice that its host is lost."
    )
    template: str = Field(description="The template's name, or else the same text as `image`.")
    image: str | None = Field(
        None, description="The image that the sandbox was created from, ending in its digest."
    )
    release_id: str | None = Field(
        None, description="The id of the template version that the sandbox was created from."
    )
    vcpus: int
    memory_mib: int
    disk_mib: int
    metadata: dict[str, str]
    network: NetworkPolicy
    credentials: list[str] | None = Field(
        description="The names of the credentials that the sandbox may use. Null means all in "
        "scope."
    )
    volumes: list[MountedVolume] = []
    volume_loss: str | None = Field(
        None,
        description="Why the sandbox's volumes may lack its latest writes. The next complete save "
        "clears this field.",
    )
    project: str
    host: str | None = Field(
        description="The host that the sandbox is on. Null while the sandbox is suspended."
    )
    vmm: str = Field(
        description="`firecracker`, or `qemu`, which is software emulation for development only."
    )
    source: str = Field(
        description="`pool` if the VM came from a warm pool, or `snapshot` if the VM was restored."
    )
    created_at: datetime
    idle: IdlePolicy
    active_at: datetime = Field(
        description="The last activity. The idle policy counts from this time."
    )
    expires_at: datetime | None = Field(
        description="When the sandbox's lifetime ends and the sandbox is deleted."
    )
    checkpoint_every: int | None = Field(
        description="Seconds between background saves. Null if they are off."
    )
    history: bool = Field(False, description="Whether each command is saved as a step.")
    saved_at: datetime | None = Field(
        description="The time of the last save, to which a failed sandbox can be recovered. It "
        "also advances when a background save finds that nothing has changed."
    )
    save_age_seconds: float | None = Field(
        None, description="The seconds since `saved_at`, by the platform's clock."
    )
    parent: str | None = Field(
        description="The id of the sandbox that this sandbox was forked from."
    )
    moving_to: str | None = Field(
        None, description="Set while the sandbox is paused to be moved to this host."
    )
    quarantine: Quarantine | None = Field(None, description="Set while the sandbox is quarantined.")

    @field_serializer("host")
    def _no_host_while_suspended(self, host: str | None) -> str | None:
        return None if self.state == State.SUSPENDED else host


class HostedSandbox(SandboxInfo):
    """A sandbox in an operator's list of one host's sandboxes."""

    organisation: str
    refused_egress: int = Field(
        description="How many of the sandbox's latest 1,000 egress decisions were denials."
    )


class Forked(Model):
    """The sandboxes that a fork created."""

    items: list[SandboxInfo]


class Batch(Model):
    """The sandboxes that a batch created."""

    items: list[SandboxInfo]


class Deletion(Model):
    """The result of deleting one of the sandboxes that have some metadata."""

    id: str
    error: str | None = Field(
        None, description="Why the sandbox was not deleted, or why its volumes are not saved."
    )
