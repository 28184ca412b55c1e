"""The query strings and messages of the WebSocket routes that carry TCP connections."""

from ipaddress import IPv4Address
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, IPvAnyAddress

from fireyard.model.fields import Model

_Port = Annotated[int, Field(ge=1, le=65_535)]
_ConnectionId = Annotated[str, Field(pattern=r"^[a-z0-9]{1,64}$")]


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Connect(_Query):
    """The server to connect to. The default address is the sandbox's own."""

    port: _Port
    address: IPvAnyAddress | None = None


class Listen(_Query):
    """Where to listen in the sandbox."""

    port: _Port
    address: IPvAnyAddress = IPv4Address("127.0.0.1")


class Incoming(Model):
    """A process in the sandbox has connected. Pass `connection` to `/accept`."""

    connection: _ConnectionId


class Accept(_Query):
    """The announced connection to take over."""

    connection: _ConnectionId
