"""Checks of the instance types that a stack uses, and of the vCPU quotas for them."""

from collections.abc import Iterator

import pulumi_aws as aws

from infra.aws.account import Account, InstanceSpec
from infra.config.aws import AwsConfig

BUILDER_INSTANCE_TYPE = "m7i.large"

_STANDARD_QUOTA = "L-1216C47A"
_QUOTA_OF_FAMILY = {"x": "L-7295265B", "g": "L-DB2E81BA", "p": "L-417A185B", "u": "L-43DA4232"}
_STANDARD_SPOT_QUOTA = "L-34B43A08"
_SPOT_QUOTA_OF_FAMILY = {"x": "L-E3A00192", "g": "L-3819A6DF", "p": "L-7212CCBC"}
_MIN_HOST_MEMORY_MIB = 16 * 1024
# A managed node group's update starts up to two extra nodes in each zone.
_CONTROL_SURGE_PER_ZONE = 2


def describe_instance_types(config: AwsConfig, zones: tuple[str, ...]) -> dict[str, InstanceSpec]:
    """Look up each type that the stack uses, leaving out any that its zones do not offer."""
    types = {BUILDER_INSTANCE_TYPE, *(name for _, name in _instance_types(config))}
    return {
        name: found for name in sorted(types) if (found := _describe_instance_type(name, zones))
    }


def _instance_types(config: AwsConfig) -> Iterator[tuple[str, str]]:
    yield "fireyard:control.instanceType", config.control.instance_type
    for name, group in config.host_groups.items():
        yield f"fireyard:hostGroups.{name}.instanceType", group.instance_type
        for other in group.other_instance_types:
            yield f"fireyard:hostGroups.{name}.otherInstanceTypes", other


def _describe_instance_type(name: str, zones: tuple[str, ...]) -> InstanceSpec | None:
    offered = aws.ec2.get_instance_type_offerings(
        location_type="availability-zone", filters=[{"name": "instance-type", "values": [name]}]
    ).locations
    if not set(offered) & set(zones):
        return None
    found = aws.ec2.get_instance_type(instance_type=name)
    return InstanceSpec(
        name=name,
        vcpus=found.default_vcpus,
        memory_mib=found.memory_size,
        is_x86="x86_64" in found.supported_architectures,
        is_metal=found.bare_metal,
        can_nest="nested-virtualization" in (found.supported_cpu_features or []),
        has_instance_storage=found.instance_storage_supported,
        zones=tuple(zone for zone in zones if zone in offered),
    )


def check_instance_types(config: AwsConfig, account: Account) -> Iterator[str]:
    """Report each type that cannot be what the stack uses it for."""
    zones = ", ".join(account.zones)
    if BUILDER_INSTANCE_TYPE not in account.instance_specs:
        yield (
            f"aws:region: images are built on {BUILDER_INSTANCE_TYPE}, which is not offered in "
            f"{zones}. Choose other zones or another region."
        )
    for key, name in _instance_types(config):
        machine = account.instance_specs.get(name)
        if machine is None:
            yield f"{key}: {name} is misspelt, or is not offered in any of {zones}."
        elif not machine.is_x86:
            yield f"{key}: {name} is not x86-64. Choose an Intel or AMD type."
        elif key.startswith("fireyard:control"):
            continue
        elif not (machine.is_metal or machine.can_nest):
            yield (
                f"{key}: {name} has no KVM. Choose a metal type such as m6id.metal, or one with "
                "nested virtualisation such as m8id.2xlarge."
            )
        elif machine.memory_mib < _MIN_HOST_MEMORY_MIB:
            yield f"{key}: {name} has too little memory for a host. Choose one with 16 GiB or more."
    yield from _check_groups(config, account)


def _check_groups(config: AwsConfig, account: Account) -> Iterator[str]:
    for name, group in config.host_groups.items():
        if not set(group.instance_types) <= account.instance_specs.keys():
            continue
        machines = [account.instance_specs[it] for it in group.instance_types]
        # The types share one launch template, and their workers share one memory size.
        if len({(it.memory_mib, it.is_metal, it.has_instance_storage) for it in machines}) > 1:
            yield (
                f"fireyard:hostGroups.{name}.otherInstanceTypes: each type must have the memory of "
                f"{group.instance_type}, and be like it in being metal and in having instance "
                "storage. Put the other types in a group of their own."
            )
        if set(config.network.avoid_zones) >= set(account.zones_offering(group.instance_types)):
            yield (
                f"fireyard:network.avoidZones: no other zone offers {group.instance_type}. "
                f"Change the type of group {name}."
            )


def check_quotas(config: AwsConfig, account: Account) -> Iterator[str]:
    """Report each vCPU quota too low for the largest fleet, a roll and two image builds."""
    control_nodes = config.control.nodes + _CONTROL_SURGE_PER_ZONE * len(account.zones)
    counts = [
        (BUILDER_INSTANCE_TYPE, 2, False),
        (config.control.instance_type, control_nodes, False),
    ]
    for group in config.host_groups.values():
        largest = max(group.instance_types, key=lambda name: account.instance_specs[name].vcpus)
        counts.append((largest, group.max_size_with_surge, group.spot))
    needed: dict[str, int] = {}
    for name, count, is_spot in counts:
        code = (
            _SPOT_QUOTA_OF_FAMILY.get(name[0], _STANDARD_SPOT_QUOTA)
            if is_spot
            else _QUOTA_OF_FAMILY.get(name[0], _STANDARD_QUOTA)
        )
        needed[code] = needed.get(code, 0) + count * account.instance_specs[name].vcpus
    for code, vcpus in needed.items():
        quota = aws.servicequotas.get_service_quota(service_code="ec2", quota_code=code).value
        if quota < vcpus:
            yield (
                f"fireyard:hostGroups: at each maxSize and surge the stack needs {vcpus} vCPUs, "
                f"and the account's quota is {quota:g}. Lower those sizes, or run: "
                "aws service-quotas request-service-quota-increase "
                f"--region {account.region} --service-code ec2 "
                f"--quota-code {code} --desired-value {vcpus}"
            )
