"""Hosts from EC2 Auto Scaling groups.

Auto Scaling's own replacement of unhealthy instances is suspended. So a dead instance stays in its
group, with a notice, until the fleet controller terminates it.
"""

import asyncio
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from fireyard.control.cloud.aws_calls import AwsCalls, Record
from fireyard.control.cloud.aws_notices import find_notice, is_terminating, reboot_time
from fireyard.control.cloud.provider import Group, GroupSettings, Instance

# Not `stopping` or `shutting-down`: metal can run on for many minutes in those.
_ENDED_STATES = ("terminated", "stopped")
_LEFT_STATES = ("Terminated", "Detached")
# EC2 knows neither an instance launched moments ago nor one terminated an hour ago. Only the
# second stays unknown.
_CONSISTENCY_TIME = timedelta(minutes=10)


class AutoScaling:
    """The `Cloud` for AWS. Each call runs in a thread, because boto3 blocks."""

    def __init__(
        self, groups: list[GroupSettings], clock: Callable[[], datetime] = lambda: datetime.now(UTC)
    ) -> None:
        self._groups = groups
        self._clock = clock
        self._aws = AwsCalls()
        # A change reads and then writes. A thread outlives a cancelled caller, so lock in threads.
        self._changing = threading.Lock()
        self._launched_at: dict[str, datetime] = {}
        self._unknown_since: dict[str, datetime] = {}
        self._terminated: dict[str, set[str]] = {group.name: set() for group in groups}
        """Accepted terminations, by group. AWS's descriptions may not show them yet."""
        self._stale_launch: dict[str, Record | None] = {}
        """By group, the latest launch activity from before the group was last asked to grow."""

    async def list_groups(self) -> list[Group]:
        """Describe every group, with its instances and their notices."""
        return await asyncio.to_thread(self._list_groups)

    async def find_terminated(self, instance_ids: list[str]) -> set[str]:
        """Return the instances that EC2 reports as terminated or stopped, or has long forgotten."""
        return await asyncio.to_thread(self._find_ended, instance_ids)

    async def resize(self, group: Group, desired: int) -> None:
        """Set the group's desired capacity, but never below its current size."""
        await asyncio.to_thread(self._resize, group.settings, desired)

    async def terminate(self, group: Group, instance: Instance) -> None:
        """Terminate the instance, and lower the desired capacity to match."""
        await asyncio.to_thread(self._terminate, group.settings, instance.id)

    async def extend_hook(self, group: Group, instance: Instance) -> None:
        """Send a heartbeat for the instance's termination hook."""
        await asyncio.to_thread(self._aws.extend_hook, group.settings.scaling_group, instance.id)

    async def complete_hook(self, group: Group, instance: Instance) -> None:
        """Complete the instance's termination hook."""
        await asyncio.to_thread(self._aws.complete_hook, group.settings.scaling_group, instance.id)

    def _list_groups(self) -> list[Group]:
        described = self._describe_groups()
        ids = [member["InstanceId"] for found in described.values() for member in _members(found)]
        machines = self._aws.machines(ids)
        statuses = self._aws.statuses(
            [key for key, machine in machines.items() if machine["State"]["Name"] == "running"]
        )
        spot_requests = self._aws.spot_requests(
            [key for machine in machines.values() if (key := machine.get("SpotInstanceRequestId"))]
        )
        now = self._clock()
        launched_at = self._launched_at = {
            key: machines[key]["LaunchTime"] if key in machines else self._launched_at.get(key, now)
            for key in ids
        }

        def read_instance(settings: GroupSettings, member: Record) -> Instance:
            key = member["InstanceId"]
            machine = machines.get(key)
            spot_request = spot_requests.get((machine or {}).get("SpotInstanceRequestId", ""))
            return Instance(
                id=key,
                group=settings.name,
                host=_host_name(machine),
                launched_at=launched_at[key],
                is_outdated=_is_outdated(member, described[settings.scaling_group]),
                is_terminating=is_terminating(member) or key in self._terminated[settings.name],
                is_in_lifecycle_hook=member["LifecycleState"] == "Terminating:Wait",
                notice=find_notice(member, machine, statuses.get(key), spot_request, now),
                reboot_seconds=reboot_time(machine).total_seconds(),
            )

        def read_group(settings: GroupSettings) -> Group:
            found = described[settings.scaling_group]
            return Group(
                settings=settings,
                version=_version(found),
                desired=found["DesiredCapacity"],
                size_limit=found["MaxSize"],
                instances=[read_instance(settings, member) for member in _members(found)],
                launch_error=_suspension(found) or self._launch_error(settings, found),
            )

        return [read_group(settings) for settings in self._groups]

    def _launch_error(self, settings: GroupSettings, found: Record) -> str | None:
        if self._size(settings, found) >= found["DesiredCapacity"]:
            return None
        launch = self._aws.latest_launch(settings.scaling_group)
        if launch is None or launch["StatusCode"] not in ("Failed", "Cancelled"):
            return None
        stale = self._stale_launch.get(settings.name)
        if stale and stale["ActivityId"] == launch["ActivityId"]:
            return None
        return str(launch.get("StatusMessage") or launch["Description"])

    def _find_ended(self, instance_ids: list[str]) -> set[str]:
        machines, now = self._aws.machines(instance_ids), self._clock()
        ended, forgotten = set(), set()
        for key in instance_ids:
            if key in machines:
                self._unknown_since.pop(key, None)
                if machines[key]["State"]["Name"] in _ENDED_STATES:
                    ended.add(key)
            elif now - self._unknown_since.setdefault(key, now) >= _CONSISTENCY_TIME:
                forgotten.add(key)
        if forgotten:
            # Finding the groups also proves that EC2 was asked in the right account and region.
            forgotten -= {
                member["InstanceId"]
                for found in self._describe_groups().values()
                for member in _members(found)
                if member["HealthStatus"].lower() == "healthy"
            }
        return ended | forgotten

    def _resize(self, settings: GroupSettings, desired: int) -> None:
        with self._changing:
            found = self._describe_group(settings)
            size, current = self._size(settings, found), found["DesiredCapacity"]
            # Scale-in protection starts only once an instance is in service.
            desired = max(desired, found["MinSize"], min(size, current))
            if desired == current:
                return
            if current <= size < desired:
                self._stale_launch[settings.name] = self._aws.latest_launch(settings.scaling_group)
            self._aws.set_size(settings.scaling_group, desired)

    def _terminate(self, settings: GroupSettings, instance_id: str) -> None:
        with self._changing:
            found = self._describe_group(settings)
            members = {member["InstanceId"]: member for member in _members(found)}
            terminated = self._terminated[settings.name]
            terminated.intersection_update(members)
            member = members.get(instance_id)
            if member is None or is_terminating(member) or instance_id in terminated:
                return
            desired = found["DesiredCapacity"]
            would_be_replaced = _is_counted(member) and self._size(settings, found) <= desired
            shrink = would_be_replaced and desired > found["MinSize"]
            self._aws.terminate(instance_id, shrink=shrink)
            terminated.add(instance_id)

    def _size(self, settings: GroupSettings, found: Record) -> int:
        return sum(
            _is_counted(member) and member["InstanceId"] not in self._terminated[settings.name]
            for member in _members(found)
        )

    def _describe_groups(self) -> dict[str, Record]:
        return self._aws.groups([group.scaling_group for group in self._groups])

    def _describe_group(self, settings: GroupSettings) -> Record:
        return self._aws.groups([settings.scaling_group])[settings.scaling_group]


