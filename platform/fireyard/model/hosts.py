"""Messages between the control plane and workers, and the operator's view of a host."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import Field, computed_field

from fireyard.model.errors import Problem
from fireyard.model.fields import Model, Request
from fireyard.model.gateway import EgressSettings
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import MachineSize, VmmName
from fireyard.model.snapshots import Restore, SnapshotTraits
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import Drive

DEFAULT_CGROUP_PARENT = "fireyard"
WORKER_TOKEN_AUDIENCE = "fireyard-control"
REGISTER_PATH = "/internal/v1/register"
HEARTBEAT_PATH = "/internal/v1/heartbeat"
POOLED_GENERATION = 1

Pressure = Literal["none", "tight", "short", "critical"]
"""How close a host is to running out of memory or disk.

`tight` (warning): the host accepts no new sandbox. `short` (high): sandboxes are also moved away.
`critical`: the worker also pauses the guests whose usage still grows.
"""

HostStatus = Literal["on_trial", "in_service", "cordoned", "draining", "ending", "ended"]
"""`on_trial` means that a new host has yet to pass its canary. `ending` means terminating."""
Cause = Literal[
    "operator", "retire", "scale_in", "roll", "lost", "termination", "spot", "maintenance",
    "unhealthy",
]  # fmt: skip
"""Why a host was taken out of service."""


class SnapshotCompatibility(Model):
    """The properties of a host that decide which snapshots the host can restore."""

    format_versions: list[int] = Field(
        [], description="The snapshot formats that the worker reads."
    )
    vmm_versions: list[str] = Field([], description="The VMM versions that are installed.")
    cpu_model: str = ""
    host_kernel: str = Field("", description="The host's Linux release.")


class Registration(Model):
    """The first message of a worker to the control plane, sent each time the worker starts."""

    host: str
    url: str
    """Where the control plane can reach the worker."""
    certificate_request: str
    """A CSR for the worker's mutual TLS certificate."""
    gateway_certificate_request: str
    """A CSR for the CA of the host's gateway."""
    vmm: VmmName
    vmm_version: str
    loads: SnapshotCompatibility
    worker_release: str
    """The version of Fireyard that the worker runs."""
    memory_mib: int
    max_sandboxes: int
    vcpus: int | None = None
    """The host's vCPU budget. A worker of release 0.1.0 has none."""
    volume_id: str | None = None
    """Identifies the host's data disk. A new id under an old name means a new host."""


class RegistrationResponse(Model):
    """The certificates that a registered worker needs."""

    certificate: str
    authority: str
    """The certificate of the worker CA."""
    gateway_certificate: str
    guest_authority: str
    """The certificate of the egress CA, and of the next egress CA during a rotation."""
    guest_authority_has_changed: bool = False
    """Whether the egress CA was ever rotated, so that a restored guest may trust an old CA."""
    default_release: TemplateVersion | None
    """The current version of the default template."""


def ca_set_id(link_authority: str, guest_authority: str) -> str:
    """Return an id that changes whenever the worker CA or the egress CA does."""
    return derived_id(link_authority, guest_authority)


class StartVmRequest(Model):
    """The control plane's request to start or restore a VM."""

    generation: int
    """Increases each time the sandbox is placed. A later generation replaces an earlier."""
    release: TemplateVersion
    size: MachineSize
    egress: EgressSettings
    restore: Restore | None = None
    """The snapshot to restore. None starts from the template's boot snapshot."""
    is_spare: bool = False
    """Whether this is a standby VM: a pooled VM, or the unfinished copy in a move.

    A standby VM holds no user data until the control plane's next request for the VM.
    """
    stays_paused: bool = False
    drives: list[Drive] = []
    organisation_id: str | None = None
    """The tenant whose share of the host's queues this uses. None for a pooled VM."""


class VmStarted(Model):
    """A worker's reply to a `StartVmRequest`."""

    phases: dict[str, float] = {}
    """The seconds of each phase of the start."""


class StartVms(Model):
    """A request to start several VMs that differ only in their ids and gateway keys."""

    common: StartVmRequest
    keys: dict[Annotated[str, Field(pattern=r"^[a-z0-9]{1,64}$")], str]
    """The `egress.key` of each VM, by sandbox id."""

    def request_for(self, sandbox_id: str) -> StartVmRequest:
        """Return the request to start one of the VMs."""
        egress = self.common.egress.model_copy(update={"key": self.keys[sandbox_id]})
        return self.common.model_copy(update={"egress": egress})


class VmsStarted(Model):
    """A worker's reply to `StartVms`."""

    errors: dict[str, Problem] = {}
    """Why a VM did not start, by sandbox id."""


