"""Calls that renew and release streams.

A stream is anything that the agent holds open for the host: an output reader, a transfer, a watch
or a port connection. The caller chooses its id. The agent closes it when its lease runs out.
"""

from dataclasses import dataclass

from fireyard.model.guest_protocol.call import Call, EmptyReply


@dataclass(frozen=True, kw_only=True)
class StreamRenew(Call[EmptyReply], method="stream.renew"):
    """Restart a stream's lease. An unknown stream is ignored."""

    stream: str


@dataclass(frozen=True, kw_only=True)
class StreamRelease(Call[EmptyReply], method="stream.release"):
    """Close a stream after `linger_seconds`, during which a client may reattach."""

    stream: str
    linger_seconds: float
