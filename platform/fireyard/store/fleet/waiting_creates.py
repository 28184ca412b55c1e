"""The queue of creates that wait for quota or capacity.

An open request holds its row by a lease. A row whose lease has run out takes no turn and is no
demand, but keeps its place for a while, for a retry with the same idempotency key.
"""

from dataclasses import dataclass

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.sandboxes import MachineSize
from fireyard.store.database import WITHOUT_WAITING, Database

LEASE_SECONDS = 10

IS_WAITING = """leased_until > now() AND NOT EXISTS (
    SELECT FROM sandboxes WHERE project_id = waiter.project_id AND idempotency_key = waiter.key
)"""
"""The condition that the row `waiter` has an open request, and no sandbox yet."""

_KEPT = "interval '5 minutes'"
_LEASE = f"now() + interval '{LEASE_SECONDS} seconds'"
_TURNS_PER_ORGANISATION = 100


@dataclass(frozen=True)
class Place:
    """One request's place in the queue."""

    organisation_id: str
    project_id: str
    key: str
    holder: str
    count: int
    size: MachineSize


class Waiter(Model):
    """A waiting create, with its organisation's usage and unused quota. None means no limit."""

    holder: str
    organisation_id: str
    sandboxes: int
    vcpus: int
    memory_mib: int
    used_memory_mib: int
    spare_sandboxes: int | None
    spare_vcpus: int | None
    spare_memory_mib: int | None


async def join(database: Database, place: Place) -> bool | None:
    """Add a create, or take over the row of an earlier try. Return whether the create must queue.

    A create queues if any other does. Returns None if the organisation's queue is full.
    """
    is_queued: bool | None = await database.value(
        f"""INSERT INTO waiting_creates (
            project_id, key, organisation_id, holder, sandboxes, vcpus, memory_mib, leased_until,
            is_queued
        ) SELECT :project_id, :key, :organisation_id, :holder, :count, :vcpus, :memory_mib,
            {_LEASE}, EXISTS (SELECT FROM waiting_creates WHERE is_queued AND leased_until > now())
        WHERE (
            SELECT count(*) FROM waiting_creates
            WHERE organisation_id = :organisation_id AND key <> :key AND leased_until > now()
        ) < :most
        ON CONFLICT (project_id, key) DO UPDATE
        SET holder = :holder, sandboxes = :count, vcpus = :vcpus, memory_mib = :memory_mib,
            leased_until = excluded.leased_until
        RETURNING is_queued, {WITHOUT_WAITING}""",
        project_id=place.project_id,
        key=place.key,
        organisation_id=place.organisation_id,
        holder=place.holder,
        count=place.count,
        vcpus=place.size.vcpus,
        memory_mib=place.size.memory_mib,
        most=limits.WAITING_CREATES,
    )
    return is_queued


async def put_back(database: Database, place: Place, skip_seconds: float) -> None:
    """Queue a create whose attempt found no room. It gets no turn for `skip_seconds`."""
    await database.value(
        """UPDATE waiting_creates
        SET is_queued = true, skipped_until = now() + make_interval(secs => :seconds)
        WHERE holder = :holder""",
        holder=place.holder,
        seconds=skip_seconds,
    )


async def renew(database: Database, holders: list[str]) -> set[str]:
    """Extend these requests' leases. Return the requests that no retry has replaced."""
    renewed = await database.value(
        f"""WITH renewed AS (
            UPDATE waiting_creates SET leased_until = {_LEASE} WHERE holder = ANY (:holders)
            RETURNING holder
        ) SELECT ARRAY(TABLE renewed), {WITHOUT_WAITING}""",
        holders=holders,
    )
    return set(renewed)


async def leave(database: Database, place: Place, keeps_place: bool) -> bool:
    """End a request's wait, and its unmet demand. Return False if a retry has replaced it."""
    statement = "DELETE FROM waiting_creates"
    if keeps_place:
        statement = "UPDATE waiting_creates SET leased_until = now()"
    has_left = await database.value(
        f"""WITH ended AS ({statement} WHERE holder = :holder RETURNING project_id, key),
        withdrawn AS (DELETE FROM refusals WHERE (project_id, key) IN (TABLE ended))
        SELECT EXISTS (TABLE ended)""",
        holder=place.holder,
    )
    return bool(has_left)


async def list_next(database: Database) -> list[Waiter]:
    """Return the first waiting creates of every organisation, oldest first."""
    return await database.all(
        Waiter,
        f"""SELECT holder, organisation_id, sandboxes, vcpus, memory_mib, used_memory_mib,
            max_sandboxes - used_sandboxes AS spare_sandboxes,
            max_vcpus - used_vcpus AS spare_vcpus,
            max_memory_mib - used_memory_mib AS spare_memory_mib
        FROM (
            SELECT *, row_number() OVER (PARTITION BY organisation_id ORDER BY number) AS place
            FROM waiting_creates AS waiter WHERE skipped_until <= now() AND {IS_WAITING}
        ) AS queued JOIN organisations ON id = organisation_id
        WHERE place <= :most ORDER BY number""",
        most=_TURNS_PER_ORGANISATION,
    )


async def purge(database: Database) -> None:
    """Delete the rows that no retry has come back for."""
    await database.value(f"DELETE FROM waiting_creates WHERE leased_until < now() - {_KEPT}")
