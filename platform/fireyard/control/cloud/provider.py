"""The interface between the fleet controller and a cloud. Every call may raise `CloudError`."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Protocol

from pydantic import NonNegativeInt, PositiveInt

from fireyard.model.fields import Model


class CloudError(Exception):
    """A cloud call failed or was rejected. The message names the call and the cause."""


class GroupSettings(Model):
    """The configuration of a host group."""

    name: str
    scaling_group: str
    """The group's name in the cloud."""
    min_size: NonNegativeInt
    max_size: NonNegativeInt
    host_mib: PositiveInt
    """Each host's memory for guests. This estimate is used only until a host has joined."""


@dataclass(frozen=True)
class Notice:
    """The cloud's warning that it will terminate an instance."""

    cause: Literal["termination", "spot", "maintenance", "unhealthy"]
    detail: str


@dataclass(frozen=True)
class Instance:
    """A machine in a host group."""

    id: str
    group: str
    host: str | None
    """The name under which the instance's worker registers, once the cloud has assigned it."""
    launched_at: datetime
    is_outdated: bool
    """The group would now launch another template version, or no longer this instance type."""
    is_terminating: bool = False
    """The instance no longer counts towards its group's size."""
    is_in_lifecycle_hook: bool = False
    """The instance is terminating, and waits in its lifecycle hook."""
    notice: Notice | None = None
    reboot_seconds: float = 0
    """How long a reboot may keep the instance silent, if the instance is slow to reboot."""


@dataclass(frozen=True)
class Group:
    """The current state of a host group."""

    settings: GroupSettings
    version: str
    """Identifies the launch template and the instance types that new instances get."""
    desired: int
    size_limit: int
    """The largest size for `resize`. It exceeds `max_size`, so a replacement can start first."""
    instances: list[Instance]
    launch_error: str | None = None
    """Set while launches are suspended, or the group is below `desired` after a failed launch."""


class Cloud(Protocol):
    """A provider of hosts."""

    async def list_groups(self) -> list[Group]:
        """Return every group and its instances, in order of preference.

        A dead instance may stay in its group until `terminate`. It has a notice, and may have no
        `host`.
        """

    async def find_terminated(self, instance_ids: list[str]) -> set[str]:
        """Return the instances on which it is certain that nothing runs or will run again."""

    async def resize(self, group: Group, desired: int) -> None:
        """Set the group's size. This never terminates an instance, so the group may stay larger."""

    async def terminate(self, group: Group, instance: Instance) -> None:
        """Terminate this instance, and replace it only if `min_size` requires that.

        Safe to repeat. The instance may then wait in its lifecycle hook until the hook is
        completed.
        """

    async def extend_hook(self, group: Group, instance: Instance) -> None:
        """Extend the lifecycle hook of a terminating instance, so that its drain can continue."""

    async def complete_hook(self, group: Group, instance: Instance) -> None:
        """Complete the lifecycle hook of a terminating instance, so that it shuts down."""
