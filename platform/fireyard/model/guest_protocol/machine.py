"""Calls that act on the whole VM."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from fireyard.model.fields import Model
from fireyard.model.guest_protocol.call import Call, EmptyReply

_Amount = Annotated[float, Field(ge=0, lt=2**53)]
_Timestamp = Annotated[float, Field(ge=0, lt=2**36)]


class AgentVersion(Model):
    """The version of the protocol that an agent speaks."""

    version: int


class UsageSample(Model):
    """The guest's resource use at one time. Memory and disk are in bytes."""

    at: _Timestamp
    cpu_percent: _Amount
    """Of all the guest's vCPUs together."""
    memory_total: _Amount
    memory_used: _Amount
    memory_cached: _Amount
    disk_total: _Amount
    disk_used: _Amount


class UsageHistory(Model):
    """Recent samples, oldest first. All times are by the guest's clock."""

    now: _Timestamp
    samples: list[UsageSample]


class UserActivity(Model):
    """Whether any user process has run since user processes were last frozen."""

    has_run: bool


class GuestClock(Model):
    """The guest's time, in nanoseconds since 1970."""

    time_ns: int


class SystemdStarted(Model):
    """Whether the image has systemd. If so, systemd is now process 1."""

    is_installed: bool


@dataclass(frozen=True, kw_only=True)
class Hello(Call[AgentVersion], method="hello"):
    """Ask for the protocol version. This is the first call on every connection."""


@dataclass(frozen=True, kw_only=True)
class Ping(Call[EmptyReply], method="ping"):
    """Check that the agent answers."""


@dataclass(frozen=True, kw_only=True)
class MachineRefresh(Call[EmptyReply], method="machine.refresh"):
    """Set the clock, reseed the kernel's random generator with `data`, and thaw user processes."""

    time_ns: int
    data: bytes = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class MachineAdjustClock(Call[GuestClock], method="machine.adjust_clock"):
    """Add an offset to the guest's clock, and read the clock."""

    offset_ns: int = 0


@dataclass(frozen=True, kw_only=True)
class MachineStartSystemd(Call[SystemdStarted], method="machine.start_systemd"):
    """Make the image's systemd process 1. The agent restarts, and loses its commands."""


@dataclass(frozen=True, kw_only=True)
class MachineBecome(Call[EmptyReply], method="machine.become"):
    """Give a clone its own identity, and drop the streams and finished commands of its parent."""

    hostname: str
    machine_id: str


@dataclass(frozen=True, kw_only=True)
class MachineEndConnections(Call[EmptyReply], method="machine.end_connections"):
    """Abort the TCP connections that leave the VM. After a restore, their other ends are gone."""

    own_address: str


@dataclass(frozen=True, kw_only=True)
class MachineFlush(Call[EmptyReply], method="machine.flush"):
    """Write out and trim every filesystem. The call fails if a write to a drive was lost."""


@dataclass(frozen=True, kw_only=True)
class MachineFreeze(Call[EmptyReply], method="machine.freeze"):
    """Freeze user processes until `MachineRefresh`, or until the VM has run for `lease_seconds`."""

    lease_seconds: float


@dataclass(frozen=True, kw_only=True)
class MachineActivity(Call[UserActivity], method="machine.activity"):
    """Ask whether the guest has changed since its last snapshot."""


@dataclass(frozen=True, kw_only=True)
class MachineGrow(Call[EmptyReply], method="machine.grow"):
    """Grow the root filesystem to fill its disk."""

    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class MachineUnmountRoot(Call[EmptyReply], method="machine.unmount_root"):
    """Stop using the root disk, so that the host can replace the disk's content."""


@dataclass(frozen=True, kw_only=True)
class MachineMountRoot(Call[EmptyReply], method="machine.mount_root"):
    """Mount the root disk again, once the guest's kernel sees that it has `size_bytes`."""

    size_bytes: int
    user: str
    """The template's user. The call fails if the disk has no such user."""


@dataclass(frozen=True, kw_only=True)
class MachineUseGateway(Call[EmptyReply], method="machine.use_gateway"):
    """Make the guest resolve names through the gateway and trust the egress CA."""

    resolver: str
    authority: str
    """One or more egress CA certificates, as PEM."""
    is_renewal: bool = False
    """Replace only the certificates."""


@dataclass(frozen=True, kw_only=True)
class MachineUsage(Call[UsageHistory], method="machine.usage"):
    """Read resource usage. The agent starts sampling when it first gets this call."""


@dataclass(frozen=True, kw_only=True)
class MachineWarmUp(Call[EmptyReply], method="machine.warm_up"):
    """Load what a first command needs into the page cache, before a boot snapshot is taken."""

    user: str


@dataclass(frozen=True, kw_only=True)
class VolumeMount(Call[EmptyReply], method="volume.mount"):
    """Mount the volume in drive `slot`, once the guest's kernel sees that it has `size_bytes`."""

    slot: int
    path: str
    size_bytes: int
    read_only: bool
    owner: str | None
    """The user who gets the root folder. Given only for a volume that has never been used."""
