"""Look-ups and checks of the AWS account, which run before any resource is declared."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from ipaddress import IPv4Network

import pulumi
import pulumi_aws as aws

from infra.aws.sign_in import check_sign_in
from infra.config.reader import ConfigError
from infra.config.schema import SERVICE_CIDR, ExistingVpc, StackConfig

BUILDER_INSTANCE_TYPE = "m7i.large"

# EKS does not support these zones.
_UNSUPPORTED_ZONE_IDS = ("use1-az3", "usw1-az2", "cac1-az3")
_STANDARD_QUOTA = "L-1216C47A"
_QUOTA_OF_FAMILY = {"x": "L-7295265B", "g": "L-DB2E81BA", "p": "L-417A185B", "u": "L-43DA4232"}
_STANDARD_SPOT_QUOTA = "L-34B43A08"
_SPOT_QUOTA_OF_FAMILY = {"x": "L-E3A00192", "g": "L-3819A6DF", "p": "L-7212CCBC"}
_MIN_HOST_MEMORY_MIB = 16 * 1024
# A managed node group's update starts up to two extra nodes in each zone.
_CONTROL_SURGE_PER_ZONE = 2


@dataclass(frozen=True)
class InstanceSpec:
    """The size and features of an EC2 instance type."""

    name: str
    vcpus: int
    memory_mib: int
    is_x86: bool
    is_metal: bool
    can_nest: bool
    has_instance_storage: bool
    zones: tuple[str, ...]
    """The stack's zones that offer this instance type."""


@dataclass(frozen=True)
class Account:
    """The facts about the AWS account and region that the components need."""

    id: str
    partition: str
    region: str
    admin_arns: tuple[str, ...]
    zones: tuple[str, ...]
    vpc_cidrs: tuple[str, ...]
    instance_specs: dict[str, InstanceSpec]


def inspect_account(config: StackConfig) -> Account:
    """Look up the account, or raise ConfigError if the account cannot run this stack."""
    identity = aws.get_caller_identity()
    deployer = aws.iam.get_session_context(arn=identity.arn).issuer_arn
    existing = config.network.existing
    zones = _zones_of(existing) if existing else _choose_zones(config.network.zones)
    types = {BUILDER_INSTANCE_TYPE, *_instance_types(config).values()}
    account = Account(
        id=identity.account_id,
        partition=identity.arn.split(":")[1],
        region=aws.get_region().region,
        admin_arns=tuple(config.cluster.admin_arns or [deployer]),
        zones=zones,
        vpc_cidrs=_cidrs_of(existing) if existing else (str(config.network.cidr),),
        instance_specs={
            name: found for name in sorted(types) if (found := _describe_instance_type(name, zones))
        },
    )
    problems = [*_check_access(account, deployer), *_check_instance_types(config, account)]
    problems += [*_check_egress(config, account), *_check_avoided_zones(config, account)]
    problems += _check_removed_groups(config)
    if problems := problems or list(_check_quotas(config, account)):
        raise ConfigError(problems)
    return account


def host_name_tag(group: str) -> str:
    """Return the Name tag of a host group's instances."""
    return f"fireyard-{pulumi.get_stack()}-{group}"


def _instance_types(config: StackConfig) -> dict[str, str]:
    return {"fireyard:control.instanceType": config.control.instance_type} | {
        f"fireyard:hostGroups.{name}.instanceType": group.instance_type
        for name, group in config.host_groups.items()
    }


def _choose_zones(requested: list[str] | None) -> tuple[str, ...]:
    """Return three zones. Instance types are ignored, so changing a type never moves a subnet."""
    usable = aws.get_availability_zones(
        exclude_zone_ids=_UNSUPPORTED_ZONE_IDS,
        filters=[{"name": "zone-type", "values": ["availability-zone"]}],
    ).names
    zones = requested or sorted(usable)[:3]
    if len(zones) < 3 or not set(zones) <= set(usable):
        choices = ", ".join(sorted(usable))
        raise ConfigError([f"fireyard:network.zones: EKS needs three of this region's {choices}."])
    return tuple(zones)