class VmReport(Model):
    """The state of one VM, in a heartbeat."""

    generation: int
    status: Literal["starting", "running", "broken", "stopped"]
    reason: str | None = None
    """Why the VM is broken."""
    is_spare: bool = False
    """Whether this is a standby VM. See `StartVmRequest.is_spare`."""


class HostUsage(Model):
    """What a host's guests really use, which may be far less than their configured sizes."""

    pressure: Pressure = Field(
        "none",
        description="`none`; `tight`, when the host accepts no new sandbox; `short`, when "
        "sandboxes are also moved away; or `critical`, when growing guests are also paused.",
    )
    short_of: Literal["memory", "disk", "metadata"] | None = Field(
        None,
        description="The resource that causes the pressure. `metadata` is btrfs metadata space.",
    )
    written_memory_mib: int = Field(0, description="The memory that guests have written to.")
    free_disk_mib: int = Field(0, description="Free space on the host's data disk.")
    free_metadata_mib: int = Field(0, description="Free btrfs metadata space on the data disk.")
    heaviest: list[str] = Field(
        [], description="The ids of the sandboxes that use most of the scarce resource."
    )
    bases: list[str] = Field(
        [],
        description="The keys of the host's boot snapshots, by template version and size.",
    )


def generic_shape(size: MachineSize) -> str:
    """Return the key of the generic VMs of this size, which can take any root disk."""
    return derived_id("generic", str(size.vcpus), str(size.memory_mib))


def base_shape(release: TemplateVersion, size: MachineSize) -> str:
    """Return the key of the boot snapshot that a sandbox of this template and size starts from."""
    if release.needs_own_boot:
        return derived_id(release.boot_id, size.model_dump_json())
    return generic_shape(size)


class Heartbeat(Model):
    """A worker's periodic report to the control plane."""

    host: str
    vms: dict[str, VmReport] | None
    """The inventory of VMs, by sandbox id. None if this heartbeat omits the inventory.

    A worker never omits the inventory after a VM has died.
    """
    snapshots: list[str]
    """The ids of the snapshots on the host's data disk."""
    added_disks: list[str] = []
    removed_disks: list[str] = []
    """How the host's cache of template disks differs from what earlier heartbeats have reported."""
    has_gateway: bool
    usage: HostUsage
    authorities: str
    """The `ca_set_id` of the CAs that the worker received when it registered."""
    is_telling_guests: bool = False
    """Whether the worker is still installing a new egress CA in its guests."""
    collected_after: datetime | None
    """The `time` of the previous reply. Every VM that ran by then must be in `vms`."""


class HeartbeatResponse(Model):
    """The control plane's reply to a heartbeat."""

    time: datetime
    remove: dict[str, int]
    """The VMs to remove, as a generation for each sandbox id."""
    unwanted_snapshots: list[str]
    """The ids of the snapshots to delete from the host's data disk."""
    shared_disks: list[str] = []
    """The SHA-256 of each shared template's disk, for the worker to prefetch."""
    authorities_are_outdated: bool = False
    """Whether a CA was rotated. The worker then restarts, and registers again."""
    may_omit_vms: bool = True
    """Always true. It stays on the wire for fc98081 workers, which send their whole inventory in
    every heartbeat unless they receive this field.
    """
    wait_seconds: float = 0
    """The minimum time until the next heartbeat."""


