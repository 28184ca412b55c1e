"""Preparation of a local platform's database: the schema, the operator, a key and a template."""

from collections.abc import Callable

from fireyard.control.storage.base_template import install_base_template
from fireyard.model.errors import UnavailableError
from fireyard.model.templates import BuiltTemplate
from fireyard.model.tenancy import OPERATOR_ORGANISATION, CreateKey
from fireyard.objects import ObjectStore
from fireyard.serving.retry import retry
from fireyard.store.database import open_database
from fireyard.store.fleet import hosts
from fireyard.store.leadership import has_leader
from fireyard.store.schema import migrate
from fireyard.store.schema_presence import has_any_schema
from fireyard.store.tenancy import keys
from fireyard.system.programs import HostError

_CONNECTION_ERRORS = (UnavailableError, ValueError)  # ValueError is a malformed URL.


async def wait_for_database(url: str, seconds: float, check_server: Callable[[], None]) -> None:
    """Wait until PostgreSQL accepts a query. `check_server` raises if the server has exited."""

    def is_starting(error: Exception) -> bool:
        if not isinstance(error, _CONNECTION_ERRORS):
            return False
        check_server()
        return True

    async with open_database(url) as database:
        try:
            await retry(
                lambda: database.value("SELECT 1"), when=is_starting, timeout=seconds, interval=0.05
            )
        except _CONNECTION_ERRORS as error:
            raise HostError(
                f"Cannot connect to PostgreSQL: {error.__cause__ or error}\n"
                "Check the server and FIREYARD_DATABASE_URL, then run the command again."
            ) from error


async def has_schema(url: str) -> bool:
    """Return whether any release of Fireyard has used the database."""
    async with open_database(url) as database:
        return await has_any_schema(database)


async def seed(url: str, objects: ObjectStore, base: BuiltTemplate, earlier_key: str | None) -> str:
    """Migrate the database, install the defaults, and return an operator's API key.

    The key is `earlier_key`, unless that key is unknown to this database or was revoked.
    """
    async with open_database(url) as database:
        await migrate(database)
        # This platform's control plane is not running yet, and a new platform has no sandboxes.
        if await has_leader(database) or (
            not earlier_key and await hosts.hold_any_sandbox(database)
        ):
            raise HostError(
                "Another platform uses this database. Set FIREYARD_DATABASE_URL to a different "
                "database, then run `fireyard up` again."
            )
        await hosts.forget_heartbeats(database)
        await install_base_template(database, objects, base)
        if earlier_key and await keys.authenticate(database, earlier_key):
            return earlier_key
        created = await keys.create(
            database, OPERATOR_ORGANISATION, CreateKey(name="local", role="admin")
        )
        assert created is not None
        return created.key
