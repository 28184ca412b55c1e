"""When each sandbox was last used, and the facts that the idle policy decides on."""

from collections.abc import Collection

from fireyard.model.fields import Model
from fireyard.model.sandboxes import IdlePolicy, State
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import ROWS, Operation, SandboxRow, change

# One of the sandbox's timers has run out. This filter only saves control from reading every row.
# tests/store/test_idle_candidates.py checks that the filter hides nothing that is due.
_HAS_TIMER_RUN_OUT = """expires_at < now()
    OR date_part('epoch', now() - active_at) >= (idle ->> 'delete_after')::integer
    OR state IN ('running', 'paused') AND (
        suspends_at <= now()
        OR date_part('epoch', now() - active_at) >= least(
            (idle ->> 'suspend_after')::integer,
            CASE state WHEN 'running' THEN (idle ->> 'pause_after')::integer END
        )
    )"""
# The condition of a partial index, which leaves out most suspended sandboxes.
_HAS_TIMER = """state <> 'deleted' AND (
    state IN ('running', 'paused') OR expires_at IS NOT NULL OR idle ->> 'delete_after' IS NOT NULL
)"""
_ROWS_WITH_FACTS = f"""SELECT *, quarantine IS NOT NULL AS is_quarantined,
        (SELECT extract(epoch FROM now() - gap_ended_at) FROM continuity) AS seconds_since_outage
    FROM ({ROWS}) AS sandbox"""


class IdleFacts(Model):
    """All that the idle policy needs to know about a sandbox, by the database's clock."""

    id: str
    state: State
    operation: Operation | None
    is_quarantined: bool
    host_is_lost: bool
    idle: IdlePolicy
    idle_seconds: float
    has_expired: bool
    has_timed_out: bool
    may_save: bool
    seconds_since_outage: float | None
    """None if there has been no outage."""


class IdleSandbox(SandboxRow, IdleFacts):
    """A whole row, with the idle policy's facts from the same moment."""


async def note(database: Database, sandbox_id: str, keeps_awake: bool = False) -> SandboxRow | None:
    """Record activity now. `keeps_awake` says that a `keep_awake` command has been started."""
    return await change(
        database,
        """UPDATE sandboxes SET active_at = now(), may_keep_awake = may_keep_awake OR :keeps_awake
        WHERE id = :sandbox_id AND state <> 'deleted'""",
        sandbox_id=sandbox_id,
        keeps_awake=keeps_awake,
    )


async def postpone_saving(database: Database, sandbox_id: str, seconds: float) -> None:
    """Let no automatic save of the sandbox begin for that many seconds."""
    statement = """UPDATE sandboxes SET save_again_at = now() + make_interval(secs => :seconds)
        WHERE id = :sandbox_id"""
    await database.value(statement, sandbox_id=sandbox_id, seconds=seconds)


async def list_candidates(
    database: Database, skipped: Collection[str], limit: int
) -> list[IdleFacts]:
    """Return sandboxes that may be due for an action, taking one from each organisation in turn."""
    return await database.all(
        IdleFacts,
        f"""WITH chosen AS (
            SELECT id, row_number() OVER (PARTITION BY organisation_id) AS turn FROM sandboxes
            WHERE {_HAS_TIMER} AND ({_HAS_TIMER_RUN_OUT})
                AND id NOT IN (SELECT unnest(:skipped::text[]))
            ORDER BY turn LIMIT :limit
        ) SELECT {", ".join(IdleFacts.model_fields)}
        FROM chosen JOIN ({_ROWS_WITH_FACTS}) AS sandbox USING (id) ORDER BY turn""",
        skipped=list(skipped),
        limit=limit,
    )


async def list_with_facts(database: Database, ids: list[str]) -> list[IdleSandbox]:
    """Return the current rows of these sandboxes, in the order of `ids`."""
    if not ids:
        return []
    query = f"{_ROWS_WITH_FACTS} WHERE id = ANY (:ids) ORDER BY array_position(:ids, id)"
    return await database.all(IdleSandbox, query, ids=ids)