def _members(group: Record) -> list[Record]:
    members = group.get("Instances", [])
    return [member for member in members if member["LifecycleState"] not in _LEFT_STATES]


def _is_counted(member: Record) -> bool:
    """Return whether the instance counts towards its group's desired capacity."""
    is_set_aside = member["LifecycleState"] in ("EnteringStandby", "Standby", "Detaching")
    return not (is_terminating(member) or is_set_aside)


def _host_name(machine: Record | None) -> str | None:
    """Return the EKS node name, which is the private DNS name. A terminated one may be reused."""
    if machine is None or machine["State"]["Name"] == "terminated":
        return None
    return machine.get("PrivateDnsName") or None


def _suspension(group: Record) -> str | None:
    """Return a message if the group cannot launch. AWS suspends launches that fail for a day."""
    for process in group.get("SuspendedProcesses", []):
        if process["ProcessName"] == "Launch":
            return (
                f"The Launch process is suspended: {process.get('SuspensionReason', 'no reason')}. "
                "Run `aws autoscaling resume-processes --scaling-processes Launch "
                f"--auto-scaling-group-name {group['AutoScalingGroupName']}`."
            )
    return None


def _template(group: Record) -> Record:
    """Return the group's launch template. With several instance types, it is inside a policy."""
    mixed = group.get("MixedInstancesPolicy", {}).get("LaunchTemplate", {})
    template: Record = mixed.get("LaunchTemplateSpecification") or group.get("LaunchTemplate", {})
    return template


def _instance_types(group: Record) -> list[str]:
    """Return the types that override the launch template's own type, if there are any."""
    overrides = group.get("MixedInstancesPolicy", {}).get("LaunchTemplate", {}).get("Overrides", [])
    return sorted(override["InstanceType"] for override in overrides if "InstanceType" in override)


def _template_version(template: Record) -> str:
    return f"{template.get('LaunchTemplateId', '')}:{template.get('Version', '')}"


def _version(group: Record) -> str:
    return ":".join([_template_version(_template(group)), *_instance_types(group)])


def _is_outdated(member: Record, group: Record) -> bool:
    types, template = _instance_types(group), _template(group)
    if types and "InstanceType" in member and member["InstanceType"] not in types:
        return True
    # The stack names a version by number. Were that edited to `$Latest`, no instance would ever
    # match it, and a roll would never end.
    is_numbered = template.get("Version", "").isdecimal()
    launched_from = member.get("LaunchTemplate", {})
    return is_numbered and _template_version(launched_from) != _template_version(template)
