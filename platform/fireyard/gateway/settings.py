"""The gateway's settings, which come from FIREYARD_* environment variables."""

from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, FilePath, PositiveFloat, PositiveInt

from fireyard.serving.address_settings import AddressSettings
from fireyard.serving.control_link import ControlLinkSettings
from fireyard.serving.settings import Listed, Settings


class GatewayTuning(Settings):
    """The limits that an operator may adjust, on one machine or in a stack."""

    gateway_processes: Annotated[int, Field(ge=1, le=64)] = 1
    egress_connections: PositiveInt = 256
    egress_mib_per_second: PositiveFloat = 50
    egress_connect_seconds: PositiveFloat = 30


class EgressNetwork(AddressSettings):
    """How the operator's own network differs from the open internet."""

    egress_nameservers: Listed[IPv4Address] = []
    egress_public_nameservers: Listed[IPv4Address] = []
    egress_ca_file: Annotated[FilePath, AfterValidator(Path.absolute)] | None = None


class GatewaySettings(GatewayTuning, EgressNetwork, ControlLinkSettings):
    """All the settings of the gateway process."""

    gateway_socket: str
    gateway_uid: PositiveInt
    """The user and group id to switch to, if the gateway is started as root."""
