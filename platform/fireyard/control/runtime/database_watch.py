"""The probe behind the `fireyard_database_up` metric."""

import asyncio

from fireyard.control.runtime.metrics import DATABASE_UP
from fireyard.model.errors import UnavailableError
from fireyard.store.database import Database

_IS_USABLE = """SELECT current_setting('transaction_read_only') = 'off'
    AND to_regclass('sandboxes') IS NOT NULL"""


async def watch_database(database: Database, interval: float) -> None:
    """Probe the database forever. A read-only standby or an empty database counts as down."""
    while True:
        try:
            DATABASE_UP.set(await database.value(_IS_USABLE))
        except UnavailableError:
            DATABASE_UP.set(0)
        await asyncio.sleep(interval)
