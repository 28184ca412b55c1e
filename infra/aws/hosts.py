"""The hosts that run sandboxes: self-managed Auto Scaling groups.

A managed node group would give up on a host that takes twenty minutes to boot, drop the nested
virtualisation option, and scale in by age rather than by which host is empty.
"""

import base64
import json
from dataclasses import dataclass

import pulumi
import pulumi_aws as aws

from infra.aws.account import Account, InstanceSpec
from infra.aws.cluster import Cluster
from infra.aws.iam import NODE_POLICIES, Role
from infra.aws.launch_templates import NODE_METADATA, encrypted_disk, tag_specifications
from infra.aws.network import Network
from infra.aws.sessions import Sessions
from infra.component import Component
from infra.config.aws import AwsConfig, HostGroupConfig
from infra.config.aws_network import SERVICE_CIDR
from infra.k8s.host_pods import GATEWAY_PROCESS_MIB, gateway_buffers_mib
from infra.k8s.names import HOST_TAINT, Names

_KUBERNETES_MIB = 1024
_PODS_AND_SYSTEM_MIB = 4096
_VCPUS_PER_GATEWAY_PROCESS = 16
_MAX_PODS = 16
_TERMINATION_WAIT_SECONDS = 600
_METAL_SHUTDOWN_TIME = "1h"


@dataclass(frozen=True)
class MemoryPlan:
    """How a host's memory is divided between sandboxes, the gateway and Kubernetes."""

    reserved_mib: int
    """Memory withheld from Kubernetes, which cannot see VMs and would give their memory to pods."""
    guests_mib: int
    """The memory that the worker may give to sandboxes."""


