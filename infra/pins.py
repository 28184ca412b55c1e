"""The pinned versions in pins.toml, as typed values."""

import tomllib
from pathlib import Path

from pydantic import BaseModel

from fireyard.images.pins import DownloadPin


class KubernetesPins(BaseModel):
    """The versions of EKS, its node image and its add-ons."""

    version: str
    node_release: str
    addons: dict[str, str]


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
    minio: DownloadPin


PINS = Pins.model_validate(tomllib.loads(Path(__file__).with_name("pins.toml").read_text()))
