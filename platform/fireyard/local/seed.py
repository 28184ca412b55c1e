"""What a new platform's database needs: its schema, its operator, a key and a template."""

import asyncio
import time
from collections.abc import Callable

from fireyard.model.errors import UnavailableError
from fireyard.model.templates import TemplateVersion
from fireyard.model.tenancy import OPERATOR_ORGANISATION, CreateKey
from fireyard.store.database import open_database
from fireyard.store.fleet import hosts
from fireyard.store.installation import install_defaults
from fireyard.store.leadership import has_leader
from fireyard.store.schema import migrate
from fireyard.store.tenancy import keys
from fireyard.system.programs import HostError


async def wait_for_database(url: str, seconds: float, check_server: Callable[[], None]) -> None:
    deadline = time.monotonic() + seconds
    async with open_database(url) as database:
        while True:
            try:
                await database.value("SELECT 1")
                return
            except (UnavailableError, ValueError) as error:
                check_server()
                if time.monotonic() > deadline:
                    cause = error.__cause__ or error
                    raise HostError(f"Cannot connect to PostgreSQL: {cause}") from error
            await asyncio.sleep(0.05)


async def seed(url: str, base: TemplateVersion, earlier_key: str | None) -> str:
    """Return an operator's key: the earlier one, unless it is unknown here or was revoked."""
    async with open_database(url) as database:
        await migrate(database)
        # This platform's own control is not running yet, and a new one has no sandboxes.
        if await has_leader(database) or (
            not earlier_key and await hosts.hold_any_sandbox(database)
        ):
            raise HostError("Another platform uses this database. Give each its own.")
        await hosts.forget_heartbeats(database)
        await install_defaults(database, base)
        if earlier_key and await keys.authenticate(database, earlier_key):
            return earlier_key
        created = await keys.create(
            database, OPERATOR_ORGANISATION, CreateKey(name="local", role="admin")
        )
        assert created is not None
        return created.key