def gateway_processes(machine: InstanceSpec) -> int:
    """Return the default number of gateway processes for a host of this type."""
    return max(1, machine.vcpus // _VCPUS_PER_GATEWAY_PROCESS)


def plan_memory(machine: InstanceSpec) -> MemoryPlan:
    """Divide the memory of a host of this type."""
    # The kernel sees a few percent less than the nominal size.
    usable = machine.memory_mib * 93 // 100 - _KUBERNETES_MIB - _PODS_AND_SYSTEM_MIB
    usable -= gateway_processes(machine) * GATEWAY_PROCESS_MIB
    # The remaining fifth is for each VMM's own memory, the page cache and the gateway's buffers.
    guests = usable * 4 // 5
    # Kubelet caps all pods together at what is not reserved, so the buffers cannot be reserved.
    return MemoryPlan(usable - gateway_buffers_mib(guests), guests_mib=guests)


class Hosts(Component):
    """A launch template, an Auto Scaling group and a termination hook for each host group."""

    def __init__(
        self,
        config: AwsConfig,
        account: Account,
        network: Network,
        cluster: Cluster,
        ami: pulumi.Input[str],
        sessions: Sessions,
    ) -> None:
        super().__init__(account.scope, "hosts", after=[cluster])
        self._account, self._cluster = account, cluster
        # Hosts cannot share the control nodes' role. A role has only one access entry, and EKS
        # creates the entry for that role itself.
        role = Role("host", account, "ec2.amazonaws.com", NODE_POLICIES, sessions.node_statements)
        profile = aws.iam.InstanceProfile("fireyard-host", role=role.name, opts=self.child())
        access_entry = aws.eks.AccessEntry(
            "hosts",
            cluster_name=cluster.eks.name,
            principal_arn=role.arn,
            type="EC2_LINUX",
            opts=self.child(),
        )
        self.scaling_groups: dict[str, pulumi.Output[str]] = {}
        for name, group in config.host_groups.items():
            machine = account.instance_specs[group.instance_type]
            template = self._add_template(name, group, machine, ami, profile)
            zones = tuple(
                zone
                for zone in account.zones_offering(group.instance_types)
                if zone not in config.network.avoid_zones
            )
            version = template.latest_version.apply(str)
            is_mixed = len(group.instance_types) > 1
            scaling_group = aws.autoscaling.Group(
                f"fireyard-{name}",
                # No desired capacity, so that Pulumi never resets the size that control chose.
                min_size=group.min_size,
                max_size=group.max_size_with_surge,
                capacity_reservation_specification=_reservation(group.capacity_reservation),
                vpc_zone_identifiers=network.private_subnets_in(zones),
                launch_template=None if is_mixed else {"id": template.id, "version": version},
                mixed_instances_policy=_mix(group, template) if is_mixed else None,
                # Auto Scaling cannot see sandboxes, so it must never pick a host to terminate.
                protect_from_scale_in=True,
                suspended_processes=["AZRebalance", "ReplaceUnhealthy"],
                wait_for_capacity_timeout="0",  # The smoke test waits for working hosts instead.
                tags=[
                    {"key": key, "value": value, "propagate_at_launch": True}
                    for key, value in sorted(_instance_tags(account, name).items())
                ],
                opts=self.child(
                    [role, access_entry],
                    protect=config.production,
                    custom_timeouts=pulumi.CustomTimeouts(delete=_METAL_SHUTDOWN_TIME),
                ),
            )
            aws.autoscaling.LifecycleHook(
                name,
                name="drain",
                autoscaling_group_name=scaling_group.name,
                lifecycle_transition="autoscaling:EC2_INSTANCE_TERMINATING",
                heartbeat_timeout=_TERMINATION_WAIT_SECONDS,
                default_result="CONTINUE",
                opts=self.child(),
            )
            self.scaling_groups[name] = scaling_group.name
        self.register_outputs({})

    def _add_template(
        self,
        name: str,
        group: HostGroupConfig,
        machine: InstanceSpec,
        ami: pulumi.Input[str],
        profile: aws.iam.InstanceProfile,
    ) -> aws.ec2.LaunchTemplate:
        account, cluster = self._account, self._cluster
        disks = [encrypted_disk(account, "/dev/xvda", 50)]
        if not machine.has_instance_storage:
            speed = group.data_volume_iops, group.data_volume_mib_per_second
            disks.append(encrypted_disk(account, "/dev/xvdb", group.data_volume_gib, *speed))
        # A group with several types asks for Spot itself, and rejects a template that does.
        asks_for_spot = group.spot and len(group.instance_types) == 1
        return aws.ec2.LaunchTemplate(
            f"fireyard-{name}-host",
            image_id=ami,
            instance_type=machine.name,
            cpu_options=None if machine.is_metal else {"nested_virtualization": "enabled"},
            instance_market_options={"market_type": "spot"} if asks_for_spot else None,
            # Terminating through EC2 would skip the drain. Auto Scaling is exempt from this
            # protection, and a Spot instance cannot have it.
            disable_api_termination=None if group.spot else True,
            iam_instance_profile={"arn": profile.arn},
            metadata_options=NODE_METADATA,
            block_device_mappings=disks,
            tag_specifications=tag_specifications(account, account.host_name_tag(name)),
            vpc_security_group_ids=[cluster.security_group_id],
            user_data=pulumi.Output.all(
                name=cluster.eks.name,
                apiServerEndpoint=cluster.eks.endpoint,
                certificateAuthority=cluster.certificate_authority,
            ).apply(lambda details: _user_data(details, name, plan_memory(machine))),
            opts=self.child(),
        )


def _reservation(
    target: str | None,
) -> aws.autoscaling.GroupCapacityReservationSpecificationArgsDict:
    """Return a group's reservation. In the launch template, changing it would roll the hosts."""
    if target is None:
        # Omitting the preference could leave an earlier reservation in place.
        return {"capacity_reservation_preference": "default"}
    return {
        "capacity_reservation_preference": "capacity-reservations-first",
        "capacity_reservation_target": (
            {"capacity_reservation_resource_group_arns": [target]}
            if target.startswith("arn:")
            else {"capacity_reservation_ids": [target]}
        ),
    }


def _mix(
    group: HostGroupConfig, template: aws.ec2.LaunchTemplate
) -> aws.autoscaling.GroupMixedInstancesPolicyArgsDict:
    """Return the policy of a group that may launch several instance types."""
    return {
        "launch_template": {
            "launch_template_specification": {
                "launch_template_id": template.id,
                "version": template.latest_version.apply(str),
            },
            "overrides": [{"instance_type": name} for name in group.instance_types],
        },
        "instances_distribution": {
            "on_demand_allocation_strategy": "prioritized",
            "on_demand_percentage_above_base_capacity": 0 if group.spot else 100,
            "spot_allocation_strategy": "price-capacity-optimized",
        },
    }


def _instance_tags(account: Account, group: str) -> dict[str, str]:
    own = {"Name": account.host_name_tag(group), f"kubernetes.io/cluster/{account.name}": "owned"}
    return account.tags | own


def _user_data(cluster: dict[str, str], group: str, memory: MemoryPlan) -> str:
    """Return nodeadm's configuration. Local disks are left out, or nodeadm would format them."""
    kubelet = {
        "config": {
            "maxPods": _MAX_PODS,
            "kubeReserved": {"memory": f"{_KUBERNETES_MIB}Mi"},
            "systemReserved": {"memory": f"{memory.reserved_mib}Mi"},
        },
        "flags": [
            f"--node-labels={Names().group_label}={group}",
            f"--register-with-taints={HOST_TAINT}=true:NoSchedule",
        ],
    }
    node_config = {
        "apiVersion": "node.eks.aws/v1alpha1",
        "kind": "NodeConfig",
        "spec": {"cluster": cluster | {"cidr": str(SERVICE_CIDR)}, "kubelet": kubelet},
    }
    message = (
        'MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary="//"\n\n'
        "--//\nContent-Type: application/node.eks.aws\n\n"
        f"{json.dumps(node_config, indent=1, sort_keys=True)}\n"
        "--//--\n"
    )
    return base64.b64encode(message.encode()).decode()
