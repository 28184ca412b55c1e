"""The fleet's status, and the requests with which an operator scales it and replaces hosts."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field

from fireyard.model import limits
from fireyard.model.fields import Model, Request
from fireyard.model.hosts import HostInfo
from fireyard.model.pools import PoolInfo

Switch = Literal["on", "dry-run", "off"]
HostCount = Annotated[int, Field(ge=1, le=limits.FLEET_HOSTS)]
RunbooksUrl = Annotated[
    str,
    # The URL goes into YAML and into Prometheus's templates, so it may not have their syntax.
    Field(pattern=r"^https?://[\w.:/@%~+=-]+$", max_length=500),
    AfterValidator(lambda url: url.rstrip("/")),
]


def _check_end(until: datetime) -> datetime:
    ahead = until - datetime.now(UTC)
    if ahead <= timedelta(0):
        raise ValueError("that time has passed; give a time in the future")
    if ahead > (longest := timedelta(seconds=limits.FLOOR_SECONDS)):
        raise ValueError(f"the limit is {longest.days} days from now")
    return until


class SetFloor(Request):
    """A temporary minimum fleet size."""

    hosts: HostCount = Field(
        description="The minimum number of hosts, in all host groups together."
    )
    until: Annotated[AwareDatetime, Field(strict=False), AfterValidator(_check_end)] = Field(
        description="When the minimum expires. Include a time zone."
    )


class ScaleFleet(Request):
    """A change to the autoscaler's settings. Omitted fields keep their values."""

    floor: SetFloor | None = Field(
        None, description="A temporary minimum fleet size. Null removes the minimum."
    )
    growing: Switch | None = Field(
        None,
        description="Whether the autoscaler launches hosts (scale-out). `dry-run` only reports "
        "what the autoscaler would do.",
    )
    retiring: Switch | None = Field(
        None,
        description="Whether hosts are drained and terminated automatically: for scale-in, in a "
        "roll, or because a host has failed.",
    )


class Floor(Model):
    """The temporary minimum fleet size that is in force."""

    hosts: int = Field(description="The minimum number of hosts, in all host groups together.")
    until: datetime = Field(description="When the minimum expires.")


class StartRoll(Request):
    """A request to start a roll, which replaces every host in batches."""

    batch: HostCount = Field(1, description="How many hosts are replaced at a time.")


class ChangeRoll(Request):
    """A change to the current roll. Omitted fields keep their values."""

    state: Literal["running", "paused", "cancelled"] | None = Field(
        None, description="Set `running` to resume a paused roll or to retry a failed roll."
    )
    batch: HostCount | None = Field(None, description="How many hosts are replaced at a time.")
    may_strand: bool | None = Field(
        None, description="Continue even if the new hosts cannot restore existing snapshots."
    )


class Stranded(Model):
    """How many snapshots would be unrestorable if the old hosts were terminated."""

    sandboxes: int = Field(0, description="Suspended sandboxes.")
    checkpoints: int = 0


class RollInfo(Model):
    """A roll: the replacement of hosts in batches, with new hosts launched first."""

    state: str = Field(description="`running`, `paused`, `failed`, `done` or `cancelled`.")
    reason: str = Field(description="What the roll is doing, or why the roll stopped.")
    replaces_all: bool = Field(
        description="True if every host is replaced; false if only hosts with an older image are."
    )
    batch: int = Field(description="How many hosts are replaced at a time.")
    may_strand: bool = Field(
        description="Whether the roll continues even if snapshots become unrestorable."
    )
    stranded: Stranded | None = Field(
        description="What would become unrestorable. Counted when the roll fails."
    )
    started_at: datetime


class GroupInfo(Model):
    """A host group: an Auto Scaling group on AWS, or the workers on one machine."""

    name: str
    min_size: int
    max_size: int
    desired: int = Field(description="The number of hosts that the group has been asked for.")
    booting: int = Field(description="Hosts that have been launched but have not joined yet.")
    outdated: int = Field(description="Hosts that run an older image.")
    launch_error: str | None = Field(description="Why the group cannot launch hosts.")


class Decision(Model):
    """The autoscaler's latest decision."""

    at: datetime
    reason: str
    forecast_mib: int = Field(
        description="The memory that the fleet is forecast to need one host boot time from now."
    )


class FleetEvent(Model):
    """An action on the fleet, such as a launch, a drain or a termination."""

    at: datetime
    kind: str
    detail: str
    is_dry_run: bool = Field(
        description="Whether the action was only reported, because its switch is `dry-run`."
    )


class Headroom(Model):
    """The memory of the hosts that accept sandboxes."""

    capacity_mib: int
    free_mib: int = Field(
        description="Memory available to new sandboxes. It includes `pooled_mib`, because pooled "
        "VMs are evicted on demand."
    )
    pooled_mib: int = Field(description="Memory that pooled VMs use.")
    refused_mib: int = Field(
        description="Unmet demand: memory that was requested in the last minute and that no host "
        "had."
    )


class Alert(Model):
    """A problem that needs an operator."""

    name: str = Field(description="The name of the Prometheus alert for the same problem.")
    detail: str
    runbook: str = Field(description="The page that says what to do.")


class Move(Model):
    """A sandbox that is being moved. Both hosts count the sandbox until the move ends."""

    sandbox: str = Field(description="The sandbox's id.")
    from_host: str
    to_host: str


class FleetStatus(Model):
    """The hosts, the warm pools and the autoscaler's state."""

    hosts: list[HostInfo]
    groups: list[GroupInfo]
    pools: list[PoolInfo]
    headroom: Headroom
    floor: Floor | None = Field(description="The temporary minimum fleet size, if one is set.")
    growing: str = Field(description="The scale-out switch: `on`, `off` or `dry-run`.")
    retiring: str = Field(
        description="The switch for terminating hosts automatically: `on`, `off` or `dry-run`."
    )
    decision: Decision | None
    alerts: dict[str, str] = Field(
        description="The autoscaler's findings, as a description for each finding's name."
    )
    active_alerts: list[Alert] = Field(
        [], description="Every problem that the control plane sees, most urgent first."
    )
    moves: list[Move] = Field([], description="The moves that are under way.")
    roll: RollInfo | None = Field(description="The latest roll, which may have ended.")
    events: list[FleetEvent] = Field(description="Recent events, newest first.")
