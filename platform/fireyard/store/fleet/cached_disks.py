"""Which hosts have which template disks. A wrong row only makes a placement slower."""

from fireyard.store.database import WITHOUT_WAITING, Database


async def change(database: Database, host: str, added: list[str], removed: list[str]) -> None:
    """Record the disks that a host has gained and lost."""
    if added or removed:
        await database.value(
            f"""WITH gone AS (
                DELETE FROM cached_disks WHERE host = :host AND disk_id = ANY (:removed)
            ), new AS (
                INSERT INTO cached_disks SELECT unnest(:added::text[]), :host ON CONFLICT DO NOTHING
            ) SELECT {WITHOUT_WAITING}""",
            host=host,
            added=added,
            removed=removed,
        )


async def list_hosts(database: Database, disk_id: str | None) -> set[str]:
    """Return the names of the hosts that have the disk."""
    query = "SELECT ARRAY(SELECT host FROM cached_disks WHERE disk_id = :disk_id)"
    return set(await database.value(query, disk_id=disk_id))


async def forget_host(database: Database, host: str) -> None:
    """Delete a host's rows. A worker that has just registered reports all its disks again."""
    await database.value("DELETE FROM cached_disks WHERE host = :host", host=host)


async def purge(database: Database) -> None:
    """Delete the rows of terminated hosts."""
    await database.value(
        "DELETE FROM cached_disks WHERE host IN (SELECT name FROM hosts WHERE status = 'ended')"
    )
