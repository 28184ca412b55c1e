"""The per-sandbox resources that every connection needs."""

from dataclasses import dataclass, field

from fireyard.gateway.quotas.memory import MemoryAccount
from fireyard.gateway.quotas.rate_limiter import TrafficRateLimiter
from fireyard.gateway.quotas.socket_buffers import SocketBuffers
from fireyard.gateway.transport.poller import Poller


@dataclass(frozen=True)
class SandboxResources:
    """The limits that all of a sandbox's sockets count against, and the poller that they use."""

    rate_limiter: TrafficRateLimiter
    memory: MemoryAccount
    poller: Poller
    socket_buffers: SocketBuffers = field(default_factory=SocketBuffers)
