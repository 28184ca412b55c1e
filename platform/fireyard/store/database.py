"""The connection pool: statements, transactions, and what counts as a database outage."""

import json
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, TypeAlias, TypeVar

import asyncpg
from asyncpg.pool import PoolConnectionProxy
from pydantic import BaseModel
from pydantic_core import from_json

from fireyard.model import limits
from fireyard.model.errors import Code, UnavailableError
from fireyard.store.parameters import bind

Row = TypeVar("Row", bound=BaseModel)
_Connection: TypeAlias = "PoolConnectionProxy[asyncpg.Record]"

WITHOUT_WAITING = "set_config('synchronous_commit', 'off', true)"
"""A statement that evaluates this commits without waiting for the disk, so a crash may undo it."""

POOL_SIZE = 10
CALL_SECONDS = 30
_ROWS_PER_FETCH = 26
_OUTAGES = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.DeadlockDetectedError,  # The statement did nothing, and a retry will work.
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,  # The server is shutting down, and has not yet closed.
)


class ShortPage(list[Row]):
    """Fewer rows than were asked for, though there are more. The last row begins the next page."""


class Database:
    """Runs statements, borrowing a pooled connection for each so that no stream holds one.

    Parameters are named: `database.one(Row, "SELECT * FROM hosts WHERE name = :name", name=name)`.
    """

    def __init__(self, pool: "asyncpg.Pool[asyncpg.Record]") -> None:
        self._pool = pool

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[_Connection]:
        """Borrow a connection. The block must do no other I/O: an `OSError` counts as an outage."""
        async with self._borrow() as connection:
            with _reporting_outages():
                yield connection

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator["Database"]:
        """Make the block's statements one transaction. The block must not wait for a worker.

        An error that the block raises rolls the transaction back, and reaches the caller unchanged.
        """
        async with self._borrow() as connection:
            with _reporting_outages():
                transaction = connection.transaction()
                await transaction.start()
            try:
                yield _Transaction(connection)
            except BaseException:
                with suppress(*_OUTAGES):  # A lost connection has already rolled back.
                    await transaction.rollback()
                raise
            with _reporting_outages():
                await transaction.commit()

    async def all(self, kind: type[Row], query: str, /, **parameters: object) -> list[Row]:
        """Return every row of the result, as instances of `kind`."""
        async with self.connection() as connection:
            rows = await connection.fetch(*bind(query, parameters))
        return [kind.model_validate(dict(row)) for row in rows]

    async def page(self, kind: type[Row], query: str, /, **parameters: object) -> list[Row]:
        """Return rows whose size a tenant controls. Only `kind`'s own fields are read.

        Past `PAGE_BYTES`, reading stops and the result is a `ShortPage`.
        """
        columns = ", ".join(f'"{name}"' for name in kind.model_fields)
        sized = f"""SELECT *, octet_length(item::text) AS item_bytes
            FROM (SELECT {columns} FROM ({query}) AS listed) AS item"""
        items: list[Row] = []
        total_bytes = 0
        async with self.connection() as connection, connection.transaction():
            async for row in connection.cursor(*bind(sized, parameters), prefetch=_ROWS_PER_FETCH):
                items.append(kind.model_validate(dict(row)))
                if total_bytes > limits.PAGE_BYTES:
                    return ShortPage(items)
                total_bytes += row["item_bytes"]
        return items

    async def one(self, kind: type[Row], query: str, /, **parameters: object) -> Row | None:
        """Return the first row of the result, or None if there is no row."""
        rows = await self.all(kind, query, **parameters)
        return rows[0] if rows else None

    async def value(self, query: str, /, **parameters: object) -> Any:
        """Run a statement, and return the first column of its first row, or None."""
        async with self.connection() as connection:
            return await connection.fetchval(*bind(query, parameters))

    async def run_for_each(self, statement: str, batch: Iterable[Mapping[str, object]]) -> None:
        """Run a statement once for each set of parameters, atomically and in one round trip."""
        if calls := [bind(statement, parameters) for parameters in batch]:
            async with self.connection() as connection:
                await connection.executemany(calls[0][0], [call[1:] for call in calls])

    @asynccontextmanager
    async def _borrow(self) -> AsyncIterator[_Connection]:
        with _reporting_outages():
            connection = await self._pool.acquire(timeout=CALL_SECONDS)
        try:
            yield connection
        finally:
            with suppress(*_OUTAGES):  # The pool replaces a connection that it cannot take back.
                await self._pool.release(connection)


class _Transaction(Database):
    def __init__(self, connection: _Connection) -> None:
        self._connection = connection

    @asynccontextmanager
    async def _borrow(self) -> AsyncIterator[_Connection]:
        yield self._connection


@contextmanager
def _reporting_outages() -> Iterator[None]:
    try:
        yield
    except _OUTAGES as error:
        if isinstance(error, ValueError):  # A bad argument is our bug, not an outage.
            raise
        detail = "The database is not answering. Running sandboxes are not affected."
        raise UnavailableError(Code.DATABASE_UNAVAILABLE, detail) from error


@asynccontextmanager
async def open_database(url: str, secret_arn: str | None = None) -> AsyncIterator[Database]:
    """Open a pool. It connects on first use, so a server can start while the database is down."""
    password = None
    if secret_arn:
        from fireyard.store.rotating_password import password_from_secret  # boto3 is slow to load.

        password = password_from_secret(secret_arn)
    pool = await asyncpg.create_pool(
        url,
        password=password,
        min_size=0,
        max_size=POOL_SIZE,
        timeout=CALL_SECONDS,
        command_timeout=CALL_SECONDS,
        init=_set_json_codec,
        reset=_skip_reset,
        server_settings={"application_name": "fireyard"},
    )
    try:
        yield Database(pool)
    finally:
        pool.terminate()


async def _set_json_codec(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    await connection.set_type_codec(
        "jsonb", schema="pg_catalog", encoder=json.dumps, decoder=from_json
    )


async def _skip_reset(connection: "asyncpg.Connection[asyncpg.Record]") -> None:
    """Do nothing. No statement changes its session, and a reset would double the round trips."""
