"""The migration job, which prepares the database and the object store for this release."""

import asyncio
import logging

from fireyard.control.settings import MigrationSettings
from fireyard.control.storage.base_template import install_base_template
from fireyard.model.storage import own_key
from fireyard.model.templates import BuiltTemplate
from fireyard.model.tenancy import OPERATOR_ORGANISATION, CreateKey
from fireyard.objects import open_object_store, put_if_absent
from fireyard.store.database import open_database
from fireyard.store.roles import grant_to_control
from fireyard.store.schema import migrate
from fireyard.store.tenancy import keys

log = logging.getLogger(__name__)


async def run_migration(settings: MigrationSettings) -> None:
    """Migrate the schema, and install the default template and first keys. Safe to repeat."""
    base = BuiltTemplate.read(settings.base_template_dir)
    objects = open_object_store(settings.object_store)
    # Until they are restarted, workers of release 0.1.0 read the new default from this object.
    whole = own_key("disk", base.release.disk_sha256)
    await asyncio.to_thread(put_if_absent, objects, whole, base.disk)
    async with open_database(settings.database_url, settings.database_secret_arn) as database:
        log.info("applied migrations: %s", await migrate(database))
        if role := settings.control_database_role:
            password = settings.control_database_password.get_secret_value()
            await grant_to_control(database, role, password)
        await install_base_template(database, objects, base)
        # The smoke test has a key of its own, so that the first key can be revoked.
        for name, key in (("first", settings.operator_key), ("smoke", settings.smoke_key)):
            request = CreateKey(name=name, role="admin")
            await keys.create(database, OPERATOR_ORGANISATION, request, key.get_secret_value())
