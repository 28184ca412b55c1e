"""Warm pools: VMs that are started in advance, so that a create only has to claim a VM."""

from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, Field, model_validator

from fireyard.model import limits
from fireyard.model.fields import Model, Name, Request, TemplateReference
from fireyard.model.sandboxes import DEFAULT_TEMPLATE, DiskMib, MemoryMib, Vcpus

Day = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
DAYS: tuple[Day, ...] = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")

_DEFAULT_MAX_SIZE = 1000


def _check_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("no such time zone; write it like Europe/Paris") from None
    return name


PoolSize = Annotated[int, Field(ge=0, le=limits.POOL_VMS)]
TimeOfDay = Annotated[str, Field(pattern=r"^([01][0-9]|2[0-3]):[0-5][0-9]$")]
TimeZone = Annotated[str, Field(max_length=limits.NAME_CHARACTERS), AfterValidator(_check_zone)]


class PoolSchedule(Request):
    """A weekly time window during which a pool has a higher minimum size."""

    days: Annotated[list[Day], Field(min_length=1, max_length=len(DAYS))] = Field(
        list(DAYS), description="The days on which the window starts."
    )
    start: TimeOfDay = Field(description="`HH:MM`.")
    end: TimeOfDay = Field(
        description="`HH:MM`. If `end` is not after `start`, the window ends the next day."
    )
    time_zone: TimeZone = Field("UTC", description="An IANA time zone, such as `Europe/Paris`.")
    min_size: PoolSize


class PoolSpec(Request):
    """A warm pool's settings.

    A pool serves the creates that ask for its template and size, or for its checkpoint. A size that
    is omitted is the template's.
    """

    template: TemplateReference = DEFAULT_TEMPLATE
    checkpoint: Name | None = Field(
        None, description="The id or name of a checkpoint to start VMs from, instead of a template."
    )
    vcpus: Vcpus | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    min_size: PoolSize = Field(1, description="The minimum number of VMs to keep ready.")
    max_size: PoolSize = Field(
        _DEFAULT_MAX_SIZE, description="The maximum number of VMs to keep ready."
    )
    schedules: Annotated[list[PoolSchedule], Field(max_length=limits.POOL_SCHEDULES)] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        minimum = max(self.min_size, *(schedule.min_size for schedule in self.schedules), 0)
        if minimum > self.max_size:
            raise ValueError(f"a minimum of {minimum} is above the maximum of {self.max_size}")
        sizes = (self.vcpus, self.memory_mib, self.disk_mib)
        if self.checkpoint and (any(sizes) or self.template != DEFAULT_TEMPLATE):
            raise ValueError("a checkpoint keeps its own template and size; leave them out")
        return self


PoolSpecs = Annotated[dict[Name, PoolSpec], Field(max_length=limits.POOLS)]
DEFAULT_POOLS = {"default": PoolSpec()}


class ScheduleInfo(Model):
    """A weekly time window during which a pool has a higher minimum size."""

    days: list[str]
    start: str
    end: str
    time_zone: str
    min_size: int


class PoolInfo(Model):
    """A warm pool's settings and current state."""

    name: str
    template: str
    checkpoint: str | None
    vcpus: int | None = Field(
        description="Null means the size of the template or checkpoint, as for the other sizes."
    )
    memory_mib: int | None
    disk_mib: int | None
    min_size: int
    max_size: int
    schedules: list[ScheduleInfo]
    is_declared: bool = Field(
        description="Whether the pool is defined in the stack file or in FIREYARD_POOLS."
    )
    target: int = Field(
        description="How many VMs the pool aims to keep ready, given recent demand."
    )
    ready: int = Field(description="How many VMs are ready to be claimed.")
    starting: int = Field(description="How many VMs are starting.")
    hits: int = Field(description="How many creates claimed a VM from the pool.")
    misses: int = Field(description="How many matching creates had to restore a snapshot instead.")
    problem: str | None = Field(description="Why the pool is below its target.")
