"""The fleet at one moment: the cloud's instances, matched with the database's hosts."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from fireyard.control.cloud.provider import Group, Instance
from fireyard.model.fleet import GroupInfo
from fireyard.model.hosts import Cause
from fireyard.store.fleet.autoscaler import FleetRow
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.rolls import RollRow
from fireyard.store.storage.snapshots import Dependants


@dataclass(frozen=True)
class Member:
    """An instance of a host group, with its host."""

    group: Group
    instance: Instance
    host: HostRow | None
    """None until its worker has registered."""

    @property
    def name(self) -> str:
        """The host's name, or the instance id before the worker has registered."""
        return self.host.name if self.host else self.instance.id

    @property
    def is_booting(self) -> bool:
        """Whether the instance is expected to come into service."""
        is_joining = self.host is None or self.host.status == "on_trial"
        return (
            is_joining and not self.instance.is_terminating and self.notice in (None, "maintenance")
        )

    @property
    def notice(self) -> Cause | None:
        """Why the cloud intends to terminate the instance, if it does."""
        return self.instance.notice.cause if self.instance.notice else None

    @property
    def is_serving(self) -> bool:
        """Whether the host is in service. It may be briefly silent, as when its worker restarts."""
        host = self.host
        return bool(host and host.status == "in_service" and not host.lost_at)


@dataclass(frozen=True)
class FleetState:
    """Everything that one pass of the fleet controller reads."""

    groups: list[Group]
    hosts: list[HostRow]
    fleet: FleetRow
    roll: RollRow | None
    dependants: list[Dependants]
    seconds_since_gap: float

    @cached_property
    def members(self) -> list[Member]:
        """Every instance of every group."""
        by_instance = {host.instance_id: host for host in self.hosts}
        return [
            Member(group, instance, by_instance.get(instance.id))
            for group in self.groups
            for instance in group.instances
        ]

    @property
    def ungrouped_hosts(self) -> list[HostRow]:
        """The hosts that are in no group, because they were terminated or added by hand."""
        ids = {member.instance.id for member in self.members}
        return [host for host in self.hosts if host.instance_id not in ids]

    @property
    def is_rolling(self) -> bool:
        """Whether a roll is unfinished."""
        return bool(self.roll and self.roll.is_unfinished)

    @cached_property
    def serving(self) -> list[HostRow]:
        """The hosts that are in service."""
        return [member.host for member in self.members if member.host and member.is_serving]

    def next_for_maintenance(self, group: Group) -> Member | None:
        """Return the host to replace next. Notices give days, so hosts go one at a time."""
        due = [m for m in self.members_of(group) if m.notice == "maintenance" and m.host]
        due = [m for m in due if m.host and not m.host.lost_at]
        return min(due, key=lambda member: (member.is_serving, member.instance.id), default=None)

    def members_of(self, group: Group) -> list[Member]:
        """Return the instances that count towards the group's size."""
        return [m for m in self.members if m.group is group and not m.instance.is_terminating]

    def unfilled(self, group: Group) -> int:
        """Return how many instances the group has asked for and not yet received."""
        return max(0, group.desired - len(self.members_of(group)))

    def booting(self, group: Group) -> int:
        """Return how many more hosts the group can expect to come into service."""
        return self.unfilled(group) + sum(member.is_booting for member in self.members_of(group))

    def seconds_since(self, moment: datetime) -> float:
        """Return the time since `moment`, counting only since control's last outage.

        No host could report during the outage, so that time must not count against a host.
        """
        return min((self.fleet.now - moment).total_seconds(), self.seconds_since_gap)

    def why_stale(self, settling_seconds: float) -> str | None:
        """Return why this state is too uncertain to retire hosts automatically, or None."""
        if self.seconds_since_gap < settling_seconds:
            return "control or its database has only just come back"
        for host in self.ungrouped_hosts:
            if host.is_ready and host.status != "ending":
                return f"host {host.name} is in none of the groups"
        expected = [m.host for m in self.members if m.host and m.host.status != "ending"]
        silent = sum(not host.is_ready for host in expected)
        if silent > max(1, len(expected) // 2):
            return f"{silent} of {len(expected)} hosts are silent"
        return None

    def describe_groups(self) -> list[GroupInfo]:
        """Return the groups as `fleet status` shows them."""
        return [
            GroupInfo(
                **group.settings.model_dump(include={"name", "min_size", "max_size"}),
                desired=group.desired,
                booting=self.booting(group),
                outdated=sum(member.instance.is_outdated for member in self.members_of(group)),
                launch_error=group.launch_error,
            )
            for group in self.groups
        ]
