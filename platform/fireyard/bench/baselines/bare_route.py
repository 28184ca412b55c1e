"""A FastAPI route that commits one update with asyncpg, on the same server stack as control."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import asyncpg
import uvloop
from fastapi import FastAPI

from fireyard.bench.plain_http import PlainHttp
from fireyard.bench.scratch import free_port, module, scratch_data, start_postgres, start_server
from fireyard.bench.timing import Probe, sample_interleaved
from fireyard.local.service import Service
from fireyard.serving.process import listen, serve

_WARMING_CALLS = 10


@contextmanager
def bare_route(folder: Path) -> Iterator[Probe]:
    """Start the server and its database, and yield a probe that times one request."""
    with scratch_data(folder) as data:
        port = free_port()
        command = module(__name__, start_postgres(data), port)
        start_server(Service(data, "bare-route", command), port)
        with closing(PlainHttp(f"http://127.0.0.1:{port}")) as http:

            def probe() -> float:
                return http.timed("POST", "/")[0]

            sample_interleaved(_WARMING_CALLS, probe, rest_seconds=0)
            yield probe


async def _skip_reset(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    """Skip the pool's reset, as control does. The default reset adds a second round trip."""


async def _serve(database_url: str, port: str) -> None:
    pool = await asyncpg.create_pool(database_url, min_size=1, max_size=1, reset=_skip_reset)
    await pool.execute("CREATE TABLE counter AS SELECT 0 AS count")
    app = FastAPI()

    @app.post("/")
    async def count() -> int:
        return int(await pool.fetchval("UPDATE counter SET count = count + 1 RETURNING count"))

    await serve(app, {listen("127.0.0.1", int(port)): None})


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
