"""The settings of a stack in an existing cluster. docs/reference/kubernetes.md describes them."""

from collections.abc import Iterator
from ipaddress import IPv4Network
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from fireyard.model import limits
from fireyard.system.btrfs import MIN_DATA_DISK_GIB
from infra.config.platform import MonitoringConfig, PlatformConfig
from infra.config.section import (
    BucketName,
    Certificates,
    Domain,
    GroupName,
    HostName,
    PinnedImage,
    Port,
    Section,
    ServerUrl,
    SqlName,
    matching,
)

_MASTER_KEYS = matching(
    r"[0-9a-fA-F]{64}(\s+[0-9a-fA-F]{64}){0,15}", "the output of `openssl rand -hex 32`"
)


def _check_master_key(key: SecretStr) -> SecretStr:
    _MASTER_KEYS.func(key.get_secret_value().strip())  # type: ignore[call-arg]
    return key


_Namespace = Annotated[
    str, matching(r"[a-z0-9]([a-z0-9-]{0,48}[a-z0-9])?", "a lower-case name of up to 50 characters")
]
_Namespaces = Annotated[list[_Namespace], Field(max_length=20)]
_Password = Annotated[SecretStr, Field(min_length=1, max_length=8192)]


class NodeGroupConfig(Section):
    """One entry of `hostGroups`: the nodes that have the group's label."""

    memory_mib: Annotated[int, Field(ge=2 * limits.MIN_MEMORY_MIB, le=16 << 20)] = 4096
    data_device: Annotated[str, matching(r"/dev/[\w.:/+-]{1,200}", "a path in /dev")] | None = None
    data_file_gib: Annotated[int, Field(ge=MIN_DATA_DISK_GIB, le=65_536)] = 50


class PostgresConfig(Section):
    """`database`: an existing PostgreSQL database."""

    host: HostName
    port: Port = 5432
    name: SqlName = "fireyard"
    user: SqlName = "fireyard"
    password: _Password
    ssl_mode: Literal["verify-full", "verify-ca", "require", "disable"] = "verify-full"
    ca_certificates: Certificates | None = None


class ObjectStoreConfig(Section):
    """`objectStore`: an existing bucket in an S3-compatible store."""

    endpoint: ServerUrl
    bucket: BucketName
    region: Annotated[str, matching(r"[\w-]{1,60}", "a region's name")] = "us-east-1"
    access_key_id: _Password
    secret_access_key: _Password
    ca_certificates: Certificates | None = None


class TrialConfig(Section):
    """`trial`: the PostgreSQL and the object store that the stack runs if it is given none."""

    image: PinnedImage | None = None
    storage_class: Annotated[str, matching(r"[a-z0-9.-]{1,253}", "a class's name")] | None = None
    database_gib: Annotated[int, Field(ge=1, le=16_384)] = 5
    objects_gib: Annotated[int, Field(ge=2, le=16_384)] = 20


class RegistryLoginConfig(Section):
    """`registryLogin`: the login with which nodes pull the images."""

    user: Annotated[str, Field(min_length=1, max_length=500)]
    password: _Password


class ReplicasConfig(Section):
    """`control`: the number of control plane replicas."""

    replicas: Annotated[int, Field(ge=1, le=50)] = 2


class ApiClientsConfig(Section):
    """`api`: the pods that may connect to the API."""

    allowed_namespaces: _Namespaces = []


class PortsDomainConfig(Section):
    """`ports`: the domain under which the cluster's ingress serves sandboxes' exposed ports."""

    domain: Annotated[Domain, Field(max_length=62)]


class ScrapersConfig(MonitoringConfig):
    """`monitoring` in an existing cluster, whose own Prometheus collects the metrics."""

    scraper_namespaces: _Namespaces = ["monitoring"]


class KubernetesConfig(PlatformConfig):
    """All the settings in the `fireyard:` namespace of a stack in an existing cluster."""

    target: Literal["kubernetes"] = "kubernetes"
    namespace: _Namespace = "fireyard"
    image: PinnedImage | None = None
    registry_login: RegistryLoginConfig | None = None
    host_groups: Annotated[dict[GroupName, NodeGroupConfig], Field(min_length=1, max_length=20)] = {
        "main": NodeGroupConfig()
    }
    database: PostgresConfig | None = None
    object_store: ObjectStoreConfig | None = None
    master_key: Annotated[SecretStr, AfterValidator(_check_master_key)] | None = None
    trial: TrialConfig = TrialConfig()
    control: ReplicasConfig = ReplicasConfig()
    api: ApiClientsConfig = ApiClientsConfig()
    ports: PortsDomainConfig | None = None
    cluster_cidrs: Annotated[list[IPv4Network], Field(max_length=40)] = []
    monitoring: ScrapersConfig = ScrapersConfig()

    @property
    def is_trial(self) -> bool:
        """Return whether the stack runs its own database or object store."""
        return not (self.database and self.object_store)

    def find_conflicts(self) -> Iterator[tuple[str, str]]:
        """Yield a key and a message for each setting that is wrong because of other settings."""
        yield from super().find_conflicts()
        build = "run `scripts/images REGISTRY`, which builds the image and prints this setting."
        if not self.image:
            yield "image", build
        if self.is_trial and not self.trial.image:
            yield "trial.image", f"set both database and objectStore, or {build}"
        if self.database and not self.master_key:
            yield (
                "masterKey",
                (
                    "your database outlives the stack, and so must the key to its secrets. "
                    'Run `pulumi config set --secret masterKey "$(openssl rand -hex 32)"`.'
                ),
            )
        if self.egress.open_cidrs and not self.cluster_cidrs:
            yield (
                "clusterCidrs",
                (
                    "egress.openCidrs could let sandboxes into the cluster. List the ranges of its "
                    "nodes, pods and services, which then stay closed."
                ),
            )
        if "hostMemoryMib" in self.tuning:
            yield "hostGroups.main.memoryMib", "set this instead of tuning.hostMemoryMib."
