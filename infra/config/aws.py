"""The schema of a stack's settings. docs/reference/stack-settings.md describes each setting."""

import json
import re
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Self
from urllib.parse import urlsplit

from cryptography import x509
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    DirectoryPath,
    Field,
    FilePath,
    SecretStr,
    StringConstraints,
    TypeAdapter,
    model_validator,
)
from pydantic.alias_generators import to_camel

from fireyard.gateway.settings import ClosedEntry, OpenRange
from fireyard.model import limits
from fireyard.model.builds import Registry
from fireyard.model.fields import Environment, Label, Name, ShellText, TemplateReference
from fireyard.model.images import ImageReference
from fireyard.model.network import Entries, Mode
from fireyard.model.pools import DEFAULT_POOLS, PoolSchedule, PoolSpec, PoolSpecs
from fireyard.model.sandboxes import DiskMib, MemoryMib, Vcpus
from fireyard.planning.policy import ScalingPolicy
from fireyard.serving.settings import Settings
from infra.paths import ROOT

# Fixed, rather than left to EKS, because each host's user data must contain the range.
SERVICE_CIDR = IPv4Network("172.20.0.0/16")

_MAX_TEMPLATES = 32
# The only retention periods that CloudWatch accepts.
_LOG_DAYS = (1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 3653)

InstanceType = Annotated[str, Field(pattern=r"^[a-z0-9-]+\.[a-z0-9-]+$")]
SubnetIds = list[Annotated[str, Field(pattern=r"^subnet-[0-9a-f]+$")]]
Cidrs = Annotated[list[IPv4Network], Field(min_length=1, max_length=40)]
GroupName = Annotated[str, Field(pattern=r"^[a-z]([a-z0-9-]{0,18}[a-z0-9])?$")]
ZoneId = Annotated[str, Field(pattern=r"^Z[A-Z0-9]+$")]
CertificateArn = Annotated[str, Field(pattern=r"^arn:[a-z-]+:acm:.+")]
_RESERVATION_ID = r"cr-[0-9a-f]+"
_RESERVATION_GROUP = r"arn:[a-z-]+:resource-groups:[a-z0-9-]+:\d{12}:group/.+"
Domain = Annotated[
    str,
    StringConstraints(
        to_lower=True, max_length=64, pattern=r"^([A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z0-9-]+$"
    ),
]


def _check_certificates(text: str) -> str:
    try:
        x509.load_pem_x509_certificates(text.encode())
    except ValueError:
        raise ValueError("give one or more certificates in PEM") from None
    return text


def _check_reservation(text: str) -> str:
    if not re.fullmatch(f"{_RESERVATION_ID}|{_RESERVATION_GROUP}", text):
        raise ValueError("give a reservation's id (cr-...), or a resource group's ARN")
    return text


def _check_destination(text: str) -> str:
    if not re.fullmatch(r"https://[A-Za-z0-9][!-~]*|[\w.+'-]+@[\w-]+(\.[\w-]+)+", text, re.ASCII):
        raise ValueError("give an https:// URL or an email address")
    return text


def _check_collector(text: str) -> str:
    found = re.fullmatch(
        r"https?://[A-Za-z0-9][A-Za-z0-9.-]*(:([0-9]+))?(/[\w./-]*)?", text, re.ASCII
    )
    if not found or not 1 <= int(found[2] or 1) <= 65_535:
        raise ValueError("give a URL such as http://collector.example:4318, with no login or query")
    return text


def _check_log_days(days: int) -> int:
    if days not in _LOG_DAYS:
        raise ValueError(f"give one of {', '.join(map(str, _LOG_DAYS))}")
    return days


# Pulumi runs the program in infra/, so a relative path cannot be left to the working directory.
_FROM_ROOT = BeforeValidator(lambda path: ROOT / path if isinstance(path, str) else path)
Destination = Annotated[str, Field(max_length=2000), AfterValidator(_check_destination)]
Collector = Annotated[str, Field(max_length=2000), AfterValidator(_check_collector)]


class Section(BaseModel):
    """The base of every group of settings: keys are in camel case, and unknown keys are errors."""

    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, str_strip_whitespace=True
    )


class ExistingVpc(Section):
    """`network.existing`: a VPC to use instead of creating one."""

    vpc_id: Annotated[str, Field(pattern=r"^vpc-[0-9a-f]+$")]
    private_subnet_ids: Annotated[SubnetIds, Field(min_length=2, max_length=6)]
    public_subnet_ids: Annotated[SubnetIds, Field(max_length=6)] = []


class NetworkConfig(Section):
    """`network`: the VPC's address range and availability zones."""

    cidr: IPv4Network = IPv4Network("10.64.0.0/16")
    zones: Annotated[list[str], Field(min_length=3, max_length=3)] | None = None
    existing: ExistingVpc | None = None
    avoid_zones: Annotated[list[str], Field(max_length=5)] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.existing and self.model_fields_set & {"cidr", "zones"}:
            raise ValueError("an existing VPC has its own cidr and zones; remove them")
        if not 16 <= self.cidr.prefixlen <= 20 or self.cidr.overlaps(SERVICE_CIDR):
            raise ValueError(f"cidr must be a /16 to /20 that does not overlap {SERVICE_CIDR}")
        if self.zones and len(set(self.zones)) != len(self.zones):
            raise ValueError("zones must name three different zones")
        return self


