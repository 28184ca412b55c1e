"""The settings of an AWS stack. docs/reference/stack-settings.md describes each setting."""

from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fireyard.planning.policy import ScalingPolicy
from infra.config.aws_network import ApiConfig, ClusterConfig, NetworkConfig, PortsConfig
from infra.config.builds import BakeConfig
from infra.config.platform import EgressConfig, MonitoringConfig, PlatformConfig, SmokeUrl
from infra.config.section import (
    BucketName,
    Certificates,
    GroupName,
    HostName,
    PinnedImage,
    Port,
    Section,
    SqlName,
    matching,
)

# The only retention periods that CloudWatch accepts.
_LOG_DAYS = (1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 3653)
_WEEKLY_TIME = r"(mon|tue|wed|thu|fri|sat|sun):([01]\d|2[0-3]):[0-5]\d"


def _check_log_days(days: int) -> int:
    if days not in _LOG_DAYS:
        raise ValueError(f"give one of {', '.join(map(str, _LOG_DAYS))}")
    return days


InstanceType = Annotated[str, Field(pattern=r"^[a-z0-9-]+\.[a-z0-9-]+$")]
AmiId = Annotated[str, Field(pattern=r"^ami-[0-9a-f]+$")]
KeyArn = Annotated[
    str, matching(r"arn:[a-z-]+:kms:[a-z0-9-]+:\d{12}:key/[\w-]+", "a KMS key's ARN, not an alias")
]
_Reservation = Annotated[
    str,
    matching(
        r"cr-[0-9a-f]+|arn:[a-z-]+:resource-groups:[a-z0-9-]+:\d{12}:group/.+",
        "a reservation's id (cr-...), or a resource group's ARN",
    ),
]
_Destination = Annotated[
    str,
    Field(max_length=2000),
    matching(
        r"https://[A-Za-z0-9][!-~]*|[\w.+'-]+@[\w-]+(\.[\w-]+)+",
        "an https:// URL or an email address",
    ),
]


class HostGroupConfig(Section):
    """One entry of `hostGroups`: an Auto Scaling group of hosts of one size."""

    instance_type: InstanceType = "m6id.metal"
    other_instance_types: Annotated[list[InstanceType], Field(max_length=19)] = []
    min_size: Annotated[int, Field(ge=0, le=1000)] = 1
    max_size: Annotated[int, Field(ge=0, le=1000)] = 2
    surge: Annotated[int, Field(ge=1, le=100)] = 1
    priority: Annotated[int, Field(ge=-1000, le=1000)] = 0
    data_volume_gib: Annotated[int, Field(ge=100, le=16_384)] = 1000
    data_volume_iops: Annotated[int, Field(ge=3000, le=80_000)] = 16_000
    data_volume_mib_per_second: Annotated[int, Field(ge=125, le=2000)] = 1000
    capacity_reservation: _Reservation | None = None
    spot: bool = False

    @property
    def instance_types(self) -> list[str]:
        """Return every type that the group may launch, in order of preference."""
        return list(dict.fromkeys([self.instance_type, *self.other_instance_types]))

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
        if (
            not 4 * self.data_volume_mib_per_second
            <= self.data_volume_iops
            <= 500 * self.data_volume_gib
        ):
            raise ValueError(
                "gp3 needs dataVolumeIops to be at least 4 times dataVolumeMibPerSecond, and at "
                "most 500 times dataVolumeGib"
            )
        return self


class AutoscalingConfig(ScalingPolicy, Section):
    """`autoscaling`: the control plane's scaling policy, with keys in camel case."""


class ControlConfig(Section):
    """`control`: the control plane's nodes and number of replicas."""

    instance_type: InstanceType = "m7i.large"
    nodes: Annotated[int, Field(ge=1, le=20)] = 2
    min_replicas: Annotated[int, Field(ge=1, le=50)] = 2
    max_replicas: Annotated[int, Field(ge=1, le=50)] = 6

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("minReplicas is above maxReplicas; lower it, or raise maxReplicas")
        return self


