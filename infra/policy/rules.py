"""The security rules. Each rule checks the inputs of one resource.

A rule's function name is its policy name in Pulumi, and its docstring is the violation message.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Inputs = Mapping[str, Any]

_WORKLOADS = (
    "kubernetes:apps/v1:Deployment",
    "kubernetes:apps/v1:DaemonSet",
    "kubernetes:apps/v1:StatefulSet",
    "kubernetes:batch/v1:CronJob",
    "kubernetes:batch/v1:Job",
)
# IAM cannot restrict these actions to particular resources.
_LIST_ACTIONS = (
    "autoscaling:DescribeAutoScalingGroups",
    "autoscaling:DescribeScalingActivities",
    "ec2:DescribeImages",
    "ec2:DescribeInstanceStatus",
    "ec2:DescribeInstances",
    "ec2:DescribeSpotInstanceRequests",
    "logs:DescribeLogGroups",
)


@dataclass(frozen=True)
class Rule:
    """A requirement on the inputs of certain resource types."""

    name: str
    description: str
    types: tuple[str, ...]
    holds: Callable[[Inputs], object]

    def is_broken_by(self, resource_type: str, inputs: Inputs) -> bool:
        """Return whether the rule applies to the resource, and the resource violates it."""
        return resource_type in self.types and not self.holds(inputs)


RULES: list[Rule] = []


def rule(*types: str) -> Callable[[Callable[[Inputs], object]], None]:
    """Register the decorated function as a rule for these resource types."""

    def register(holds: Callable[[Inputs], object]) -> None:
        RULES.append(Rule(holds.__name__.replace("_", "-"), str(holds.__doc__), types, holds))

    return register


@rule("aws:ec2/launchTemplate:LaunchTemplate")
def metadata_is_out_of_reach_of_pods(template: Inputs) -> object:
    """Nodes must require IMDSv2, with a hop limit of 1."""
    options = template.get("metadataOptions", {})
    return options.get("httpTokens") == "required" and options.get("httpPutResponseHopLimit") == 1


@rule("aws:ec2/launchTemplate:LaunchTemplate")
def disks_are_encrypted(template: Inputs) -> object:
    """A node's disks must be listed, and encrypted."""
    disks = template.get("blockDeviceMappings", [])
    return disks and all(disk["ebs"].get("encrypted") == "true" for disk in disks)


@rule("aws:autoscaling/group:Group")
def auto_scaling_ends_no_host(group: Inputs) -> object:
    """Hosts must be protected from scale-in, rebalancing and replacement, with no desired size."""
    are_processes_suspended = {"AZRebalance", "ReplaceUnhealthy"} <= set(
        group.get("suspendedProcesses", [])
    )
    return (
        group.get("protectFromScaleIn")
        and are_processes_suspended
        and "desiredCapacity" not in group
    )


@rule("aws:lb/listener:Listener")
def listeners_speak_tls(listener: Inputs) -> object:
    """A load balancer must listen with TLS 1.2 or later."""
    return listener.get("protocol") == "HTTPS" and "TLS13-1-" in listener.get("sslPolicy", "")


@rule("aws:lb/targetGroup:TargetGroup")
def targets_speak_tls(group: Inputs) -> object:
    """A load balancer must use TLS to its targets."""
    return group.get("protocol") == "HTTPS"


@rule("aws:vpc/securityGroupIngressRule:SecurityGroupIngressRule")
def only_https_is_open_to_the_world(ingress: Inputs) -> object:
    """Only port 443 may be open to every address."""
    is_open = ingress.get("cidrIpv4") == "0.0.0.0/0" or ingress.get("cidrIpv6") == "::/0"
    return not is_open or (ingress.get("fromPort"), ingress.get("toPort")) == (443, 443)


@rule("aws:rds/instance:Instance")
def database_is_private(database: Inputs) -> object:
    """The database must be private, encrypted and backed up, with a password managed by RDS."""
    needed = ("storageEncrypted", "backupRetentionPeriod", "manageMasterUserPassword")
    return all(map(database.get, needed)) and not database.get("publiclyAccessible")


@rule("aws:s3/bucketPublicAccessBlock:BucketPublicAccessBlock")
def buckets_are_never_public(block: Inputs) -> object:
    """A bucket must block every kind of public access."""
    kinds = ("blockPublicAcls", "blockPublicPolicy", "ignorePublicAcls", "restrictPublicBuckets")
    return all(map(block.get, kinds))


@rule("aws:cloudwatch/logGroup:LogGroup")
def logs_expire(group: Inputs) -> object:
    """A log group must have a retention period."""
    return group.get("retentionInDays")


@rule("aws:kms/key:Key")
def keys_rotate(key: Inputs) -> object:
    """A KMS key must have automatic rotation enabled."""
    return key.get("enableKeyRotation")


@rule("aws:eks/cluster:Cluster")
def cluster_is_locked_down(cluster: Inputs) -> object:
    """The cluster must encrypt its secrets, and authenticate only through access entries."""
    is_encrypted = "secrets" in cluster.get("encryptionConfig", {}).get("resources", [])
    return is_encrypted and cluster.get("accessConfig", {}).get("authenticationMode") == "API"


@rule("aws:iam/rolePolicy:RolePolicy", "aws:iam/policy:Policy")
def permissions_are_named(policy: Inputs) -> object:
    """A policy must not allow all actions of a service, and only list actions may target `*`."""

    def as_list(value: str | list[str]) -> list[str]:
        return [value] if isinstance(value, str) else value

    def is_too_wide(action: str, resources: list[str]) -> bool:
        return action.rpartition(":")[2] == "*" or (
            "*" in resources and action not in _LIST_ACTIONS
        )

    return not any(
        is_too_wide(action, as_list(statement.get("Resource", "*")))
        for statement in json.loads(policy["policy"])["Statement"]
        if statement["Effect"] == "Allow"
        for action in as_list(statement.get("Action", "*"))
    )


@rule(*_WORKLOADS)
def images_are_pinned(workload: Inputs) -> object:
    """A container's image must be named by its digest."""
    return all("@sha256:" in container["image"] for container in _pod_of(workload)["containers"])


@rule(*_WORKLOADS)
def only_workers_are_privileged(workload: Inputs) -> object:
    """Only a worker and a node's set-up may run as root, and no pod may use the host's network."""
    pod = _pod_of(workload)
    is_unprivileged = all(
        container.get("securityContext", {}).get("runAsNonRoot")
        and not container["securityContext"].get("privileged")
        for container in pod["containers"]
    )
    may_be_root = pod["serviceAccountName"] in ("worker", "node")
    return not pod.get("hostNetwork") and (is_unprivileged or may_be_root)


def _pod_of(workload: Inputs) -> Any:
    return workload["spec"].get("jobTemplate", workload)["spec"]["template"]["spec"]
