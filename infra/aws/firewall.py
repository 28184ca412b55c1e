"""Security groups and their rules."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import pulumi
import pulumi_aws as aws

from infra.component import Component


@dataclass(frozen=True)
class Firewall:
    """A security group, to which rules can be added."""

    _owner: Component
    _name: str
    id: pulumi.Input[str]

    @classmethod
    def create(cls, owner: Component, name: str, vpc_id: pulumi.Input[str]) -> Self:
        """Declare a security group that allows no traffic, in or out, until a rule is added."""
        group = aws.ec2.SecurityGroup(
            f"fireyard-{name}", vpc_id=vpc_id, description=f"Fireyard {name}", opts=owner.child()
        )
        return cls(owner, name, group.id)

    def allow_from_cidrs(self, cidrs: Iterable[object], port: int) -> list[pulumi.Resource]:
        """Allow TCP connections to `port` from each address range, and return the rules."""
        return [
            aws.vpc.SecurityGroupIngressRule(
                f"{self._name}-from-{cidr}",
                security_group_id=self.id,
                cidr_ipv4=cidr,
                ip_protocol="tcp",
                from_port=port,
                to_port=port,
                opts=self._owner.child(),
            )
            for cidr in map(str, cidrs)
        ]

    def allow_from(self, other: "Firewall", port: int, owner: Component, suffix: str = "") -> None:
        """Allow TCP connections from `other` to `port`. The two rules are children of `owner`."""
        for rule, name, group, peer in (
            (aws.vpc.SecurityGroupIngressRule, f"{self._name}-from-{other._name}", self, other),
            (aws.vpc.SecurityGroupEgressRule, f"{other._name}-to-{self._name}", other, self),
        ):
            rule(
                name + suffix,
                security_group_id=group.id,
                referenced_security_group_id=peer.id,
                ip_protocol="tcp",
                from_port=port,
                to_port=port,
                opts=owner.child(),
            )

    def allow_out_to_anywhere(self, ports: Iterable[int]) -> list[pulumi.Resource]:
        """Allow outbound TCP connections to these ports, and return the rules."""
        return [
            aws.vpc.SecurityGroupEgressRule(
                f"{self._name}-to-{port}",
                security_group_id=self.id,
                cidr_ipv4="0.0.0.0/0",
                ip_protocol="tcp",
                from_port=port,
                to_port=port,
                opts=self._owner.child(),
            )
            for port in ports
        ]
