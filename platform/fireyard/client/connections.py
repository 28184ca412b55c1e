"""The HTTP connection pools of each event loop, so that no SDK object needs to be closed."""

import asyncio
import ssl
from collections.abc import AsyncGenerator

import httpx

LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
"""A proxy from the environment cannot reach these hosts."""

_PoolKey = tuple[asyncio.AbstractEventLoop, str | None]

_pools: dict[_PoolKey, tuple[httpx.AsyncClient, AsyncGenerator[None, None]]] = {}


def tls_context(ca_certificate: str | None) -> ssl.SSLContext:
    """Return a context that trusts this CA. None means the usual public CAs."""
    if ca_certificate:
        return ssl.create_default_context(cadata=ca_certificate)
    return httpx.create_ssl_context()


async def shared_pool(ca_certificate: str | None = None) -> httpx.AsyncClient:
    """Return the running event loop's pool for a CA. None means the usual public CAs."""
    key = asyncio.get_running_loop(), ca_certificate
    if key not in _pools:
        pool = httpx.AsyncClient(
            verify=tls_context(ca_certificate),
            # A stream holds its connection, and must not make a delete wait for a connection.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
            mounts={f"all://{host}": None for host in LOOPBACK_HOSTS},
        )
        closer = _close_with_loop(key, pool)
        _pools[key] = pool, closer
        await anext(closer)
    return _pools[key][0]


async def _close_with_loop(key: _PoolKey, pool: httpx.AsyncClient) -> AsyncGenerator[None, None]:
    """Close the pool when the loop shuts down.

    A loop closes its unfinished async generators at shutdown, and offers no other hook.
    """
    try:
        yield
    finally:
        del _pools[key]
        await pool.aclose()
