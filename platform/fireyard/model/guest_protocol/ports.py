"""Calls that carry TCP connections to and from the guest."""

from dataclasses import dataclass, field

from pydantic import NonNegativeInt

from fireyard.model.fields import Model
from fireyard.model.guest_protocol.call import Call, DataReply, EmptyReply


class PortData(DataReply):
    """Bytes from the server. `has_ended` means that the server has closed the connection."""

    has_ended: bool


class PortWritten(Model):
    """How many bytes the server has accepted in all, and whether it has stopped reading."""

    offset: NonNegativeInt
    is_closed: bool


class PortAccepted(Model):
    """Whether a process in the guest has connected."""

    has_accepted: bool


@dataclass(frozen=True, kw_only=True)
class PortOpen(Call[EmptyReply], method="port.open"):
    """Connect to `port` on the first of `addresses` that accepts."""

    stream: str
    lease_seconds: float
    port: int
    addresses: list[str]
    most: int
    """The limit on open connections to all the guest's ports together."""


@dataclass(frozen=True, kw_only=True)
class PortListen(Call[EmptyReply], method="port.listen"):
    """Listen for connections from the guest's processes."""

    stream: str
    lease_seconds: float
    address: str
    port: int


@dataclass(frozen=True, kw_only=True)
class PortAccept(Call[PortAccepted], method="port.accept"):
    """Wait up to `wait` seconds for a listener's next connection, which becomes `connection`."""

    stream: str
    connection: str
    lease_seconds: float
    wait: float
    most: int


@dataclass(frozen=True, kw_only=True)
class PortEndInput(Call[EmptyReply], method="port.end_input"):
    """Close the writing half of a connection."""

    stream: str


@dataclass(frozen=True, kw_only=True)
class PortRead(Call[PortData], method="port.read"):
    """Acknowledge the bytes before `offset`, and wait up to `wait` seconds for more."""

    stream: str
    offset: int
    wait: float


@dataclass(frozen=True, kw_only=True)
class PortWrite(Call[PortWritten], method="port.write"):
    """Write `data` at `offset`, giving up when the server accepts nothing for `wait` seconds."""

    stream: str
    offset: int
    wait: float
    data: bytes = field(repr=False)