class HostInfo(Model):
    """A host that runs sandboxes."""

    name: str
    is_ready: bool = Field(description="Whether the host's worker has sent a heartbeat recently.")
    has_gateway: bool = Field(
        description="Whether the host's gateway is running. If not, the host's sandboxes have no "
        "network."
    )
    vmm: str = Field(description="`firecracker` or `qemu`.")
    vmm_version: str
    worker_release: str = Field(description="The version of Fireyard that the worker runs.")
    memory_mib: int = Field(description="The memory that the host offers to sandboxes.")
    used_memory_mib: int = Field(
        description="The memory that is reserved for the host's sandboxes."
    )
    vcpus: int | None = Field(
        None, description="The vCPUs that the host offers to sandboxes. Null means no limit."
    )
    used_vcpus: int = Field(0, description="The vCPUs that are reserved for the host's sandboxes.")
    max_sandboxes: int
    used_sandboxes: int
    unknown_vms: list[str] = Field(
        description="The ids of VMs that the database has no record of. Such a VM is never removed "
        "automatically."
    )
    last_heartbeat_at: datetime | None
    lost_at: datetime | None = Field(
        description="When the host was marked as lost, because its heartbeats stopped. Null if the "
        "host is not lost."
    )
    loads: SnapshotCompatibility = Field(description="Which snapshots the host can restore.")
    proven_kernels: list[str] = Field(
        [],
        description="Other host kernels whose snapshots passed a canary restore on this kind of "
        "host.",
    )
    status: str = Field(
        "in_service",
        description="`on_trial` (yet to pass its canary), `in_service`, `cordoned`, `draining`, "
        "`ending` (terminating) or `ended`. Only a host that is `in_service` accepts "
        "sandboxes.",
    )
    cause: str | None = Field(None, description="Why the host is not in service.")
    problem: str | None = Field(
        None,
        description="What prevents sandboxes from being moved off the host, in a drain or under "
        "pressure.",
    )
    instance_id: str | None = Field(None, description="The id of the host's cloud instance.")
    pooled_vms: int = 0
    pooled_memory_mib: int = 0
    usage: HostUsage | None = Field(
        None, description="Measured usage. Null until the host's first heartbeat."
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def health(self) -> str:
        """`ok`, or the host's worst problem, or its `status` if it is not in service."""
        problems = {
            "ending": self.status == "ending",
            "lost": self.lost_at,
            "silent": not self.is_ready,
            "no_gateway": not self.has_gateway,
            f"low_{self.usage and self.usage.short_of}": self.pressure != "none",
            self.status: self.status != "in_service",
        }
        return next((name for name, applies in problems.items() if applies), "ok")

    @property
    def pressure(self) -> Pressure:
        """The host's pressure level, or `none` if the host has not reported yet."""
        return self.usage.pressure if self.usage else "none"

    @property
    def takes_sandboxes(self) -> bool:
        """Whether new sandboxes may be placed on the host, if there is room."""
        return self.is_ready and self.status == "in_service" and self.pressure == "none"

    @property
    def demand_mib(self) -> int:
        """The used share of the host's memory or vCPUs, whichever is larger, as memory."""
        by_cpu = self.memory_mib * self.used_vcpus // self.vcpus if self.vcpus else 0
        return max(self.used_memory_mib, by_cpu)

    def with_more(self, sandboxes: int, vcpus: int, memory_mib: int) -> Self:
        """Return the host as it would be with that much more reserved."""
        used = {
            "used_sandboxes": self.used_sandboxes + sandboxes,
            "used_vcpus": self.used_vcpus + vcpus,
            "used_memory_mib": self.used_memory_mib + memory_mib,
        }
        return self.model_copy(update=used)

    def can_load(self, traits: SnapshotTraits) -> bool:
        """Return whether the host can restore a snapshot that has these traits."""
        loads = self.loads
        return (
            traits.format_version in loads.format_versions
            and traits.vmm_version in loads.vmm_versions
            and (traits.vmm, traits.cpu_model) == (self.vmm, loads.cpu_model)
            and traits.host_kernel in (loads.host_kernel, *self.proven_kernels)
        )

    def can_stand_in_for(self, other: "HostInfo") -> bool:
        """Return whether this host can restore every snapshot that `other` may take."""
        ours, theirs = self.loads, other.loads
        return (
            set(ours.format_versions) >= set(theirs.format_versions)
            and set(ours.vmm_versions) >= set(theirs.vmm_versions)
            and (self.vmm, ours.cpu_model) == (other.vmm, theirs.cpu_model)
            and theirs.host_kernel in (ours.host_kernel, *self.proven_kernels)
        )


class DrainHost(Request):
    """A request to move every sandbox off a host."""

    retire: bool = Field(False, description="Terminate the host once it is empty.")


class LostVolume(Model):
    """A volume that lost whatever was written to it after `saved_at`."""

    organisation: str
    project: str
    name: str
    writer: str = Field(description="The id of the sandbox that was writing to the volume.")
    saved_at: datetime | None = Field(
        description="The volume's last save. Null if the volume was never saved."
    )


class Fenced(Model):
    """The result of fencing a host. All the host's sandboxes are now `failed`."""

    recoverable: list[str] = Field(
        description="The ids of the sandboxes that can be recovered from their last save."
    )
    never_saved: list[str] = Field(
        description="The ids of the sandboxes that have no save to recover."
    )
    lost_volumes: list[LostVolume] = Field([], description="The volumes that lost data.")


class SnapshotGroup(Model):
    """The stored snapshots that need one kind of host."""

    vmm: str
    vmm_version: str
    cpu_model: str
    host_kernel: str
    snapshots: int = Field(description="How many snapshots need this kind of host.")
    stored_bytes: int
    hosts: int = Field(description="How many ready hosts can restore these snapshots.")
