"""The VPC and its subnets."""

import pulumi
import pulumi_aws as aws

from infra.aws.account import Account
from infra.aws.firewall import Firewall
from infra.component import Component
from infra.config.aws_network import NetworkConfig


class Network(Component):
    """A new VPC with a public and a private subnet in each zone, or an existing VPC, unchanged."""

    vpc_id: pulumi.Input[str]
    private_subnets: dict[str, pulumi.Input[str]]
    """The id of the private subnet in each zone."""
    public_subnets: list[pulumi.Input[str]]

    def __init__(self, config: NetworkConfig, account: Account, is_production: bool) -> None:
        super().__init__(account.scope, "network")
        self._name = account.name
        if existing := config.existing:
            self.vpc_id = existing.vpc_id
            self.private_subnets = dict(
                zip(account.zones, existing.private_subnet_ids, strict=True)
            )
            self.public_subnets = list(existing.public_subnet_ids)
        else:
            self.vpc_id = aws.ec2.Vpc(
                "fireyard",
                cidr_block=str(config.cidr),
                enable_dns_hostnames=True,
                enable_dns_support=True,
                tags={"Name": account.name},
                opts=self.child(),
            ).id
            self._add_endpoints(account, self._add_subnets(config, account, is_production))
        self.register_outputs({})

    def private_subnets_in(self, zones: tuple[str, ...]) -> list[pulumi.Input[str]]:
        """Return the ids of the private subnets in these zones."""
        return [self.private_subnets[zone] for zone in zones]

    def _add_subnets(
        self, config: NetworkConfig, account: Account, is_production: bool
    ) -> list[pulumi.Output[str]]:
        """Declare the subnets and NAT gateways, and return the ids of the private route tables."""
        # Pods take addresses too, so the private subnets get three quarters of the range.
        *private_cidrs, last_quarter = config.cidr.subnets(prefixlen_diff=2)
        public_cidrs = list(last_quarter.subnets(prefixlen_diff=2))
        gateway = aws.ec2.InternetGateway("internet", vpc_id=self.vpc_id, opts=self.child())
        self.private_subnets, self.public_subnets = {}, []
        private_tables, nat = [], None
        for index, zone in enumerate(account.zones):
            public, _ = self._add_subnet(f"public-{zone}", zone, public_cidrs[index], gateway)
            if nat is None or is_production:  # Production must survive the loss of any one zone.
                address = aws.ec2.Eip(f"nat-{zone}", domain="vpc", opts=self.child())
                nat = aws.ec2.NatGateway(
                    zone, subnet_id=public, allocation_id=address.id, opts=self.child([gateway])
                )
            private, table = self._add_subnet(f"private-{zone}", zone, private_cidrs[index], nat)
            self.public_subnets.append(public)
            self.private_subnets[zone] = private
            private_tables.append(table)
        return private_tables

    def _add_subnet(
        self,
        name: str,
        zone: str,
        cidr: object,
        default_gateway: aws.ec2.InternetGateway | aws.ec2.NatGateway,
    ) -> tuple[pulumi.Output[str], pulumi.Output[str]]:
        subnet = aws.ec2.Subnet(
            name,
            vpc_id=self.vpc_id,
            availability_zone=zone,
            cidr_block=str(cidr),
            tags={"Name": f"{self._name}-{name}"},
            opts=self.child(),
        )
        table = aws.ec2.RouteTable(name, vpc_id=self.vpc_id, opts=self.child())
        is_nat = isinstance(default_gateway, aws.ec2.NatGateway)
        aws.ec2.Route(
            name,
            route_table_id=table.id,
            destination_cidr_block="0.0.0.0/0",
            gateway_id=None if is_nat else default_gateway.id,
            nat_gateway_id=default_gateway.id if is_nat else None,
            opts=self.child(),
        )
        aws.ec2.RouteTableAssociation(
            name, subnet_id=subnet.id, route_table_id=table.id, opts=self.child()
        )
        return subnet.id, table.id

    def _add_endpoints(self, account: Account, route_tables: list[pulumi.Output[str]]) -> None:
        """Keep templates and image layers off the NAT gateways, which charge by the byte."""
        aws.ec2.VpcEndpoint(
            "s3",
            vpc_id=self.vpc_id,
            service_name=f"com.amazonaws.{account.region}.s3",
            vpc_endpoint_type="Gateway",
            route_table_ids=route_tables,
            opts=self.child(),
        )
        firewall = Firewall.create(self, "endpoints", self.vpc_id)
        firewall.allow_from_cidrs(account.vpc_cidrs, 443)
        for service in ("ecr.api", "ecr.dkr"):
            aws.ec2.VpcEndpoint(
                service,
                vpc_id=self.vpc_id,
                service_name=f"com.amazonaws.{account.region}.{service}",
                vpc_endpoint_type="Interface",
                private_dns_enabled=True,
                subnet_ids=self.private_subnets_in(account.zones),
                security_group_ids=[firewall.id],
                opts=self.child(),
            )
