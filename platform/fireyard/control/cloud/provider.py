"""What the fleet's controllers ask of a cloud. Every call may raise `CloudError`."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Protocol

from pydantic import NonNegativeInt, PositiveInt

from fireyard.model.fields import Model


class CloudError(Exception):
    """The cloud refused, or did not answer. It says which call, and why."""


class GroupSettings(Model):
    name: str
    scaling_group: str
    """Its name in the cloud."""
    min_size: NonNegativeInt
    max_size: NonNegativeInt
    host_mib: PositiveInt
    """The memory that each host has for guests. Once one has joined, its own word counts."""


@dataclass(frozen=True)
class Notice:
    """The cloud means to end an instance."""

    cause: Literal["termination", "spot", "maintenance", "unhealthy"]
    detail: str


@dataclass(frozen=True)
class Instance:
    id: str
    group: str
    host: str | None
    """The name under which its worker registers, once it has one."""
    launched_at: datetime
    is_outdated: bool
    """Its group would now launch something else."""
    is_terminating: bool = False
    """It no longer counts towards its group's size."""
    is_held: bool = False
    """It is terminating, and waits for `release`."""
    notice: Notice | None = None


@dataclass(frozen=True)
class Group:
    settings: GroupSettings
    version: str
    """Changes whenever it would launch something else."""
    desired: int
    ceiling: int
    """The most that `resize` accepts. It is above `max_size`, to let a new host precede an old."""
    instances: list[Instance]
    launch_error: str | None = None
    """Set while it is short of `desired`, and its latest try at a launch has failed."""


class Cloud(Protocol):
    async def survey(self) -> list[Group]:
        """Every group, in order of preference. Instances that have left theirs are left out.

        One that has died may keep its place until `terminate`. It has a notice, and may have no
        `host`.
        """

    async def find_ended(self, instance_ids: list[str]) -> set[str]:
        """Those on which it is certain that nothing runs, or will go on running."""

    async def resize(self, group: Group, desired: int) -> None:
        """This never ends an instance, so it may leave the group larger than `desired`."""

    async def terminate(self, group: Group, instance: Instance) -> None:
        """End exactly this one, and have none launched in its place but to keep `min_size`.

        It is safe to repeat. The instance may then be held, and wait for `release`.
        """

    async def hold(self, group: Group, instance: Instance) -> None:
        """Keep one that is held waiting for longer."""

    async def release(self, group: Group, instance: Instance) -> None:
        """Let one that is held be ended."""
