"""The fleet as the autoscaler sees it, and what the autoscaler may ask for."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class GroupView:
    name: str
    min_size: int
    max_size: int
    host_mib: int
    """What one more of its hosts would add."""
    booting: int = 0
    """Hosts that are on their way, the unfilled ones among them."""
    unfilled: int = 0
    """Hosts that were asked for, and that the cloud has not launched."""
    launch_error: str | None = None
    """Why not, if the cloud has tried and failed."""
    room: int = 1_000_000
    """How many more the cloud would accept now. Hosts that are leaving take some of that."""


@dataclass(frozen=True)
class HostView:
    """A host that takes sandboxes, or that would again if it were recalled."""

    name: str
    group: str
    capacity_mib: int
    used_mib: int
    age_seconds: float
    """Since it joined."""
    is_retiring: bool = False
    """The autoscaler is draining it."""
    must_stay: bool = False
    """No other host could take over what it runs, or load what it can."""


@dataclass(frozen=True)
class FleetView:
    now: float
    """Seconds since the epoch."""
    groups: list[GroupView]
    """In order of preference."""
    hosts: list[HostView]
    demand_mib: int
    """Resident sandboxes, and those that were refused in the last minute."""
    pool_mib: int = 0
    """The pools' targets."""
    floor: int = 0
    """The fewest hosts that an operator wants, in all groups together."""
    may_retire: int = 0
    """How many more hosts may be drained now. It is 0 on stale data, and during a roll."""


@dataclass(frozen=True)
class Plan:
    reason: str
    """One sentence for an operator."""
    forecast_mib: int
    """The capacity that it wants to have one boot time from now."""
    launch: dict[str, int] = field(default_factory=dict)
    """More hosts for each group."""
    give_up: list[str] = field(default_factory=list)
    """Groups whose unfilled hosts are no longer asked for."""
    retire: list[str] = field(default_factory=list)
    recall: list[str] = field(default_factory=list)
    """Retiring hosts that are needed after all."""
    alerts: dict[str, str] = field(default_factory=dict)
    """`no_ec2_capacity` or `at_max_size`, each with a sentence."""
