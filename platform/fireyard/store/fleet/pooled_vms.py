"""The VMs that wait in pools. One that is `leaving` can no longer be claimed."""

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
    id: str
    pool: str
    shape: str
    state: Literal["starting", "ready", "leaving"]
    host: str
    host_url: str
    host_is_lost: bool
    generation: int = POOLED_GENERATION
    sequence: int = 0


async def add(database: Database, pool: str, origin: SandboxSource, hosts: list[str]) -> None:
    """One on each of `hosts`."""
    await database.value(
        """INSERT INTO pooled_vms (id, host, pool, shape, memory_mib)
        SELECT id, host, $3, $4, $5 FROM unnest($1::text[], $2::text[]) AS vm (id, host)""",
        *([new_id() for _ in hosts], hosts, pool, origin.shape, origin.size.memory_mib),
    )


async def mark_ready(database: Database, vm: PooledVm) -> None:
    statement = """UPDATE pooled_vms SET state = 'ready', ready_at = now()
        WHERE id = $1 AND state = 'starting'"""
    await database.value(statement, vm.id)


async def dismiss(database: Database, ids: list[str]) -> None:
    if ids:
        await database.value("UPDATE pooled_vms SET state = 'leaving' WHERE id = ANY ($1)", ids)


async def dismiss_all_on(database: Database, host: str) -> None:
    await database.value("UPDATE pooled_vms SET state = 'leaving' WHERE host = $1", host)


async def dismiss_overflow(database: Database, host: str) -> None:
    """Those for which the host's sandboxes leave no room. One that is starting is slow to end.

    A host with unknown VMs has less room than is counted here, so its last one goes in any case.
    """
    await database.value(
        """UPDATE pooled_vms SET state = 'leaving' WHERE id IN (
            SELECT id FROM hosts, (
                SELECT id, sum(memory_mib) OVER kept AS kept_mib, count(*) OVER kept AS kept_vms,
                    count(*) OVER () AS all_vms
                FROM pooled_vms WHERE host = $1 AND state <> 'leaving'
                WINDOW kept AS (ORDER BY state = 'ready', created_at, id)
            ) AS vm
            WHERE name = $1 AND (
                unknown_vms <> '{}' AND kept_vms = all_vms OR
                used_memory_mib + kept_mib > memory_mib OR used_sandboxes + kept_vms > max_sandboxes
            )
        )""",
        host,
    )


async def forget(database: Database, ids: list[str]) -> None:
    """A spare VM with no row is removed at its host's next heartbeat."""
    if ids:
        await database.value("DELETE FROM pooled_vms WHERE id = ANY ($1)", ids)


async def forget_missing(
    database: Database, host: str, present: list[str], ready_since: datetime | None
) -> list[str]:
    """Forget those that the host should have and does not. Returns the ids of all the others."""
    kept = await database.value(
        """WITH missing AS (
            DELETE FROM pooled_vms WHERE host = $1 AND ready_at < $3 AND id <> ALL ($2)
        ) SELECT array_agg(id) FROM pooled_vms WHERE host = $1 AND id = ANY ($2)""",
        *(host, present, ready_since),
    )
    return list(kept or [])


async def list_all(database: Database) -> list[PooledVm]:
    return await database.all(PooledVm, _ROWS)


async def list_leaving(database: Database, host: str) -> list[PooledVm]:
    return await database.all(PooledVm, f"{_ROWS} WHERE vm.host = $1 AND state = 'leaving'", host)
