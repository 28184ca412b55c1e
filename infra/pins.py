"""The pinned versions in pins.toml, as typed values."""

import tomllib
from pathlib import Path

from pydantic import BaseModel


class KubernetesPins(BaseModel):
    """The versions of EKS, its node image and its add-ons."""

    version: str
    node_release: str
    addons: dict[str, str]

    @property
    def node_image_parameter(self) -> str:
        """Return the SSM parameter that holds the id of the pinned node AMI.

        The `recommended` parameter would rebuild the host AMI whenever Amazon published a release.
        """
        name = f"amazon-eks-node-al2023-x86_64-standard-{self.version}-v{self.node_release[-8:]}"
        family = f"/aws/service/eks/optimized-ami/{self.version}/amazon-linux-2023/x86_64/standard"
        return f"{family}/{name}/image_id"


class ContainerPins(BaseModel):
    """The container's parent image, and the Debian snapshot that its packages come from."""

    parent_image: str
    parent_digest: str
    debian_snapshot: str


class PostgresPins(BaseModel):
    """The major version of the RDS database."""

    version: str


class MonitoringPins(BaseModel):
    """The images of Fluent Bit and Grafana."""

    fluent_bit: str
    grafana: str


class Pins(BaseModel):
    """The contents of pins.toml."""

    kubernetes: KubernetesPins
    container: ContainerPins
    postgres: PostgresPins
    monitoring: MonitoringPins


PINS = Pins.model_validate(tomllib.loads(Path(__file__).with_name("pins.toml").read_text()))
