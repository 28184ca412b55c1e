"""Electing one replica, with a lock that PostgreSQL releases when its holder's session ends."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from fireyard.model.errors import Code, UnavailableError
from fireyard.store.database import Database
from fireyard.store.parameters import bind
from fireyard.store.schema import SCHEMA_VERSION

_LEADER_LOCK = 0x66_79_6C_64
_NAME = "fireyard controllers"


@asynccontextmanager
async def leadership(
    database: Database, poll_seconds: float
) -> AsyncIterator[Callable[[], Awaitable[None]]]:
    """Wait to become the leader. Yields a check that raises once this replica no longer is."""
    one_at_a_time = asyncio.Lock()

    async def confirm() -> None:
        async with one_at_a_time:
            await connection.execute("SELECT 1")

    async with database.connection() as connection:
        try:
            # Without these, a leader whose host vanished would keep the lock for two hours.
            await connection.execute(
                "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5;"
                f"SET tcp_keepalives_count = 3; SET application_name = '{_NAME} {SCHEMA_VERSION}'"
            )
            try_lock = bind("SELECT pg_try_advisory_lock(:lock)", {"lock": _LEADER_LOCK})
            while not await connection.fetchval(*try_lock):
                await asyncio.sleep(poll_seconds)
            yield confirm
        finally:
            connection.terminate()


async def has_leader(database: Database) -> bool:
    """Return whether any replica holds the leader's lock."""
    return not await database.value("SELECT pg_try_advisory_xact_lock(:lock)", lock=_LEADER_LOCK)


async def has_replica_older_than(database: Database, schema_version: int) -> bool:
    """Return whether a replica that was built for an earlier schema is running.

    Every replica holds a session in `leadership`, whose name ends in its schema version.
    """
    query = """SELECT EXISTS (
        SELECT FROM pg_stat_activity
        WHERE datname = current_database() AND starts_with(application_name, :name)
            AND substring(application_name FROM '[0-9]+$')::integer < :schema_version
    )"""
    return bool(await database.value(query, name=_NAME, schema_version=schema_version))


async def require_no_replica_older_than(
    database: Database, schema_version: int, feature: str
) -> None:
    """Raise while a replica that does not support `feature` is running."""
    if await has_replica_older_than(database, schema_version):
        detail = (
            f"An older control replica, which does not support {feature}, is still running. "
            "Retry when the upgrade has finished."
        )
        raise UnavailableError(Code.UPGRADE_IN_PROGRESS, detail)