class ExistingDatabase(Section):
    """`database.existing`: a PostgreSQL database to use instead of creating an RDS instance."""

    host: HostName
    port: Port = 5432
    name: SqlName
    user: SqlName
    secret_arn: Annotated[
        str, matching(r"arn:[a-z-]+:secretsmanager:[!-~]{1,600}", "a Secrets Manager secret's ARN")
    ]
    secret_key_arn: KeyArn | None = None
    security_group_id: Annotated[str, Field(pattern=r"^sg-[0-9a-f]+$")] | None = None


class DatabaseConfig(Section):
    """`database`: the stack's RDS instance, or an existing database."""

    instance_class: Annotated[str, Field(pattern=r"^db\.[a-z0-9]+\.[a-z0-9]+$")] = "db.m7g.large"
    storage_gib: Annotated[int, Field(ge=20, le=16_384)] = 50
    maintenance_window: Annotated[
        str, matching(f"{_WEEKLY_TIME}-{_WEEKLY_TIME}", "a weekly period in UTC")
    ] = "sun:04:00-sun:05:00"
    existing: ExistingDatabase | None = None
    ca_certificates: Certificates | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.existing and self.model_fields_set - {"existing", "ca_certificates"}:
            raise ValueError("an existing database has its own size and maintenance; remove them")
        return self


class ExistingBucket(Section):
    """`bucket.existing`: an S3 bucket to use instead of creating one."""

    name: BucketName
    key_arn: KeyArn | None = None


class BucketConfig(Section):
    """`bucket`: the stack's bucket for snapshots, templates and volumes, or an existing bucket."""

    version_days: Annotated[int, Field(ge=1, le=3650)] = 7
    existing: ExistingBucket | None = None


class KeysConfig(Section):
    """`keys`: the customer's own KMS keys."""

    data_arn: KeyArn | None = None
    ebs_arn: KeyArn | None = None
    logs_arn: KeyArn | None = None


class IamConfig(Section):
    """`iam`: the rules of a governed account for the roles that the stack creates."""

    permissions_boundary: (
        Annotated[
            str, matching(r"arn:[a-z-]+:iam::(\d{12}|aws):policy/[!-~]{1,600}", "a policy's ARN")
        ]
        | None
    ) = None
    role_path: Annotated[str, matching(r"/([\w+=,.@-]{1,60}/){0,8}", "a path between slashes")] = (
        "/"
    )


class AwsEgressConfig(EgressConfig):
    """`egress` on AWS, where the VPC's resolver hides public addresses and S3 can be private."""

    public_nameservers: Annotated[list[IPv4Address], Field(max_length=4)] = [
        IPv4Address("1.1.1.1"),
        IPv4Address("8.8.8.8"),
    ]
    allow_gateway_endpoints: bool | None = None


class AwsBakeConfig(BakeConfig):
    """`bakes` on AWS, which also bakes the hosts' AMI."""

    parent_ami: AmiId | None = None


class ReleaseConfig(Section):
    """`release`: images to use instead of building them, and what becomes of built images."""

    host_ami: AmiId | None = None
    image: PinnedImage | None = None
    share_with_accounts: list[Annotated[str, Field(pattern=r"^\d{12}$")]] = []
    keep_images: Annotated[int, Field(ge=2, le=1000)] = 10
    keep_image_days: Annotated[int, Field(ge=2, le=3650)] = 90


class AwsMonitoringConfig(MonitoringConfig):
    """`monitoring` on AWS: where alerts go, and how long metrics and logs are kept."""

    managed: bool = True
    page_to: Annotated[list[_Destination], Field(max_length=10)] = []
    ticket_to: Annotated[list[_Destination], Field(max_length=10)] = []
    metrics_days: Annotated[int, Field(ge=1, le=1095)] = 150
    log_days: Annotated[int, AfterValidator(_check_log_days)] = 30
    ship_logs: bool = True
    grafana: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ticket_to and not self.managed:
            raise ValueError("only the managed Prometheus sends tickets; remove ticketTo")
        return self


