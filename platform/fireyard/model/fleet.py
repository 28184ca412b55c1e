"""The fleet as an operator sees and steers it."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from pydantic import AfterValidator, AwareDatetime, Field

from fireyard.model import limits
from fireyard.model.fields import Model, Request
from fireyard.model.hosts import HostInfo
from fireyard.model.pools import PoolInfo

Switch = Literal["on", "dry-run", "off"]
HostCount = Annotated[int, Field(ge=1, le=limits.FLEET_HOSTS)]


def _check_end(until: datetime) -> datetime:
    ahead = until - datetime.now(UTC)
    if ahead <= timedelta(0):
        raise ValueError("that time has passed")
    if ahead > (most := timedelta(seconds=limits.FLOOR_SECONDS)):
        raise ValueError(f"the limit is {most.days} days from now")
    return until


class SetFloor(Request):
    hosts: HostCount
    until: Annotated[AwareDatetime, Field(strict=False), AfterValidator(_check_end)]


class ScaleFleet(Request):
    """What is left out stays as it is."""

    floor: SetFloor | None = Field(None, description="Null removes it.")
    growing: Switch | None = Field(None, description="Whether hosts are launched.")
    retiring: Switch | None = Field(None, description="Whether hosts are ended unasked.")


class Floor(Model):
    """The fewest hosts to keep, in all groups together."""

    hosts: int
    until: datetime


class StartRoll(Request):
    batch: HostCount = Field(1, description="How many hosts are replaced at a time.")


class ChangeRoll(Request):
    """What is left out stays as it is. Setting a failed roll `running` tries it again."""

    state: Literal["running", "paused", "cancelled"] | None = None
    batch: HostCount | None = None
    may_strand: bool | None = Field(None, description="Go on, though old snapshots cannot load.")


class Stranded(Model):
    """What no host could load, if the old ones were gone."""

    sandboxes: int = 0
    checkpoints: int = 0


class RollInfo(Model):
    state: str = Field(description="`running`, `paused`, `failed`, `done` or `cancelled`.")
    reason: str = Field(description="What it is doing, or why it stopped.")
    replaces_all: bool = Field(description="Otherwise, only the hosts with an older image.")
    batch: int
    may_strand: bool
    stranded: Stranded | None = Field(description="Counted when it fails.")
    started_at: datetime


class GroupInfo(Model):
    name: str
    min_size: int
    max_size: int
    desired: int
    booting: int
    outdated: int
    launch_error: str | None


class Decision(Model):
    at: datetime
    reason: str
    forecast_mib: int = Field(description="The capacity that it wants, one boot time from now.")


class FleetEvent(Model):
    at: datetime
    kind: str
    detail: str
    is_dry_run: bool


class Headroom(Model):
    """Of the hosts that take sandboxes. Pools give way, so their memory counts as free."""

    capacity_mib: int
    free_mib: int
    pooled_mib: int
    refused_mib: int = Field(description="What was asked for in vain in the last minute.")


class FleetStatus(Model):
    hosts: list[HostInfo]
    groups: list[GroupInfo]
    pools: list[PoolInfo]
    headroom: Headroom
    floor: Floor | None
    growing: str
    retiring: str
    decision: Decision | None
    alerts: dict[str, str]
    roll: RollInfo | None = Field(description="The latest.")
    events: list[FleetEvent] = Field(description="The latest, newest first.")
