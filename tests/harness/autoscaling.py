"""Auto Scaling and EC2 for any process: moto, behind a layer that adds what it lacks.

Moto keeps the groups, templates and instances. It has no lifecycle hooks, activities, size limits,
notices or lack of capacity, and it forgets which template version an instance was launched from.
The layer's account of those follows AWS's documentation; it has not been compared with AWS.
"""

import os
import sys
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import wraps

import boto3
from botocore import xform_name
from botocore.config import Config

from fireyard.control.cloud.provider import GroupSettings
from harness import servers
from harness.platform import free_port
from harness.query_server import HangUpError, query_server, refusal

NO_CAPACITY = (
    "We currently do not have sufficient m6id.metal capacity in the Availability Zone you "
    "requested (us-east-1a). Launching EC2 instance failed."
)
_REGION = "us-east-1"
_HOOK = "drain"
_MACHINE = {"ImageId": "ami-12345678", "InstanceType": "m6id.metal"}
_MOST_IDS = 100


@dataclass(frozen=True)
class Call:
    service: str
    operation: str
    request: dict


@dataclass
class _Group:
    settings: GroupSettings
    size_limit: int
    desired: int
    is_spot: bool
    version: str = "1"
    launch_error: str | None = None
    is_slow: bool = False
    is_suspended: bool = False
    instance_types: tuple = ()
    """The overrides of a MixedInstancesPolicy. With none, the group has a plain launch template."""
    activities: list = field(default_factory=list)


@dataclass
class _Machine:
    group: _Group
    version: str
    launched_at: datetime
    lifecycle: str | None
    """None once it has left its group."""
    instance_type: str
    state: str | None = "running"
    """None while EC2 does not know it."""
    health: str = "Healthy"
    host: str | None = None
    spot_status: str = "fulfilled"
    status: dict = field(default_factory=dict)


def _locked(method):
    @wraps(method)
    def locked(self, *arguments, **options):
        with self._lock:
            return method(self, *arguments, **options)

    return locked


