"""The autoscaler's input (`FleetView`) and output (`Plan`)."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class GroupView:
    """One host group: its size limits, and its launches in progress."""

    name: str
    min_size: int
    max_size: int
    host_mib: int
    """The memory that one more host in this group would add."""
    booting: int = 0
    """Hosts that were requested and have not joined yet. This includes `unfilled`."""
    unfilled: int = 0
    """Hosts that were requested, and that the cloud has not launched."""
    launch_error: str | None = None
    """The cloud's error, if a launch has failed."""
    room: int = 1_000_000
    """How many more hosts the cloud would accept now. Terminating hosts reduce this number."""


@dataclass(frozen=True)
class HostView:
    """A host that accepts sandboxes, or that would again if its retirement were cancelled."""

    name: str
    group: str
    capacity_mib: int
    used_mib: int
    age_seconds: float
    """The time since the host joined the fleet."""
    is_retiring: bool = False
    """The autoscaler is draining the host."""
    must_stay: bool = False
    """No other host could run this host's sandboxes, or restore the same snapshots."""


@dataclass(frozen=True)
class FleetView:
    """Everything that the autoscaler knows about the fleet at one moment."""

    now: float
    """Seconds since the epoch."""
    groups: list[GroupView]
    """In order of preference."""
    hosts: list[HostView]
    demand_mib: int
    """The sandboxes on hosts, the creates that wait, and the last minute's unmet demand.

    Sandboxes that use a larger share of a host's vCPUs than of its memory count as that share.
    """
    queued_mib: int = 0
    """The part of the demand that is from waiting creates."""
    pool_mib: int = 0
    """The memory that the warm pools would use at their target sizes."""
    floor: int = 0
    """The minimum fleet size that an operator has set, in hosts across all groups."""
    may_retire: int = 0
    """How many more hosts may be drained now. It is 0 on stale data, and during a roll."""


@dataclass(frozen=True)
class Plan:
    """The changes that the autoscaler wants to make to the fleet now."""

    reason: str
    """The explanation that `fireyard fleet status` shows."""
    forecast_mib: int
    """The capacity that the fleet should have one boot time from now."""
    launch: dict[str, int] = field(default_factory=dict)
    """The number of hosts to add to each group."""
    give_up: list[str] = field(default_factory=list)
    """Groups whose unfilled hosts are no longer requested."""
    retire: list[str] = field(default_factory=list)
    recall: list[str] = field(default_factory=list)
    """Retiring hosts that are needed again, so their drains are cancelled."""
    alerts: dict[str, str] = field(default_factory=dict)
    """`no_ec2_capacity` or `at_max_size`, each with a sentence."""
