"""Warm pools: what each is meant to hold, and how it has fared."""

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
    name: str
    spec: PoolSpec
    declared: PoolSpec | None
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
        return PoolInfo(
            **self.spec.model_dump(),
            **self.model_dump(include={"name", "target", "ready", "starting", "hits", "misses"}),
            is_declared=self.declared is not None,
            problem=self.problem or (self.start_error if self.ready < self.target else None),
        )


async def put(database: Database, name: str, spec: PoolSpec) -> bool:
    """Returns False if it would be one pool too many."""
    added = await database.value(
        """INSERT INTO pools (name, spec) SELECT $1, $2
        WHERE (SELECT count(*) FROM pools WHERE name <> $1) < $3
        ON CONFLICT (name) DO UPDATE SET spec = $2, start_again_at = NULL RETURNING true""",
        *(name, spec.model_dump(), limits.POOLS),
    )
    return bool(added)


async def declare(database: Database, specs: dict[str, PoolSpec]) -> None:
    """Make these the declared pools. One whose declaration is the same keeps any changes to it."""
    await database.value(
        """WITH dropped AS (DELETE FROM pools WHERE declared IS NOT NULL AND NOT $1::jsonb ? name)
        INSERT INTO pools (name, spec, declared) SELECT key, value, value FROM jsonb_each($1)
        ON CONFLICT (name) DO UPDATE SET spec = excluded.spec, declared = excluded.declared
        WHERE pools.declared IS DISTINCT FROM excluded.declared""",
        {name: spec.model_dump(exclude_defaults=True) for name, spec in specs.items()},
    )


async def delete(database: Database, name: str) -> None:
    await database.value("DELETE FROM pools WHERE name = $1 AND declared IS NULL", name)


async def find(database: Database, name: str) -> PoolRow | None:
    return await database.one(PoolRow, f"{_ROWS} WHERE name = $1", name)


async def list_all(database: Database) -> list[PoolRow]:
    return await database.all(PoolRow, f"{_ROWS} ORDER BY name")


async def add_arrivals(database: Database, shape: str, hits: int, misses: int) -> None:
    statement = "UPDATE pools SET hits = hits + $2, misses = misses + $3 WHERE shape = $1"
    await database.value(statement, shape, hits, misses)


async def note_observed(
    database: Database,
    pool: PoolRow,
    origin: SandboxSource | None,
    demand: dict[str, object],
    target: int,
    problem: str | None,
) -> None:
    await database.value(
        """UPDATE pools SET shape = $2, size = $3, demand = $4, target = $5, problem = $6,
            arrivals_seen = $7, observed_at = now(), refill_seconds = nullif(refill_seconds, $8)
        WHERE name = $1""",
        *(pool.name, origin and origin.shape, origin and origin.size.model_dump()),
        *(demand, target, problem, pool.hits + pool.misses, pool.refill_seconds),
    )


async def note_refilled(database: Database, name: str, seconds: float) -> None:
    statement = f"""UPDATE pools SET refill_seconds = $2, start_error = NULL WHERE name = $1
        RETURNING {WITHOUT_WAITING}"""
    await database.value(statement, name, seconds)


async def note_start_failed(
    database: Database, name: str, error: str, pause_seconds: float
) -> None:
    await database.value(
        """UPDATE pools SET start_error = $2, start_again_at = now() + make_interval(secs => $3)
        WHERE name = $1""",
        *(name, error.replace("\0", ""), pause_seconds),
    )
