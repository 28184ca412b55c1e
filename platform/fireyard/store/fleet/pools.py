"""Warm pools: their specifications, targets and statistics."""

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.pools import PoolInfo, PoolSpec
from fireyard.model.sandboxes import MachineSize
from fireyard.store.database import WITHOUT_WAITING, Database
from fireyard.store.lifecycle.inserts import SandboxSource

_ROWS = """
    SELECT *, extract(epoch FROM now() - observed_at) AS unobserved_seconds,
        start_again_at > now() IS NOT TRUE AS may_start
    FROM pools, LATERAL (
        SELECT count(*) FILTER (WHERE state = 'ready') AS ready,
            count(*) FILTER (WHERE state = 'starting') AS starting
        FROM pooled_vms WHERE pool = name
    ) AS vms"""


class PoolRow(Model):
    """A pool and its VM counts. `declared` is its specification in control's settings, if any."""

    name: str
    spec: PoolSpec
    declared: PoolSpec | None
    shape: str | None
    generic_shape: str | None
    size: MachineSize | None
    hits: int
    misses: int
    arrivals_seen: int
    unobserved_seconds: float
    demand: dict[str, object]
    target: int
    problem: str | None
    refill_seconds: float | None
    start_error: str | None
    may_start: bool
    ready: int
    starting: int

    @property
    def info(self) -> PoolInfo:
        """Return the pool as the API shows it."""
        return PoolInfo(
            **self.spec.model_dump(),
            **self.model_dump(include={"name", "target", "ready", "starting", "hits", "misses"}),
            is_declared=self.declared is not None,
            problem=self.problem or (self.start_error if self.ready < self.target else None),
        )


async def put(database: Database, name: str, spec: PoolSpec) -> bool:
    """Add or replace a pool. Returns False if that would exceed the limit on pools."""
    added = await database.value(
        """INSERT INTO pools (name, spec) SELECT :name, :spec
        WHERE (SELECT count(*) FROM pools WHERE name <> :name) < :most
        ON CONFLICT (name) DO UPDATE SET spec = :spec, start_again_at = NULL RETURNING true""",
        name=name,
        spec=spec.model_dump(),
        most=limits.POOLS,
    )
    return bool(added)


async def declare(database: Database, specs: dict[str, PoolSpec]) -> None:
    """Make these the declared pools.

    A pool whose declaration is unchanged keeps any changes that were made through the API.
    """
    await database.value(
        """WITH dropped AS (
            DELETE FROM pools WHERE declared IS NOT NULL AND NOT :specs::jsonb ? name
        ) INSERT INTO pools (name, spec, declared) SELECT key, value, value FROM jsonb_each(:specs)
        ON CONFLICT (name) DO UPDATE SET spec = excluded.spec, declared = excluded.declared
        WHERE pools.declared IS DISTINCT FROM excluded.declared""",
        specs={name: spec.model_dump(exclude_defaults=True) for name, spec in specs.items()},
    )


async def delete(database: Database, name: str) -> None:
    """Delete a pool, unless control's settings declare it."""
    await database.value("DELETE FROM pools WHERE name = :name AND declared IS NULL", name=name)


async def find(database: Database, name: str) -> PoolRow | None:
    """Return the pool of that name."""
    return await database.one(PoolRow, f"{_ROWS} WHERE name = :name", name=name)


async def list_all(database: Database) -> list[PoolRow]:
    """Return every pool, in order of name."""
    return await database.all(PoolRow, f"{_ROWS} ORDER BY name")


async def add_arrivals(
    database: Database, shape: str, generic_shape: str | None, hits: int, misses: int
) -> None:
    """Add to the hits and misses of the pools with that pool key, or else of the generic pools."""
    await database.value(
        """UPDATE pools SET hits = hits + :hits, misses = misses + :misses
        WHERE shape = :shape OR generic_shape = :generic_shape
            AND NOT EXISTS (SELECT FROM pools WHERE shape = :shape)""",
        shape=shape,
        generic_shape=generic_shape,
        hits=hits,
        misses=misses,
    )


async def note_observed(
    database: Database,
    pool: PoolRow,
    source: SandboxSource | None,
    demand: dict[str, object],
    target: int,
    problem: str | None,
) -> None:
    """Store the results of the pool controller's pass over this row."""
    await database.value(
        """UPDATE pools SET shape = :shape, size = :size, demand = :demand, target = :target,
            generic_shape = :generic_shape, problem = :problem, arrivals_seen = :arrivals,
            observed_at = now(),
            refill_seconds = nullif(refill_seconds, :refill_seconds)
        WHERE name = :name""",
        name=pool.name,
        shape=source and source.shape,
        generic_shape=source and source.offered_shape,
        size=source and source.size.model_dump(),
        demand=demand,
        target=target,
        problem=problem,
        arrivals=pool.hits + pool.misses,
        refill_seconds=pool.refill_seconds,
    )


async def note_refilled(database: Database, name: str, seconds: float) -> None:
    """Record how long a VM took to start, and clear the pool's start error."""
    statement = f"""UPDATE pools SET refill_seconds = :seconds, start_error = NULL
        WHERE name = :name RETURNING {WITHOUT_WAITING}"""
    await database.value(statement, name=name, seconds=seconds)


async def note_start_failed(
    database: Database, name: str, error: str, pause_seconds: float
) -> None:
    """Record why a VM did not start, and start no other for `pause_seconds`."""
    await database.value(
        """UPDATE pools SET start_error = :error,
            start_again_at = now() + make_interval(secs => :pause_seconds)
        WHERE name = :name""",
        name=name,
        error=error.replace("\0", ""),
        pause_seconds=pause_seconds,
    )