def _zones_of(existing: ExistingVpc) -> tuple[str, ...]:
    subnets = [aws.ec2.get_subnet(id=subnet) for subnet in existing.private_subnet_ids]
    zones = tuple(subnet.availability_zone for subnet in subnets)
    if len(set(zones)) < len(zones) or {subnet.vpc_id for subnet in subnets} != {existing.vpc_id}:
        key = "fireyard:network.existing.privateSubnetIds"
        raise ConfigError([f"{key}: each must be in {existing.vpc_id}, in a different zone."])
    return zones


def _cidrs_of(existing: ExistingVpc) -> tuple[str, ...]:
    vpc = aws.ec2.get_vpc(id=existing.vpc_id)
    cidrs = tuple(association.cidr_block for association in vpc.cidr_block_associations)
    if any(IPv4Network(cidr).overlaps(SERVICE_CIDR) for cidr in cidrs):
        key = "fireyard:network.existing.vpcId"
        raise ConfigError(
            [f"{key}: the VPC overlaps the service range {SERVICE_CIDR}. Use another VPC."]
        )
    return cidrs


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


def _check_access(account: Account, deployer: str) -> Iterator[str]:
    if deployer not in account.admin_arns:
        yield f"fireyard:cluster.adminArns: add {deployer}, which is deploying this stack."
    yield from check_sign_in(account.region, account.admin_arns)


def _check_removed_groups(config: StackConfig) -> Iterator[str]:
    """Report hosts of removed groups. Deleting a group would terminate them with no drain."""

    def hosts_of(groups: Iterable[str]) -> set[str]:
        return set(
            aws.ec2.get_instances(
                instance_tags={"fireyard-stack": pulumi.get_stack()},
                filters=[{"name": "tag:Name", "values": list(map(host_name_tag, groups))}],
            ).ids
        )

    # The remaining groups are listed twice, to exclude a host that starts or stops meanwhile.
    kept = hosts_of(config.host_groups)
    if orphans := sorted(hosts_of(["*"]) - kept - hosts_of(config.host_groups)):
        yield (
            f"fireyard:hostGroups: a removed group still has the hosts {', '.join(orphans)}, whose "
            "sandboxes would be lost. Put the group back with minSize and maxSize 0, run "
            "`pulumi up`, and remove the group when `fireyard fleet status` shows it empty."
        )


def _check_egress(config: StackConfig, account: Account) -> Iterator[str]:
    for opened in config.egress.open_cidrs:
        for internal in (*map(IPv4Network, account.vpc_cidrs), SERVICE_CIDR):
            if opened.subnet_of(internal):
                yield (
                    f"fireyard:egress.openCidrs: {opened} is within the platform's own {internal}, "
                    "which no sandbox may reach. Put that service in a peered VPC."
                )


def _check_avoided_zones(config: StackConfig, account: Account) -> Iterator[str]:
    key, avoided = "fireyard:network.avoidZones", set(config.network.avoid_zones)
    for zone in sorted(avoided - set(account.zones)):
        yield f"{key}: {zone} is not one of the stack's {', '.join(account.zones)}."
    for name, group in config.host_groups.items():
        machine = account.instance_specs.get(group.instance_type)
        if machine and avoided >= set(machine.zones):
            yield f"{key}: no other zone offers {machine.name}. Change the type of group {name}."


def _check_instance_types(config: StackConfig, account: Account) -> Iterator[str]:
    zones = ", ".join(account.zones)
    if BUILDER_INSTANCE_TYPE not in account.instance_specs:
        yield (
            f"aws:region: images are built on {BUILDER_INSTANCE_TYPE}, which is not offered in "
            f"{zones}. Choose other zones or another region."
        )
    for key, name in _instance_types(config).items():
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


def _check_quotas(config: StackConfig, account: Account) -> Iterator[str]:
    """Report each vCPU quota too low for the largest fleet, a roll and two image builds."""
    control_nodes = config.control.nodes + _CONTROL_SURGE_PER_ZONE * len(account.zones)
    counts = [
        (BUILDER_INSTANCE_TYPE, 2, False),
        (config.control.instance_type, control_nodes, False),
    ]
    counts += [
        (it.instance_type, it.max_size_with_surge, it.spot) for it in config.host_groups.values()
    ]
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