class ClusterConfig(Section):
    """`cluster`: who may use the Kubernetes API, and from which addresses."""

    admin_arns: list[Annotated[str, Field(pattern=r"^arn:[a-z-]+:iam::\d{12}:(role|user)/.+")]] = []
    allowed_cidrs: Cidrs = [IPv4Network("0.0.0.0/0")]


class HostGroupConfig(Section):
    """One entry of `hostGroups`: an Auto Scaling group of identical hosts."""

    instance_type: InstanceType = "m6id.metal"
    min_size: Annotated[int, Field(ge=0, le=1000)] = 1
    max_size: Annotated[int, Field(ge=0, le=1000)] = 2
    surge: Annotated[int, Field(ge=1, le=100)] = 1
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    data_volume_gib: Annotated[int, Field(ge=100, le=16_384)] = 1000
    capacity_reservation: Annotated[str, AfterValidator(_check_reservation)] | None = None
    spot: bool = False

    @property
    def max_size_with_surge(self) -> int:
        """Return the most hosts that the group can have, including the extra hosts of a roll."""
        return self.max_size + self.surge

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_size > self.max_size:
            raise ValueError(f"minSize ({self.min_size}) is above maxSize ({self.max_size})")
        if self.spot and self.capacity_reservation:
            raise ValueError("Spot hosts cannot use a capacityReservation; remove one of the two")
        return self


class AutoscalingConfig(ScalingPolicy, Section):
    """`autoscaling`: the control plane's scaling policy, with keys in camel case."""


# Unlike the API, the pool models accept quoted numbers, which `pulumi config set` may write.
class ScheduleConfig(PoolSchedule, Section):
    """One entry of a pool's `schedules`: the API's model, with keys in camel case."""

    model_config = ConfigDict(strict=False)


_Schedules = Annotated[list[ScheduleConfig], Field(max_length=limits.POOL_SCHEDULES)]


class PoolConfig(PoolSpec, Section):
    """One entry of `pools`: the API's model, with keys in camel case."""

    model_config = ConfigDict(strict=False)

    schedules: _Schedules = []  # type: ignore[assignment]


Pools = Annotated[dict[str, PoolConfig], AfterValidator(TypeAdapter(PoolSpecs).validate_python)]


class TemplateConfig(Section):
    """One entry of `templates`. Paths are relative to the folder of Pulumi.yaml."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    image: ImageReference | None = None
    parent: TemplateReference | None = None
    recipe: Name | None = None
    dockerfile: Annotated[FilePath, _FROM_ROOT] | None = None
    context: Annotated[DirectoryPath, _FROM_ROOT] | None = None
    args: Environment = {}
    target: Label | None = None
    run: Annotated[list[ShellText], Field(max_length=limits.BUILD_INSTRUCTIONS)] = []
    start: ShellText | None = None
    ready: ShellText | None = None
    ready_port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    ready_seconds: Annotated[int, Field(ge=1, le=limits.READY_SECONDS)] | None = None
    vcpus: Vcpus | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    network: Mode | None = None
    allow: Entries = []
    login: Annotated[str, Field(min_length=1, max_length=500)] | None = None
    password: SecretStr | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.image, self.parent, self.recipe, self.dockerfile))) != 1:
            raise ValueError("give exactly one of image, parent, recipe and dockerfile")
        if bool(self.login) != bool(self.password):
            raise ValueError("login and password go together; set both or neither")
        return self


class ControlConfig(Section):
    """`control`: the control plane's nodes and number of replicas."""

    instance_type: InstanceType = "m7i.large"
    nodes: Annotated[int, Field(ge=2, le=20)] = 2
    min_replicas: Annotated[int, Field(ge=2, le=50)] = 2
    max_replicas: Annotated[int, Field(ge=2, le=50)] = 6

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("minReplicas is above maxReplicas; lower it, or raise maxReplicas")
        return self


class DatabaseConfig(Section):
    """`database`: the size of the RDS instance."""

    instance_class: Annotated[str, Field(pattern=r"^db\.[a-z0-9]+\.[a-z0-9]+$")] = "db.m7g.large"
    storage_gib: Annotated[int, Field(ge=20, le=16_384)] = 50


class ApiConfig(Section):
    """`api`: the API's domain and certificate, and who may connect."""

    domain: Domain | None = None
    hosted_zone_id: ZoneId | None = None
    certificate_arn: CertificateArn | None = None
    internal: bool = False
    allowed_cidrs: Cidrs | None = None

    @property
    def is_public(self) -> bool:
        """Return whether the load balancer faces the internet."""
        return self.domain is not None and not self.internal

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.domain) != bool(self.hosted_zone_id or self.certificate_arn):
            raise ValueError("domain goes with hostedZoneId or certificateArn; set both or neither")
        return self


