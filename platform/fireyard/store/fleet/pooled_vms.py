"""The VMs that wait in warm pools. A VM that is `leaving` can no longer be claimed."""

from datetime import datetime
from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.hosts import POOLED_GENERATION
from fireyard.model.ids import new_id
from fireyard.store.database import Database
from fireyard.store.lifecycle.inserts import SandboxSource

_ROWS = """SELECT vm.*, host.url AS host_url, host.lost_at IS NOT NULL AS host_is_lost
    FROM pooled_vms AS vm JOIN hosts AS host ON host.name = vm.host"""


class PooledVm(Model):
    """A pooled VM and its host. `shape` is its pool key."""

    id: str
    pool: str
    shape: str
    state: Literal["starting", "ready", "leaving"]
    host: str
    host_url: str
    host_is_lost: bool
    generation: int = POOLED_GENERATION
    sequence: int = 0


async def add(database: Database, pool: str, source: SandboxSource, hosts: list[str]) -> None:
    """Add one starting VM on each of `hosts`."""
    await database.value(
        """INSERT INTO pooled_vms (id, host, pool, shape, generic_shape, memory_mib)
        SELECT id, host, :pool, :shape, :generic_shape, :memory_mib
        FROM unnest(:ids::text[], :hosts::text[]) AS vm (id, host)""",
        ids=[new_id() for _ in hosts],
        hosts=hosts,
        pool=pool,
        shape=source.shape,
        generic_shape=source.offered_shape,
        memory_mib=source.size.memory_mib,
    )


async def mark_ready(database: Database, ids: list[str]) -> None:
    """Make VMs claimable, except those that have been dismissed meanwhile."""
    statement = """UPDATE pooled_vms SET state = 'ready', ready_at = now()
        WHERE id = ANY (:ids) AND state = 'starting'"""
    await database.value(statement, ids=ids)


async def dismiss(database: Database, ids: list[str]) -> None:
    """Mark these VMs for removal."""
    if ids:
        await database.value(
            "UPDATE pooled_vms SET state = 'leaving' WHERE id = ANY (:ids)", ids=ids
        )


async def dismiss_all_on(database: Database, host: str) -> None:
    """Mark all of a host's pooled VMs for removal."""
    await database.value("UPDATE pooled_vms SET state = 'leaving' WHERE host = :host", host=host)


async def dismiss_overflow(database: Database, host: str) -> None:
    """Mark for removal the pooled VMs that the host's sandboxes leave no room for.

    Starting VMs go last, because they are slow to remove. A host with unknown VMs has less room
    than is counted here, so at least one of its pooled VMs is always marked.
    """
    await database.value(
        """UPDATE pooled_vms SET state = 'leaving' WHERE id IN (
            SELECT id FROM hosts, (
                SELECT id, sum(memory_mib) OVER kept AS kept_mib, count(*) OVER kept AS kept_vms,
                    count(*) OVER () AS all_vms
                FROM pooled_vms WHERE host = :host AND state <> 'leaving'
                WINDOW kept AS (ORDER BY state = 'ready', created_at, id)
            ) AS vm
            WHERE name = :host AND (
                unknown_vms <> '{}' AND kept_vms = all_vms OR
                used_memory_mib + kept_mib > memory_mib OR used_sandboxes + kept_vms > max_sandboxes
            )
        )""",
        host=host,
    )


async def forget(database: Database, ids: list[str]) -> None:
    """Delete these rows. A pooled VM with no row is removed at its host's next heartbeat."""
    if ids:
        await database.value("DELETE FROM pooled_vms WHERE id = ANY (:ids)", ids=ids)


async def forget_missing(
    database: Database, host: str, present: list[str], ready_since: datetime | None
) -> list[str]:
    """Delete the rows of VMs that the host should have, but did not report.

    Returns the ids in `present` that have a row.
    """
    kept = await database.value(
        """WITH missing AS (
            DELETE FROM pooled_vms
            WHERE host = :host AND ready_at < :ready_since AND id <> ALL (:present)
        ) SELECT array_agg(id) FROM pooled_vms WHERE host = :host AND id = ANY (:present)""",
        host=host,
        present=present,
        ready_since=ready_since,
    )
    return list(kept or [])


async def list_all(database: Database) -> list[PooledVm]:
    """Return every pooled VM, in any state."""
    return await database.all(PooledVm, _ROWS)


async def list_leaving(database: Database, host: str) -> list[PooledVm]:
    """Return a host's VMs that are marked for removal."""
    return await database.all(
        PooledVm, f"{_ROWS} WHERE vm.host = :host AND state = 'leaving'", host=host
    )