class AwsConfig(PlatformConfig):
    """All the settings in the `fireyard:` namespace of an AWS stack."""

    target: Literal["aws"] = "aws"
    production: bool = False
    network: NetworkConfig = NetworkConfig()
    cluster: ClusterConfig = ClusterConfig()
    host_groups: Annotated[dict[GroupName, HostGroupConfig], Field(max_length=20)] = {
        "main": HostGroupConfig()
    }
    autoscaling: AutoscalingConfig = AutoscalingConfig()
    control: ControlConfig = ControlConfig()
    database: DatabaseConfig = DatabaseConfig()
    bucket: BucketConfig = BucketConfig()
    keys: KeysConfig = KeysConfig()
    iam: IamConfig = IamConfig()
    api: ApiConfig = ApiConfig()
    ports: PortsConfig | None = None
    egress: AwsEgressConfig = AwsEgressConfig()
    bakes: AwsBakeConfig = AwsBakeConfig()
    release: ReleaseConfig = ReleaseConfig()
    monitoring: AwsMonitoringConfig = AwsMonitoringConfig()
    smoke_url: SmokeUrl = "https://checkip.amazonaws.com/"

    @property
    def backup_days(self) -> int:
        """Return the number of days for which RDS keeps backups."""
        return 14 if self.production else 1

    @property
    def min_object_retention_seconds(self) -> int:
        """Return how long to keep an unreferenced object: a backup's life, and a day to restore."""
        return (self.backup_days + 1) * 24 * 3600

    @property
    def closes_gateway_endpoints(self) -> bool:
        """Return whether sandboxes are kept away from the region's S3 and DynamoDB."""
        is_allowed = self.egress.allow_gateway_endpoints
        return self.network.existing is not None if is_allowed is None else not is_allowed

    @property
    def expires_images(self) -> bool:
        """Return whether old images are deleted. Another account's use of them is not visible."""
        return not self.release.share_with_accounts

    def find_conflicts(self) -> Iterator[tuple[str, str]]:
        """Yield a key and a message for each setting that is wrong because of other settings."""
        yield from super().find_conflicts()
        if not any(group.max_size for group in self.host_groups.values()):
            yield "hostGroups", "give one group a maxSize of 1 or more, to run sandboxes."
        if self.ports and f".{self.api.domain}".endswith(f".{self.ports.domain}"):
            yield (
                "ports.domain",
                (
                    "every name under this domain is routed to sandboxes, including api.domain. "
                    "Give ports a domain of their own."
                ),
            )
        minimum = self.min_object_retention_seconds
        if self.tuning.get("objectRetentionSeconds", minimum) < minimum:
            yield (
                "tuning.objectRetentionSeconds",
                (
                    f"it must be at least {minimum}, or a database backup could refer to snapshots "
                    "that have been deleted."
                ),
            )
        existing = self.network.existing
        if existing and self.api.is_public and len(existing.public_subnet_ids) < 2:
            yield (
                "network.existing.publicSubnetIds",
                ("a public API needs two subnets. Add them, or set api.internal."),
            )
        if not self.cluster.release.startswith(f"{self.cluster.version}."):
            yield (
                "cluster.nodeRelease",
                (
                    f"{self.cluster.release} is not for Kubernetes {self.cluster.version}. "
                    "Choose a release of awslabs/amazon-eks-ami."
                ),
            )
        if self.production:
            yield from self._find_production_gaps()

    def _find_production_gaps(self) -> Iterator[tuple[str, str]]:
        allowed = self.cluster.allowed_cidrs or [IPv4Network("0.0.0.0/0")]
        if not self.cluster.private and min(cidr.prefixlen for cidr in allowed) < 8:
            yield (
                "cluster.allowedCidrs",
                (
                    "production may not open the Kubernetes API to the internet. List the "
                    "operators' ranges, each a /8 or smaller, or set cluster.private."
                ),
            )
        if not self.cluster.admin_arns:
            yield (
                "cluster.adminArns",
                ("production needs named administrators, including the role that deploys."),
            )
        if not self.monitoring.page_to:
            yield (
                "monitoring.pageTo",
                ("production must page somebody. Set a URL with `pulumi config set --secret`."),
            )
        if min(self.control.nodes, self.control.min_replicas) < 2:
            yield "control", "production needs at least 2 nodes and 2 minReplicas."
