"""The changes that a database needs after it is loaded from a backup, before a platform uses it."""

from fireyard.control.fleet.fencing import fence
from fireyard.local.backup.revocations import Revocations
from fireyard.model.fields import Model
from fireyard.model.fleet import ScaleFleet
from fireyard.store.database import Database
from fireyard.store.fleet import autoscaler, host_status, hosts
from fireyard.store.schema import migrate
from fireyard.store.storage import backups, stored_objects


class Adjustments(Model):
    """The ids of everything that a restore changed in the backup's database."""

    revoked_keys: list[str]
    revoked_credentials: list[str]
    recoverable: list[str]
    """Sandboxes that were running. They are `failed`, and can be recovered to their last save."""
    never_saved: list[str]
    """Sandboxes that were running, and had no save."""
    hosts_to_recover: list[str]
    """The hosts that those sandboxes were on, for `fireyard fleet recover`."""


async def adjust_database(
    database: Database, revocations: Revocations, keeps_data_disk: bool
) -> Adjustments:
    """Bring the schema up to date, repeat the revocations, and forget what the backup lacks."""
    await migrate(database)
    await _forget_unused_objects(database)
    recoverable, never_saved, hosts_to_recover = [], [], []
    if keeps_data_disk:
        # On the basis of old data, the autoscaler could delete a worker that has newer sandboxes.
        await autoscaler.scale(database, ScaleFleet(retiring="off"))
    else:
        await hosts.forget_heartbeats(database)
        for host in await hosts.list_all(database, silence_seconds=0):
            await host_status.finish_ending(database, host, silence_seconds=0)
            fenced = await fence(database, host.name)
            recoverable += fenced.recoverable
            never_saved += fenced.never_saved
            if fenced.recoverable or fenced.never_saved:
                hosts_to_recover.append(host.name)
    credentials = revocations.credentials
    return Adjustments(
        revoked_keys=await backups.revoke_keys_again(database, revocations.keys),
        revoked_credentials=await backups.revoke_credentials_again(database, credentials),
        recoverable=sorted(recoverable),
        never_saved=sorted(never_saved),
        hosts_to_recover=sorted(hosts_to_recover),
    )


async def _forget_unused_objects(database: Database) -> None:
    """End the retention of unused objects, because a backup does not contain them."""
    after = ""
    while unused := await stored_objects.list_removable(database, 0, after):
        for stored in unused:
            async with database.transaction() as transaction:
                await stored_objects.forget(transaction, stored, 0)
        after = unused[-1].id
