"""Look-ups and checks of the zones, the VPC and the DNS zones that a stack uses."""

from collections.abc import Iterator
from ipaddress import IPv4Network

import pulumi_aws as aws

from infra.aws.account import Account
from infra.config.aws import AwsConfig
from infra.config.aws_network import SERVICE_CIDR, ExistingVpc, NetworkConfig
from infra.config.reader import ConfigError

# EKS does not support these zones.
_UNSUPPORTED_ZONE_IDS = ("use1-az3", "usw1-az2", "cac1-az3")
_ELASTIC_IP_QUOTA = "L-0263D0A3"
# For EKS, the load balancer, the database, the scraper, and a few nodes with their pods.
_MIN_FREE_ADDRESSES = 64


def find_zones(config: NetworkConfig) -> tuple[str, ...]:
    """Return the stack's zones, or raise ConfigError."""
    return _zones_of(config.existing) if config.existing else _choose_zones(config.zones)


def find_cidrs(config: NetworkConfig) -> tuple[str, ...]:
    """Return the VPC's address ranges, or raise ConfigError."""
    return _cidrs_of(config.existing) if config.existing else (str(config.cidr),)


def check_network(config: AwsConfig, account: Account, is_new: bool) -> Iterator[str]:
    """Report what would make the network, a certificate or the first sign-in fail."""
    yield from _check_egress(config, account)
    yield from _check_hosted_zones(config)
    for zone in sorted(set(config.network.avoid_zones) - set(account.zones)):
        zones = ", ".join(account.zones)
        yield f"fireyard:network.avoidZones: {zone} is not one of the stack's {zones}."
    if not is_new:
        return
    if config.network.existing:
        yield from _check_existing_vpc(config.network.existing)
        return
    yield from _check_elastic_ips(config, account)
    if config.cluster.private:
        yield (
            "fireyard:cluster.private: this machine cannot reach a private API in a VPC that does "
            "not exist yet. Use network.existing, or deploy with cluster.allowedCidrs first."
        )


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


def _check_egress(config: AwsConfig, account: Account) -> Iterator[str]:
    for opened in config.egress.open_cidrs:
        for internal in (*map(IPv4Network, account.vpc_cidrs), SERVICE_CIDR):
            if opened.subnet_of(internal):
                yield (
                    f"fireyard:egress.openCidrs: {opened} is within the platform's own {internal}, "
                    "which no sandbox may reach. Put that service in a peered VPC."
                )


def _check_hosted_zones(config: AwsConfig) -> Iterator[str]:
    for key, section in (("api", config.api), ("ports", config.ports)):
        zone_id = section.hosted_zone_id if section and not section.certificate_arn else None
        if zone_id and aws.route53.get_zone(zone_id=zone_id).private_zone:
            yield (
                f"fireyard:{key}.hostedZoneId: the zone is private, and ACM validates a "
                f"certificate only through public DNS. Set {key}.certificateArn as well."
            )


def _check_existing_vpc(existing: ExistingVpc) -> Iterator[str]:
    vpc = aws.ec2.get_vpc(id=existing.vpc_id)
    if not (vpc.enable_dns_support and vpc.enable_dns_hostnames):
        yield (
            "fireyard:network.existing.vpcId: nodes cannot join EKS in this VPC. "
            "Turn on its enableDnsSupport and enableDnsHostnames attributes."
        )
    key = "fireyard:network.existing.privateSubnetIds"
    for subnet_id in existing.private_subnet_ids:
        subnet = aws.ec2.get_subnet(id=subnet_id)
        if subnet.availability_zone_id in _UNSUPPORTED_ZONE_IDS:
            yield f"{key}: {subnet_id} is in {subnet.availability_zone_id}, which has no EKS."
        if (free := subnet.available_ip_address_count) < _MIN_FREE_ADDRESSES:
            yield f"{key}: {subnet_id} has {free} free addresses, and needs {_MIN_FREE_ADDRESSES}."
        if not _has_route_out(existing.vpc_id, subnet_id):
            yield f"{key}: {subnet_id} has no route to 0.0.0.0/0 through NAT or a transit gateway."


def _has_route_out(vpc_id: str, subnet_id: str) -> bool:
    def tables(name: str, value: str) -> list[str]:
        filters: list[aws.ec2.GetRouteTablesFilterArgsDict] = [{"name": name, "values": [value]}]
        return list(aws.ec2.get_route_tables(vpc_id=vpc_id, filters=filters).ids)

    found = tables("association.subnet-id", subnet_id) or tables("association.main", "true")
    # Nodes have no public address, so an internet gateway is no way out. A shared VPC's tables
    # can be invisible, which proves nothing.
    return not found or any(
        route.cidr_block == "0.0.0.0/0" and not (route.gateway_id or "").startswith("igw-")
        for route in aws.ec2.get_route_table(route_table_id=found[0]).routes
    )


def _check_elastic_ips(config: AwsConfig, account: Account) -> Iterator[str]:
    if aws.ec2.get_vpcs(tags={"Name": account.name}).ids:
        return  # An earlier run has taken this stack's addresses.
    # The list of addresses includes those of load balancers, which do not count against the quota.
    balancers = aws.ec2.get_network_interfaces(
        filters=[
            {"name": "requester-id", "values": ["amazon-elb"]},
            {"name": "association.public-ip", "values": ["*"]},
        ]
    )
    in_use = len(aws.ec2.get_eips().allocation_ids) - len(balancers.ids)
    needed = in_use + (len(account.zones) if config.production else 1)
    quota = aws.servicequotas.get_service_quota(service_code="ec2", quota_code=_ELASTIC_IP_QUOTA)
    if quota.value < needed:
        yield (
            f"aws:region: with this stack's NAT gateways the region needs {needed} Elastic IPs, "
            f"and the quota is {quota.value:g}. Run: "
            "aws service-quotas request-service-quota-increase "
            f"--region {account.region} --service-code ec2 --quota-code {_ELASTIC_IP_QUOTA} "
            f"--desired-value {needed}"
        )