@contextmanager
def mock_aws(folder):
    url = f"http://127.0.0.1:{(port := free_port())}"
    moto = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", port]
    env = {"AWS_EC2_METADATA_DISABLED": "true", "MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
    with servers.running(moto, folder / "moto.log", servers.answers(f"{url}/moto-api/"), env):
        aws = MockAws(url)
        with query_server(aws.answer) as aws.url:
            yield aws


class MockAws:
    """A group is named by its `GroupSettings`, and an instance by its id."""

    def __init__(self, moto_url):
        self.url = None
        self.moto_url = moto_url
        self.calls = []
        self.page_size = None
        """If set, the most groups or reservations in a reply."""
        self._lock = threading.RLock()
        self._groups, self._machines, self._faults = {}, {}, {}
        session = boto3.Session("fake", "fake", region_name=_REGION)
        config = Config(proxies={}, retries={"total_max_attempts": 1}, defaults_mode="legacy")
        self._moto = {
            service: session.client(service, endpoint_url=moto_url, config=config)
            for service in ("autoscaling", "ec2")
        }
        self._scaling, self._ec2 = self._moto.values()

    @property
    def environment(self):
        """With these, boto3 reaches this mock and nothing else."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_AUTO_SCALING": self.url,
            "AWS_ENDPOINT_URL_EC2": self.url,
            "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
            "AWS_ACCESS_KEY_ID": "fake",
            "AWS_SECRET_ACCESS_KEY": "fake",
            "AWS_DEFAULT_REGION": _REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    @_locked
    def create_group(
        self,
        name="main",
        *,
        min_size=1,
        max_size=3,
        surge=1,
        desired=None,
        host_mib=4096,
        spot=False,
        scaling_group=None,
        instance_types=(),
    ):
        settings = GroupSettings(
            name=name,
            scaling_group=scaling_group or f"fireyard-{name}-{uuid.uuid4().hex[:7]}",
            min_size=min_size,
            max_size=max_size,
            host_mib=host_mib,
        )
        key = settings.scaling_group
        self._ec2.create_launch_template(LaunchTemplateName=key, LaunchTemplateData=_MACHINE)
        self._scaling.create_auto_scaling_group(
            AutoScalingGroupName=key,
            LaunchTemplate={"LaunchTemplateName": key, "Version": "1"},
            MinSize=0,
            MaxSize=10_000,
            AvailabilityZones=[f"{_REGION}a"],
            NewInstancesProtectedFromScaleIn=True,
        )
        size = min_size if desired is None else desired
        self._groups[key] = _Group(
            settings, max_size + surge, size, spot, instance_types=instance_types
        )
        self._settle(self._groups[key])
        return settings

    @_locked
    def publish_version(self, group):
        """What `pulumi up` does with a new AMI."""
        key = group.scaling_group
        made = self._ec2.create_launch_template_version(
            LaunchTemplateName=key, LaunchTemplateData=_MACHINE
        )
        version = self._groups[key].version = str(made["LaunchTemplateVersion"]["VersionNumber"])
        self.point_at_version(group, version)

    @_locked
    def point_at_version(self, group, version):
        key = group.scaling_group
        self._scaling.update_auto_scaling_group(
            AutoScalingGroupName=key, LaunchTemplate={"LaunchTemplateName": key, "Version": version}
        )

    @_locked
    def set_instance_types(self, group, *instance_types):
        """New instances get the first type."""
        self._groups[group.scaling_group].instance_types = instance_types

    @_locked
    def set_launch_suspended(self, group, is_suspended):
        """As AWS does after a day of failed launches, and as `resume-processes` undoes."""
        self._groups[group.scaling_group].is_suspended = is_suspended
        self._settle(self._groups[group.scaling_group])

    @_locked
    def run_out_of_capacity(self, group, message=NO_CAPACITY):
        self._groups[group.scaling_group].launch_error = message

    @_locked
    def restore_capacity(self, group):
        self._groups[group.scaling_group].launch_error = None
        self._settle(self._groups[group.scaling_group])

    @_locked
    def stall_launches(self, group):
        """From now on Auto Scaling has yet to try any launch that it is asked for."""
        self._groups[group.scaling_group].is_slow = True

    @_locked
    def desired(self, group):
        return self._groups[group.scaling_group].desired

    @_locked
    def instances(self, group):
        """The ids of its members, oldest first, with those that are held."""
        ours = self._groups[group.scaling_group]
        return [key for key, it in self._machines.items() if it.group is ours and it.lifecycle]

    @_locked
    def lifecycle(self, instance):
        """Such as `InService` or `Terminating:Wait`, or None once it has left its group."""
        return self._machines[instance].lifecycle

    @_locked
    def set_lifecycle(self, instance, lifecycle):
        self._machines[instance].lifecycle = lifecycle

    @_locked
    def name_host(self, instance, host):
        self._machines[instance].host = host

    @_locked
    def age(self, instance, seconds):
        self._machines[instance].launched_at -= timedelta(seconds=seconds)

    @_locked
    def start_termination(self, instance):
        """Someone else terminates it through Auto Scaling, which launches a replacement."""
        self._terminate_instance_in_auto_scaling_group(
            InstanceId=instance, ShouldDecrementDesiredCapacity=False
        )

    @_locked
    def interrupt_spot(self, instance):
        assert self._machines[instance].group.is_spot, "create its group with spot=True"
        self._machines[instance].spot_status = "marked-for-termination"

    @_locked
    def schedule_maintenance(
        self, instance, code="instance-retirement", description="It is on degraded hardware"
    ):
        start = datetime.now(UTC) + timedelta(days=14)
        event = {"Code": code, "Description": description, "NotBefore": start}
        self._machines[instance].status.setdefault("Events", []).append(event)

    @_locked
    def fail_status_check(self, instance, check="SystemStatus", for_seconds=3600):
        since = datetime.now(UTC) - timedelta(seconds=for_seconds)
        details = [{"Name": "reachability", "Status": "failed", "ImpairedSince": since}]
        self._machines[instance].status[check] = {"Status": "impaired", "Details": details}
        self._machines[instance].health = "Unhealthy"

    @_locked
    def set_state(self, instance, state):
        """As EC2 alone would: it keeps its place in its group. With None, EC2 forgets it."""
        machine = self._machines[instance]
        machine.state = state
        if state not in ("pending", "running", None):
            machine.health = "Unhealthy"

    @_locked
    def fail(self, operation, code="AccessDenied", times=1):
        self._faults[operation] = [code] * times

    @_locked
    def lose_reply(self, operation):
        """The next such call takes effect, and its caller is not told."""
        self._faults[operation] = [None]

    @_locked
    def requests(self, operation):
        return [call.request for call in self.calls if call.operation == operation]

    @_locked
    def answer(self, service, operation, request):
        self.calls.append(Call(service, operation, request))
        faults = self._faults.get(operation)
        if faults and faults[-1]:
            raise refusal(faults.pop(), "The test asked for this.")
        name = xform_name(operation)
        result = (getattr(self, f"_{name}", None) or getattr(self._moto[service], name))(**request)
        if faults:
            faults.pop()
            raise HangUpError
        return result

    def _settle(self, group):
        """Launch, or end what is not yet protected, until the group is at its desired size."""
        key, members = group.settings.scaling_group, self.instances(group.settings)
        counted = [it for it in members if self.lifecycle(it) in ("Pending", "InService")]
        for instance in [it for it in counted[group.desired :] if self.lifecycle(it) == "Pending"]:
            self._remove(instance)
        if (missing := group.desired - len(counted)) <= 0 or group.is_slow or group.is_suspended:
            return
        if group.launch_error:
            description = f"Launching a new EC2 instance.  Status Reason: {group.launch_error}"
            self._record(group, description, "Failed", StatusMessage=group.launch_error)
            return
        self._scaling.set_desired_capacity(
            AutoScalingGroupName=key, DesiredCapacity=len(members) + missing
        )
        described = self._scaling.describe_auto_scaling_groups(AutoScalingGroupNames=[key])
        for member in described["AutoScalingGroups"][0]["Instances"]:
            if (instance := member["InstanceId"]) not in self._machines:
                now, kind = datetime.now(UTC), (*group.instance_types, _MACHINE["InstanceType"])[0]
                self._machines[instance] = _Machine(group, group.version, now, "InService", kind)
                self._record(group, f"Launching a new EC2 instance: {instance}", "Successful")

    def _remove(self, instance):
        self._scaling.terminate_instance_in_auto_scaling_group(
            InstanceId=instance, ShouldDecrementDesiredCapacity=True
        )
        machine = self._machines[instance]
        machine.lifecycle, machine.state = None, machine.state and "terminated"

    def _record(self, group, description, status, **more):
        activity = {
            "ActivityId": str(uuid.uuid4()),
            "AutoScalingGroupName": group.settings.scaling_group,
            "Description": description,
            "Cause": "A test",
            "StartTime": datetime.now(UTC),
            "StatusCode": status,
        }
        group.activities.insert(0, activity | more)
        return activity

    def _page(self, key, items, token):
        start = int(token or 0)
        end = start + (self.page_size or len(items))
        return {key: items[start:end], "NextToken": str(end) if end < len(items) else None}

    def _describe_auto_scaling_groups(self, **request):
        token = request.pop("NextToken", None)
        found = self._scaling.describe_auto_scaling_groups(**request)["AutoScalingGroups"]
        for described in found:
            group = self._groups[described["AutoScalingGroupName"]]
            described["MinSize"], described["MaxSize"] = group.settings.min_size, group.size_limit
            described["DesiredCapacity"] = group.desired
            for member in described["Instances"]:
                machine = self._machines[member["InstanceId"]]
                member |= {"LifecycleState": machine.lifecycle, "HealthStatus": machine.health}
                member["LaunchTemplate"]["Version"] = machine.version
                member["InstanceType"] = machine.instance_type
            suspended = ["AZRebalance", "ReplaceUnhealthy", *["Launch"] * group.is_suspended]
            described["SuspendedProcesses"] = [
                {"ProcessName": name, "SuspensionReason": "Suspended by a test"}
                for name in suspended
            ]
            if group.instance_types:
                template = {
                    "LaunchTemplateSpecification": described.pop("LaunchTemplate"),
                    "Overrides": [{"InstanceType": name} for name in group.instance_types],
                }
                described["MixedInstancesPolicy"] = {"LaunchTemplate": template}
        return self._page("AutoScalingGroups", found, token)

    def _describe_scaling_activities(self, **request):
        activities = self._groups[request["AutoScalingGroupName"]].activities
        return {"Activities": activities[: request.get("MaxRecords")]}

    def _set_desired_capacity(self, **request):
        group, desired = self._groups[request["AutoScalingGroupName"]], request["DesiredCapacity"]
        if not group.settings.min_size <= desired <= group.size_limit:
            bounds = f"{group.settings.min_size} and {group.size_limit}"
            raise refusal("ValidationError", f"The value {desired} is not between {bounds}.")
        group.desired = desired
        self._settle(group)
        return {}

    def _terminate_instance_in_auto_scaling_group(self, **request):
        """AWS does not promise that a repeat leaves the size alone, so here it does not."""
        instance = request["InstanceId"]
        machine = self._machines.get(instance)
        if not (machine and machine.lifecycle):
            message = (
                f"Instance Id not found - No managed instance found for instance ID: {instance}"
            )
            raise refusal("ValidationError", message)
        group = machine.group
        if request["ShouldDecrementDesiredCapacity"]:
            if group.desired == group.settings.min_size:
                raise refusal("ValidationError", "It will violate group's min size constraint.")
            group.desired -= 1
        machine.lifecycle = "Terminating:Wait"
        self._settle(group)
        description = f"Terminating EC2 instance: {instance}"
        return {"Activity": self._record(group, description, "MidLifecycleAction")}

    def _record_lifecycle_action_heartbeat(self, **request):
        instance = request["InstanceId"]
        machine = self._machines.get(instance)
        held = machine and (machine.lifecycle, machine.group.settings.scaling_group, _HOOK)
        named = request["AutoScalingGroupName"], request["LifecycleHookName"]
        if held != ("Terminating:Wait", *named):
            message = f"No active Lifecycle Action found with instance ID {instance}"
            raise refusal("ValidationError", message)
        return {}

    def _complete_lifecycle_action(self, **request):
        self._record_lifecycle_action_heartbeat(**request)
        if request["LifecycleActionResult"] not in ("CONTINUE", "ABANDON"):
            raise refusal("ValidationError", "The result must be CONTINUE or ABANDON.")
        self._remove(request["InstanceId"])
        return {}

    def _describe_instances(self, **request):
        token, found = request.pop("NextToken", None), []
        request.pop("MaxResults", None)
        for reservation in self._ec2.describe_instances(**request)["Reservations"]:
            for described in reservation["Instances"]:
                machine = self._machines[instance := described["InstanceId"]]
                described |= {"State": {"Name": machine.state}, "LaunchTime": machine.launched_at}
                described["InstanceType"] = machine.instance_type
                described["PrivateDnsName"] = machine.host or described["PrivateDnsName"]
                if machine.group.is_spot:
                    described["SpotInstanceRequestId"] = f"sir-{instance}"
                if machine.state:
                    found.append(reservation | {"Instances": [described]})
        return self._page("Reservations", found, token)

    def _describe_instance_status(self, **request):
        ids = request.get("InstanceIds", [])
        if len(ids) > _MOST_IDS or (ids and "MaxResults" in request):
            raise refusal("InvalidParameterCombination", "Too many ids, or ids with MaxResults.")
        found = self._ec2.describe_instance_status(**request)["InstanceStatuses"]
        return {
            "InstanceStatuses": [
                status | machine.status
                for status in found
                if (machine := self._machines[status["InstanceId"]]).state == "running"
            ]
        }

    def _describe_spot_instance_requests(self, **request):
        (wanted,) = request["Filters"]
        assert wanted["Name"] == "spot-instance-request-id"
        return {
            "SpotInstanceRequests": [
                {"SpotInstanceRequestId": key, "Status": {"Code": machine.spot_status}}
                for instance, machine in self._machines.items()
                if (key := f"sir-{instance}") in wanted["Values"]
            ]
        }
