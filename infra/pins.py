import tomllib
from pathlib import Path

from pydantic import BaseModel


class KubernetesPins(BaseModel):
    version: str
    node_release: str
    addons: dict[str, str]

    @property
    def node_image_parameter(self) -> str:
        """One dated release. `recommended` would rebake the AMI whenever Amazon published."""
        name = f"amazon-eks-node-al2023-x86_64-standard-{self.version}-v{self.node_release[-8:]}"
        family = f"/aws/service/eks/optimized-ami/{self.version}/amazon-linux-2023/x86_64/standard"
        return f"{family}/{name}/image_id"


class ContainerPins(BaseModel):
    parent_image: str
    parent_digest: str
    debian_snapshot: str


class PostgresPins(BaseModel):
    version: str


class MonitoringPins(BaseModel):
    fluent_bit: str
    grafana: str


class Pins(BaseModel):
    kubernetes: KubernetesPins
    container: ContainerPins
    postgres: PostgresPins
    monitoring: MonitoringPins


PINS = Pins.model_validate(tomllib.loads(Path(__file__).with_name("pins.toml").read_text()))
