"""One HTTP connection pool for each event loop, so that no SDK object needs to be closed."""

import asyncio
from collections.abc import AsyncGenerator

import httpx

_pools: dict[asyncio.AbstractEventLoop, tuple[httpx.AsyncClient, AsyncGenerator[None, None]]] = {}


async def shared_pool() -> httpx.AsyncClient:
    """Return the running event loop's connection pool, which is created on first use."""
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        pool = httpx.AsyncClient(
            # A stream holds its connection, and must not make a delete wait for a connection.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
            # A proxy from the environment cannot reach this machine's loopback.
            mounts={"all://127.0.0.1": None, "all://localhost": None},
        )
        closer = _close_with_loop(loop, pool)
        _pools[loop] = pool, closer
        await anext(closer)
    return _pools[loop][0]


async def _close_with_loop(
    loop: asyncio.AbstractEventLoop, pool: httpx.AsyncClient
) -> AsyncGenerator[None, None]:
    """Close the pool when the loop shuts down.

    A loop closes its unfinished async generators at shutdown, and offers no other hook.
    """
    try:
        yield
    finally:
        del _pools[loop]
        await pool.aclose()
