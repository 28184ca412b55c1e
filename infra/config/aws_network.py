"""The settings of an AWS stack's VPC, Kubernetes cluster and public names."""

from ipaddress import IPv4Network
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from infra.config.section import Domain, Section, matching
from infra.pins import PINS

# Fixed, rather than left to EKS, because each host's user data must contain the range.
SERVICE_CIDR = IPv4Network("172.20.0.0/16")

SubnetIds = list[Annotated[str, Field(pattern=r"^subnet-[0-9a-f]+$")]]
Cidrs = Annotated[list[IPv4Network], Field(min_length=1, max_length=40)]
ZoneId = Annotated[str, Field(pattern=r"^Z[A-Z0-9]+$")]
CertificateArn = Annotated[str, Field(pattern=r"^arn:[a-z-]+:acm:.+")]
_Addon = Literal["coredns", "eks-pod-identity-agent", "kube-proxy", "metrics-server", "vpc-cni"]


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
    """`cluster`: the Kubernetes version, who may use the Kubernetes API, and from where."""

    admin_arns: list[Annotated[str, Field(pattern=r"^arn:[a-z-]+:iam::\d{12}:(role|user)/.+")]] = []
    allowed_cidrs: Cidrs | None = None
    private: bool = False
    version: Annotated[str, matching(r"1\.\d+", "a Kubernetes minor version")] = (
        PINS.kubernetes.version
    )
    node_release: (
        Annotated[str, matching(r"1\.\d+\.\d+-\d{8}", "the release of an EKS node image")] | None
    ) = None
    addons: dict[_Addon, Annotated[str, matching(r"v[\w.-]{1,60}", "an add-on's version")]] = {}

    @property
    def release(self) -> str:
        """Return the release of the EKS node image, such as 1.36.5-20261107."""
        return self.node_release or PINS.kubernetes.node_release

    @property
    def node_image_parameter(self) -> str:
        """Return the SSM parameter that holds the id of that release's AMI.

        The `recommended` parameter would rebuild the host AMI whenever Amazon published a release.
        """
        name = f"amazon-eks-node-al2023-x86_64-standard-{self.version}-v{self.release[-8:]}"
        family = f"/aws/service/eks/optimized-ami/{self.version}/amazon-linux-2023/x86_64/standard"
        return f"{family}/{name}/image_id"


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
