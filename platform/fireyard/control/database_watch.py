import asyncio

from fireyard.control.metrics import DATABASE_UP
from fireyard.model.errors import UnavailableError
from fireyard.store.database import Database


async def watch_database(database: Database, interval: float) -> None:
    """A standby answers too, and is no use."""
    while True:
        try:
            mode = await database.value("SHOW transaction_read_only")
            DATABASE_UP.set(mode == "off")
        except UnavailableError:
            DATABASE_UP.set(0)
        await asyncio.sleep(interval)
