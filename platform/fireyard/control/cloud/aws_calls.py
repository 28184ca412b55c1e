"""The calls that the fleet makes to Auto Scaling and EC2. Each blocks, and reads every page."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from fireyard.control.cloud.provider import CloudError

Record = dict[str, Any]
"""An AWS structure, as boto3 returns it."""

TERMINATION_HOOK = "drain"

_SHORT_TIMEOUTS = Config(
    connect_timeout=3, read_timeout=10, retries={"mode": "standard", "total_max_attempts": 3}
)
_ONCE = _SHORT_TIMEOUTS.merge(Config(retries={"mode": "standard", "total_max_attempts": 1}))
_GROUPS_PER_CALL = 50
_IDS_PER_CALL = 100
_RECENT_ACTIVITIES = 100
# Most Auto Scaling errors have the code ValidationError, so only the message identifies them.
_NOT_IN_A_GROUP = "No managed instance found"
_NOT_HELD = "No active Lifecycle Action found"


class AwsCalls:
    """Thin wrappers around boto3. Clients are created at first use, which is slow."""

    @cached_property
    def _scaling(self) -> Any:
        return boto3.Session().client("autoscaling", config=_SHORT_TIMEOUTS)

    @cached_property
    def _scaling_once(self) -> Any:
        return boto3.Session().client("autoscaling", config=_ONCE)

    @cached_property
    def _ec2(self) -> Any:
        return boto3.Session().client("ec2", config=_SHORT_TIMEOUTS)

    def groups(self, names: list[str]) -> dict[str, Record]:
        """Describe Auto Scaling groups, by name. Raise if any group is missing."""
        found = {
            group["AutoScalingGroupName"]: group
            for batch in _batches(names, _GROUPS_PER_CALL)
            for group in read_pages(
                "DescribeAutoScalingGroups",
                lambda: self._scaling.describe_auto_scaling_groups,
                "AutoScalingGroups",
                AutoScalingGroupNames=batch,
            )
        }
        if missing := [name for name in names if name not in found]:
            raise CloudError(
                f"DescribeAutoScalingGroups found no group named {', '.join(missing)}. "
                "If it was deleted, run `pulumi up --refresh`."
            )
        return found

    def latest_launch(self, group: str) -> Record | None:
        """Return the group's latest launch. Activities come newest first, so one page suffices."""
        page = call_aws(
            "DescribeScalingActivities",
            lambda: self._scaling.describe_scaling_activities,
            AutoScalingGroupName=group,
            MaxRecords=_RECENT_ACTIVITIES,
        )
        launches = [
            activity
            for activity in page.get("Activities", [])
            if activity.get("Description", "").startswith("Launching")
        ]
        return max(launches, key=lambda activity: activity["StartTime"], default=None)

    def machines(self, instance_ids: list[str]) -> dict[str, Record]:
        """Describe the instances that EC2 knows. Without a filter, an unknown id is an error."""
        return {
            machine["InstanceId"]: machine
            for batch in _batches(instance_ids, _IDS_PER_CALL)
            for reservation in read_pages(
                "DescribeInstances",
                lambda: self._ec2.describe_instances,
                "Reservations",
                Filters=[{"Name": "instance-id", "Values": batch}],
                MaxResults=_IDS_PER_CALL,
            )
            for machine in reservation["Instances"]
        }

    def statuses(self, instance_ids: list[str]) -> dict[str, Record]:
        """Return the status checks and scheduled events of running instances."""
        return {
            status["InstanceId"]: status
            for batch in _batches(instance_ids, _IDS_PER_CALL)
            for status in read_pages(
                "DescribeInstanceStatus",
                lambda: self._ec2.describe_instance_status,
                "InstanceStatuses",
                InstanceIds=batch,
            )
        }

    def spot_requests(self, request_ids: list[str]) -> dict[str, Record]:
        """Describe Spot requests, by id."""
        return {
            request["SpotInstanceRequestId"]: request
            for batch in _batches(request_ids, _IDS_PER_CALL)
            for request in read_pages(
                "DescribeSpotInstanceRequests",
                lambda: self._ec2.describe_spot_instance_requests,
                "SpotInstanceRequests",
                Filters=[{"Name": "spot-instance-request-id", "Values": batch}],
                MaxResults=_IDS_PER_CALL,
            )
        }

    def set_size(self, group: str, desired: int) -> None:
        """Set a group's desired capacity."""
        call_aws(
            "SetDesiredCapacity",
            lambda: self._scaling.set_desired_capacity,
            AutoScalingGroupName=group,
            DesiredCapacity=desired,
            HonorCooldown=False,
        )

    def terminate(self, instance_id: str, *, shrink: bool) -> None:
        """Terminate an instance. Never retried, as a repeat could shrink the group twice."""
        call_aws(
            "TerminateInstanceInAutoScalingGroup",
            lambda: self._scaling_once.terminate_instance_in_auto_scaling_group,
            ignore_if=_NOT_IN_A_GROUP,
            InstanceId=instance_id,
            ShouldDecrementDesiredCapacity=shrink,
        )

    def extend_hook(self, group: str, instance_id: str) -> None:
        """Restart the timeout of an instance's termination hook."""
        call_aws(
            "RecordLifecycleActionHeartbeat",
            lambda: self._scaling.record_lifecycle_action_heartbeat,
            ignore_if=_NOT_HELD,
            AutoScalingGroupName=group,
            LifecycleHookName=TERMINATION_HOOK,
            InstanceId=instance_id,
        )

    def complete_hook(self, group: str, instance_id: str) -> None:
        """Let an instance that waits in its termination hook shut down."""
        call_aws(
            "CompleteLifecycleAction",
            lambda: self._scaling.complete_lifecycle_action,
            ignore_if=_NOT_HELD,
            AutoScalingGroupName=group,
            LifecycleHookName=TERMINATION_HOOK,
            InstanceId=instance_id,
            LifecycleActionResult="CONTINUE",
        )


_FindMethod = Callable[[], Callable[..., Record]]
"""Making the client can fail too, and that is a failure of the call that needed it."""


def call_aws(
    name: str, method: _FindMethod, ignore_if: str | None = None, **request: Any
) -> Record:
    """Make one call. A failure raises `CloudError`, unless its message contains `ignore_if`."""
    try:
        return method()(**request)
    except ClientError as error:
        details = error.response.get("Error", {})
        message = details.get("Message") or "no reason given"
        if ignore_if and ignore_if in message:
            return {}
        raise CloudError(f"{name} was refused ({details.get('Code')}): {message}") from error
    except (BotoCoreError, ResponseParserError) as error:
        raise CloudError(f"{name} failed: {error}") from error


def read_pages(
    name: str, method: _FindMethod, key: str, token: str = "NextToken", **request: Any
) -> Iterator[Record]:
    """Yield the items under `key` on every page. `token` is the service's name for its cursor."""
    while True:
        page = call_aws(name, method, **request)
        # botocore reads any XML as a reply, and a proxy's page must not pass for an empty list.
        if key not in page:
            raise CloudError(f"{name} failed: the reply has no {key}.")
        yield from page[key]
        if not page.get(token):
            return
        request[token] = page[token]


def _batches(items: list[str], size: int) -> Iterator[list[str]]:
    """Split `items`. An empty list gives no batch, because AWS reads it as "everything"."""
    return (items[start : start + size] for start in range(0, len(items), size))
