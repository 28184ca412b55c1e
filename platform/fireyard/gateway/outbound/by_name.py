"""Connecting to an allowed name, at an address that the gateway has resolved itself."""

from http import HTTPStatus
from ipaddress import IPv4Address

from fireyard.gateway.context import SandboxContext
from fireyard.gateway.denial import DenialError
from fireyard.gateway.transport.connection import Connection

_ADDRESSES_TRIED = 3


async def dial_host(
    sandbox: SandboxContext,
    host: str | IPv4Address,
    port: int,
    dialled: set[IPv4Address],
    is_tls: bool,
    offers_http2: bool = False,
) -> Connection:
    """Connect, or raise `DenialError`. Each address is added to `dialled` before it is tried."""
    dialer = sandbox.shared.dialer
    found = await dialer.resolve(host, sandbox.resources) if isinstance(host, str) else [host]
    if not (verdict := sandbox.router.evaluate(host, port)).is_allowed:
        raise DenialError(verdict.rule)  # The policy changed while the name was resolved.
    denial, tried = DenialError("the host has no IPv4 address", HTTPStatus.BAD_GATEWAY), 0
    for address in found:
        if reason := sandbox.router.find_denial_reason(address, port):
            denial = DenialError(reason)
        elif (tried := tried + 1) <= _ADDRESSES_TRIED:
            dialled.add(address)
            name = str(host) if is_tls else None
            try:
                return await dialer.dial(sandbox.resources, address, port, name, offers_http2)
            except DenialError as error:
                denial = error
    try:
        raise denial
    finally:
        del denial  # Its traceback has this frame, and the cycle would outlive the request.
