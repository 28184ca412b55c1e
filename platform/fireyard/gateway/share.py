"""One sandbox's share of its gateway process."""

from dataclasses import dataclass, field

from fireyard.gateway.allowance import Allowance
from fireyard.gateway.memory import Memory
from fireyard.gateway.poller import Poller
from fireyard.gateway.socket_buffers import SocketBuffers


@dataclass(frozen=True)
class Share:
    """The limits that all of a sandbox's sockets count against, and the poller that they use."""

    allowance: Allowance
    memory: Memory
    poller: Poller
    socket_buffers: SocketBuffers = field(default_factory=SocketBuffers)
