"""Warm pools: VMs that are started before anyone asks for them."""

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
    """A weekly window with a higher minimum. If `end` is not after `start`, it is the next day."""

    days: Annotated[list[Day], Field(min_length=1, max_length=len(DAYS))] = list(DAYS)
    start: TimeOfDay
    end: TimeOfDay
    time_zone: TimeZone = "UTC"
    min_size: PoolSize


class PoolSpec(Request):
    """It serves the creates that ask for its template at its size, or for its checkpoint."""

    template: TemplateReference = DEFAULT_TEMPLATE
    checkpoint: Name | None = Field(None, description="An id or a name to start from instead.")
    vcpus: Vcpus | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    min_size: PoolSize = 1
    max_size: PoolSize = _DEFAULT_MAX_SIZE
    schedules: Annotated[list[PoolSchedule], Field(max_length=limits.POOL_SCHEDULES)] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        least = max(self.min_size, *(schedule.min_size for schedule in self.schedules), 0)
        if least > self.max_size:
            raise ValueError(f"a minimum of {least} is above the maximum of {self.max_size}")
        sizes = (self.vcpus, self.memory_mib, self.disk_mib)
        if self.checkpoint and (any(sizes) or self.template != DEFAULT_TEMPLATE):
            raise ValueError("a checkpoint keeps its own template and size; leave them out")
        return self


PoolSpecs = Annotated[dict[Name, PoolSpec], Field(max_length=limits.POOLS)]
DEFAULT_POOLS = {"default": PoolSpec()}


class ScheduleInfo(Model):
    days: list[str]
    start: str
    end: str
    time_zone: str
    min_size: int


class PoolInfo(Model):
    name: str
    template: str
    checkpoint: str | None
    vcpus: int | None = Field(description="A size that is null is its origin's.")
    memory_mib: int | None
    disk_mib: int | None
    min_size: int
    max_size: int
    schedules: list[ScheduleInfo]
    is_declared: bool = Field(description="It comes from the stack file, or the settings.")
    target: int
    ready: int
    starting: int
    hits: int = Field(description="Creates that it has served.")
    misses: int = Field(description="Creates like its own that had to restore a snapshot.")
    problem: str | None = Field(description="Why it is below its target.")
