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
"""A structure of AWS's, as boto3 gives it."""

TERMINATION_HOOK = "drain"

_PROMPT = Config(
    connect_timeout=3, read_timeout=10, retries={"mode": "standard", "total_max_attempts": 3}
)
_ONCE = _PROMPT.merge(Config(retries={"mode": "standard", "total_max_attempts": 1}))
_GROUPS_PER_CALL = 50
_IDS_PER_CALL = 100
_RECENT_ACTIVITIES = 100
# Auto Scaling gives most refusals the one code ValidationError, so only their words tell.
_NOT_IN_A_GROUP = "No managed instance found"
_NOT_HELD = "No active Lifecycle Action found"


class AwsCalls:
    """Clients are made at first use, since that reads large files and may fetch credentials."""

    @cached_property
    def _scaling(self) -> Any:
        return boto3.Session().client("autoscaling", config=_PROMPT)

    @cached_property
    def _scaling_once(self) -> Any:
        return boto3.Session().client("autoscaling", config=_ONCE)

    @cached_property
    def _ec2(self) -> Any:
        return boto3.Session().client("ec2", config=_PROMPT)

    def groups(self, names: list[str]) -> dict[str, Record]:
        found = {
            group["AutoScalingGroupName"]: group
            for batch in _batches(names, _GROUPS_PER_CALL)
            for group in _pages(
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
        """Activities come newest first and go back six weeks, so only one page is read."""
        page = _call(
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
        """Those that EC2 knows. Without a filter, one unknown id would fail the whole call."""
        return {
            machine["InstanceId"]: machine
            for batch in _batches(instance_ids, _IDS_PER_CALL)
            for reservation in _pages(
                "DescribeInstances",
                lambda: self._ec2.describe_instances,
                "Reservations",
                Filters=[{"Name": "instance-id", "Values": batch}],
                MaxResults=_IDS_PER_CALL,
            )
            for machine in reservation["Instances"]
        }

    def statuses(self, instance_ids: list[str]) -> dict[str, Record]:
        return {
            status["InstanceId"]: status
            for batch in _batches(instance_ids, _IDS_PER_CALL)
            for status in _pages(
                "DescribeInstanceStatus",
                lambda: self._ec2.describe_instance_status,
                "InstanceStatuses",
                InstanceIds=batch,
            )
        }

    def spot_requests(self, request_ids: list[str]) -> dict[str, Record]:
        return {
            request["SpotInstanceRequestId"]: request
            for batch in _batches(request_ids, _IDS_PER_CALL)
            for request in _pages(
                "DescribeSpotInstanceRequests",
                lambda: self._ec2.describe_spot_instance_requests,
                "SpotInstanceRequests",
                Filters=[{"Name": "spot-instance-request-id", "Values": batch}],
                MaxResults=_IDS_PER_CALL,
            )
        }

    def set_size(self, group: str, desired: int) -> None:
        _call(
            "SetDesiredCapacity",
            lambda: self._scaling.set_desired_capacity,
            AutoScalingGroupName=group,
            DesiredCapacity=desired,
            HonorCooldown=False,
        )

    def terminate(self, instance_id: str, *, shrink: bool) -> None:
        """It is sent once: if only the reply were lost, a retry could shrink the group twice."""
        _call(
            "TerminateInstanceInAutoScalingGroup",
            lambda: self._scaling_once.terminate_instance_in_auto_scaling_group,
            moot_if=_NOT_IN_A_GROUP,
            InstanceId=instance_id,
            ShouldDecrementDesiredCapacity=shrink,
        )

    def extend_hook(self, group: str, instance_id: str) -> None:
        _call(
            "RecordLifecycleActionHeartbeat",
            lambda: self._scaling.record_lifecycle_action_heartbeat,
            moot_if=_NOT_HELD,
            AutoScalingGroupName=group,
            LifecycleHookName=TERMINATION_HOOK,
            InstanceId=instance_id,
        )

    def complete_hook(self, group: str, instance_id: str) -> None:
        _call(
            "CompleteLifecycleAction",
            lambda: self._scaling.complete_lifecycle_action,
            moot_if=_NOT_HELD,
            AutoScalingGroupName=group,
            LifecycleHookName=TERMINATION_HOOK,
            InstanceId=instance_id,
            LifecycleActionResult="CONTINUE",
        )


_FindMethod = Callable[[], Callable[..., Record]]
"""Making the client can fail too, and that is a failure of the call that needed it."""


def _call(name: str, method: _FindMethod, moot_if: str | None = None, **request: Any) -> Record:
    try:
        return method()(**request)
    except ClientError as error:
        refusal = error.response.get("Error", {})
        message = refusal.get("Message") or "no reason given"
        if moot_if and moot_if in message:
            return {}
        raise CloudError(f"{name} was refused ({refusal.get('Code')}): {message}") from error
    except (BotoCoreError, ResponseParserError) as error:
        raise CloudError(f"{name} failed: {error}") from error


def _pages(name: str, method: _FindMethod, key: str, **request: Any) -> Iterator[Record]:
    while True:
        page = _call(name, method, **request)
        # botocore reads any XML as a reply, and a proxy's page must not pass for an empty list.
        if key not in page:
            raise CloudError(f"{name} failed: the reply has no {key}.")
        yield from page[key]
        if not page.get("NextToken"):
            return
        request["NextToken"] = page["NextToken"]


def _batches(items: list[str], size: int) -> Iterator[list[str]]:
    """No items make no batch: to AWS, an empty list asks for everything."""
    return (items[start : start + size] for start in range(0, len(items), size))
