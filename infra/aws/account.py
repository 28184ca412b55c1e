"""The facts about an AWS account, region and deployment that the components need."""

from dataclasses import dataclass

from infra.component import Scope
from infra.config.aws import IamConfig, KeysConfig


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


@dataclass(frozen=True, kw_only=True)
class Account:
    """What `infra.aws.preflight.inspect_account` found, and the account's rules for resources."""

    scope: Scope
    id: str
    partition: str
    region: str
    admin_arns: tuple[str, ...]
    zones: tuple[str, ...]
    vpc_cidrs: tuple[str, ...]
    instance_specs: dict[str, InstanceSpec]
    iam: IamConfig
    keys: KeysConfig
    tags: dict[str, str]
    """The tags for instances and volumes, which `aws:defaultTags` does not reach."""
    database_cas: str
    """The CA certificates that the database's certificate must chain to, in PEM."""

    @property
    def name(self) -> str:
        """Return the name of the deployment's cluster, which also starts its other names."""
        return f"fireyard-{self.scope.name}"

    def zones_offering(self, instance_types: list[str]) -> list[str]:
        """Return the stack's zones that offer at least one of these types."""
        specs = [self.instance_specs[name] for name in instance_types]
        return [zone for zone in self.zones if any(zone in spec.zones for spec in specs)]

    def host_name_tag(self, group: str) -> str:
        """Return the Name tag of a host group's instances."""
        return f"{self.name}-{group}"
