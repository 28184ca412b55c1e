"""What control and workers say to each other, and how a host is shown to an operator."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from fireyard.model.fields import Model, Request
from fireyard.model.gateway import EgressSettings
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import MachineSize, VmmName
from fireyard.model.snapshots import Restore, SnapshotTraits
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import Drive

WORKER_TOKEN_AUDIENCE = "fireyard-control"
REGISTER_PATH = "/internal/v1/register"
HEARTBEAT_PATH = "/internal/v1/heartbeat"
POOLED_GENERATION = 1

Pressure = Literal["none", "tight", "short", "critical"]
"""A tight host takes no more. A short one sheds sandboxes. A critical one holds back its guests."""

HostStatus = Literal["on_trial", "in_service", "cordoned", "draining", "ending", "ended"]
Cause = Literal[
    "operator", "retire", "scale_in", "roll", "lost", "termination", "spot", "maintenance",
    "unhealthy",
]  # fmt: skip


class SnapshotCompatibility(Model):
    """The snapshots that a host can load."""

    format_versions: list[int] = []
    vmm_versions: list[str] = []
    cpu_model: str = ""
    host_kernel: str = ""


class Registration(Model):
    host: str
    url: str
    certificate_request: str
    gateway_certificate_request: str
    vmm: VmmName
    vmm_version: str
    loads: SnapshotCompatibility
    worker_release: str
    memory_mib: int
    max_sandboxes: int
    volume_id: str | None = None


class RegistrationResponse(Model):
    certificate: str
    authority: str
    gateway_certificate: str
    guest_authority: str
    """The root of every gateway's certificate, and the next if there is one. Guests trust both."""
    guest_authority_has_changed: bool = False
    default_release: TemplateVersion | None


def authorities_id(link_authority: str, guest_authority: str) -> str:
    return derived_id(link_authority, guest_authority)


class StartVmRequest(Model):
    """Control's order to run a sandbox. A later generation supersedes an earlier one."""

    generation: int
    release: TemplateVersion
    size: MachineSize
    egress: EgressSettings
    restore: Restore | None = None
    is_spare: bool = False
    """It is for a pool, or is a move's copy. Until its next order, it holds nothing of value."""
    stays_paused: bool = False
    drives: list[Drive] = []
    organisation_id: str | None = None
    """The tenant whose share of the host's queues this uses. None for a pooled VM."""


class VmReport(Model):
    generation: int
    status: Literal["starting", "running", "broken", "stopped"]
    reason: str | None = None
    is_spare: bool = False


class HostUsage(Model):
    """What a host's guests really use, which may be far less than they were promised."""

    pressure: Pressure = "none"
    short_of: Literal["memory", "disk", "metadata"] | None = None
    written_memory_mib: int = 0
    free_disk_mib: int = 0
    free_metadata_mib: int = 0
    heaviest: list[str] = Field([], description="Sandboxes that use most of what it is short of.")
    bases: list[str] = Field([], description="The templates and sizes that it has booted.")


def base_shape(release: TemplateVersion, size: MachineSize) -> str:
    return derived_id(release.boot_id, size.model_dump_json())


class Heartbeat(Model):
    host: str
    vms: dict[str, VmReport] | None = Field(description="Null between lists, if no VM has died.")
    snapshots: list[str]
    has_gateway: bool
    usage: HostUsage | None = None
    authorities: str | None = None
    """The id of those that this worker started with."""
    is_telling_guests: bool = False
    collected_after: datetime | None = Field(
        description="The time in control's last reply. A VM that ran by then must be listed."
    )


class HeartbeatResponse(Model):
    time: datetime
    remove: dict[str, int] = Field(description="Sandbox ids, each with the generation to remove.")
    unwanted_snapshots: list[str]
    shared_disks: list[str] = Field([], description="Templates' disks to fetch ahead of need.")
    authorities_are_outdated: bool = False
    may_omit_vms: bool = False
    wait_seconds: float = Field(0, description="The least time until the next heartbeat.")


class HostInfo(Model):
    name: str
    is_ready: bool
    has_gateway: bool = Field(description="Without one, its sandboxes have no network.")
    vmm: str
    vmm_version: str
    worker_release: str
    memory_mib: int
    used_memory_mib: int
    max_sandboxes: int
    used_sandboxes: int
    unknown_vms: list[str] = Field(description="VMs with no record. They are never removed.")
    last_heartbeat_at: datetime | None
    lost_at: datetime | None = Field(description="Set while it has been silent for a long time.")
    loads: SnapshotCompatibility
    proven_kernels: list[str] = Field([], description="Other kernels whose snapshots it loads.")
    status: str = Field("in_service", description="Only a host `in_service` takes sandboxes.")
    cause: str | None = Field(None, description="Why it is not in service.")
    problem: str | None = Field(None, description="What holds up its drain, or its relief.")
    instance_id: str | None = None
    pooled_vms: int = 0
    pooled_memory_mib: int = 0
    usage: HostUsage | None = Field(None, description="Null if its worker is too old to say.")

    @property
    def pressure(self) -> Pressure:
        return self.usage.pressure if self.usage else "none"

    @property
    def takes_sandboxes(self) -> bool:
        return self.is_ready and self.status == "in_service" and self.pressure == "none"

    def can_load(self, traits: SnapshotTraits) -> bool:
        loads = self.loads
        return (
            traits.format_version in loads.format_versions
            and traits.vmm_version in loads.vmm_versions
            and (traits.vmm, traits.cpu_model) == (self.vmm, loads.cpu_model)
            and traits.host_kernel in (loads.host_kernel, *self.proven_kernels)
        )

    def can_stand_in_for(self, other: "HostInfo") -> bool:
        """Whether it can load any snapshot that the other host may make."""
        ours, theirs = self.loads, other.loads
        return (
            set(ours.format_versions) >= set(theirs.format_versions)
            and set(ours.vmm_versions) >= set(theirs.vmm_versions)
            and (self.vmm, ours.cpu_model) == (other.vmm, theirs.cpu_model)
            and theirs.host_kernel in (ours.host_kernel, *self.proven_kernels)
        )


class DrainHost(Request):
    retire: bool = Field(False, description="Terminate it once it is empty.")


class LostVolume(Model):
    """A volume that has lost whatever was written to it after `saved_at`."""

    organisation: str
    project: str
    name: str
    writer: str
    saved_at: datetime | None


class Fenced(Model):
    """The ids of the sandboxes that are now `failed`, and the volumes that lost data."""

    recoverable: list[str]
    never_saved: list[str]
    lost_volumes: list[LostVolume] = []


class SnapshotGroup(Model):
    """Stored snapshots that need the same kind of host."""

    vmm: str
    vmm_version: str
    cpu_model: str
    host_kernel: str
    snapshots: int
    stored_bytes: int
    hosts: int = Field(description="The ready hosts that can load them.")