class PortsConfig(Section):
    """`ports`: the domain under which sandboxes' exposed ports are served."""

    domain: Annotated[Domain, Field(max_length=62)]
    hosted_zone_id: ZoneId | None = None
    certificate_arn: CertificateArn | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.hosted_zone_id or self.certificate_arn):
            raise ValueError("domain needs a hostedZoneId or a certificateArn")
        return self


class EgressConfig(Section):
    """`egress`: what sandboxes may reach, and the resolvers and CAs that the gateway uses."""

    open_cidrs: Annotated[list[OpenRange], Field(max_length=40)] = []
    closed: Annotated[list[ClosedEntry], Field(max_length=100)] = []
    public_nameservers: Annotated[list[IPv4Address], Field(max_length=4)] = [
        IPv4Address("1.1.1.1"),
        IPv4Address("8.8.8.8"),
    ]
    ca_certificates: Annotated[str, AfterValidator(_check_certificates)] | None = None


class ReleaseConfig(Section):
    """`release`: images to use instead of building them, and the accounts to share images with."""

    host_ami: Annotated[str, Field(pattern=r"^ami-[0-9a-f]+$")] | None = None
    image: Annotated[str, Field(pattern=r"^[\w./-]+@sha256:[0-9a-f]{64}$")] | None = None
    share_with_accounts: list[Annotated[str, Field(pattern=r"^\d{12}$")]] = []


class MonitoringConfig(Section):
    """`monitoring`: where alerts and traces go, and how long metrics and logs are kept."""

    page_to: Annotated[list[Destination], Field(max_length=10)] = []
    ticket_to: Annotated[list[Destination], Field(max_length=10)] = []
    metrics_days: Annotated[int, Field(ge=1, le=1095)] = 150
    log_days: Annotated[int, AfterValidator(_check_log_days)] = 30
    otlp_endpoint: Collector | None = None
    ship_logs: bool = True
    grafana: bool = True

    @property
    def otlp_port(self) -> int | None:
        """Return the TCP port of the trace collector, or None if there is no collector."""
        if self.otlp_endpoint is None:
            return None
        url = urlsplit(self.otlp_endpoint)
        return url.port or (443 if url.scheme == "https" else 80)


class StackConfig(Section):
    """All the settings in a stack's `fireyard:` namespace."""

    production: bool = False
    network: NetworkConfig = NetworkConfig()
    cluster: ClusterConfig = ClusterConfig()
    host_groups: dict[GroupName, HostGroupConfig] = {"main": HostGroupConfig()}
    memory_overcommit: Annotated[float, Field(ge=1, le=4)] = 1.0
    autoscaling: AutoscalingConfig = AutoscalingConfig()
    pools: Pools | None = None
    templates: Annotated[dict[Name, TemplateConfig], Field(max_length=_MAX_TEMPLATES)] = {}
    private_registries: Annotated[list[Registry], Field(max_length=40)] = []
    control: ControlConfig = ControlConfig()
    database: DatabaseConfig = DatabaseConfig()
    api: ApiConfig = ApiConfig()
    ports: PortsConfig | None = None
    egress: EgressConfig = EgressConfig()
    release: ReleaseConfig = ReleaseConfig()
    monitoring: MonitoringConfig = MonitoringConfig()
    smoke_url: Annotated[str, Field(pattern=r"^(https://[!-~]+|none)$", max_length=2000)] = (
        "https://checkip.amazonaws.com/"
    )
    tuning: dict[str, int | float] = {}

    @property
    def backup_days(self) -> int:
        """Return the number of days for which RDS keeps backups."""
        return 14 if self.production else 1

    @property
    def min_object_retention_seconds(self) -> int:
        """Return how long to keep an unreferenced object: a backup's life, and a day to restore."""
        return (self.backup_days + 1) * 24 * 3600

    @property
    def pools_json(self) -> str | None:
        """Return the value of FIREYARD_POOLS, or None if the stack does not set `pools`."""
        if self.pools is None:
            return None
        pools = {name: pool.model_dump(exclude_unset=True) for name, pool in self.pools.items()}
        return json.dumps(pools, sort_keys=True)

    @property
    def keeps_default_vm_warm(self) -> bool:
        """Return whether some pool always has standby VMs of the default template and size."""
        pools = DEFAULT_POOLS if self.pools is None else self.pools
        source_fields = {"template", "checkpoint", "vcpus", "memory_mib", "disk_mib"}
        return any(
            pool.min_size and not pool.model_dump(include=source_fields, exclude_defaults=True)
            for pool in pools.values()
        )

    def tuning_for(self, component: type[Settings]) -> dict[str, str]:
        """Return the entries of `tuning` that a component reads, as environment variables."""
        return {
            f"FIREYARD_{name.upper()}": str(self.tuning[to_camel(name)])
            for name in component.model_fields
            if to_camel(name) in self.tuning
        }
