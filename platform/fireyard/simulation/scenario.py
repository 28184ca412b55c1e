"""Everything that a simulation assumes, other than the demand and the policy."""

from typing import Self

from pydantic import Field, model_validator

from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.model.fields import Request
from fireyard.model.pools import PoolSchedule, PoolSize, PoolSpec
from fireyard.simulation.clock import Clock

MOST_FLOORS = 100


class HostFloor(Request):
    """A minimum fleet size for part of a simulation, as `fireyard fleet scale --min` sets it."""

    hosts: int
    from_seconds: int
    until_seconds: int


class Scenario(Request):
    """The simulated hosts, warm pool and sandboxes. Fields are named after the options."""

    seed: int = Field(default=1, ge=0, lt=2**64)
    host_sandboxes: int = Field(default=220, ge=1, le=limits.SIMULATED_SANDBOXES)
    min_hosts: int = Field(default=1, ge=0, le=limits.FLEET_HOSTS)
    max_hosts: int = Field(default=limits.FLEET_HOSTS, ge=1, le=limits.FLEET_HOSTS)
    pool_min: PoolSize = PoolSpec().min_size
    pool_max: PoolSize = PoolSpec().max_size
    lifetime_seconds: int = Field(default=600, ge=10, le=limits.SIMULATED_HOURS * 3600)
    refill_seconds: int = Field(default=2, ge=0, le=3600)
    moves_per_minute: int = Field(default=30, ge=0, le=limits.SIMULATED_SANDBOXES)
    host_price: float | None = Field(default=None, ge=0, le=1_000_000)
    floor: list[HostFloor] = Field(default=[], max_length=MOST_FLOORS)
    pool_schedule: list[PoolSchedule] = Field(default=[], max_length=limits.POOL_SCHEDULES)
    clock: Clock = Clock()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_hosts > self.max_hosts:
            raise ValueError(f"--min-hosts is above --max-hosts, which is {self.max_hosts}")
        if self.pool_min > self.pool_max:
            raise ValueError(f"--pool-min is above --pool-max, which is {self.pool_max}")
        if any(floor.hosts > self.max_hosts for floor in self.floor):
            raise ValueError(f"--floor is above --max-hosts, which is {self.max_hosts}")
        if any(schedule.min_size > self.pool_max for schedule in self.pool_schedule):
            raise ValueError(f"--pool-schedule is above --pool-max, which is {self.pool_max}")
        return self

    def floor_at(self, seconds: int) -> int:
        """Return the minimum fleet size at that moment, or 0 if there is none."""
        active = (f.hosts for f in self.floor if f.from_seconds <= seconds < f.until_seconds)
        return max(active, default=0)

    @property
    def pool(self) -> PoolSpec:
        """The warm pool's size limits without its schedules, in the form that the planner takes."""
        return PoolSpec(min_size=self.pool_min, max_size=self.pool_max)


def invalid_input(detail: str) -> InvalidRequestError:
    """Return the error for a trace or an option that cannot be simulated."""
    return InvalidRequestError(Code.INVALID_REQUEST, detail)
