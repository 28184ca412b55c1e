"""When each sandbox was last used, and what its policy makes due."""

from collections.abc import Collection
from typing import Literal

from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import ROWS, SandboxRow, change

# This rules out nearly every row, before any is joined or judged. It must let through whatever a
# branch of `list_due` would take, so a new branch needs a term here.
_MAY_BE_DUE = """least(expires_at, suspends_at) <= now() OR checkpoint_every IS NOT NULL
    OR date_part('epoch', now() - active_at) >= least(
        (idle ->> 'pause_after')::integer,
        (idle ->> 'suspend_after')::integer,
        (idle ->> 'delete_after')::integer
    )"""


class DueSandbox(SandboxRow):
    due: Literal["expire", "delete", "time_out", "suspend", "pause", "checkpoint"]


async def note(database: Database, sandbox_id: str, keeps_awake: bool = False) -> SandboxRow | None:
    return await change(
        database,
        """UPDATE sandboxes SET active_at = now(), may_keep_awake = may_keep_awake OR $2
        WHERE id = $1 AND state <> 'deleted'""",
        sandbox_id,
        keeps_awake,
    )


async def put_off_saving(database: Database, sandbox_id: str, seconds: float) -> None:
    query = "UPDATE sandboxes SET save_again_at = now() + make_interval(secs => $2) WHERE id = $1"
    await database.value(query, sandbox_id, seconds)


async def list_due(
    database: Database, grace_seconds: float, skipped: Collection[str], limit: int
) -> list[DueSandbox]:
    """Return sandboxes that are due for some action, taking one from each organisation in turn.

    An outage may hide activity, or a longer lifetime, so no time before its end counts as idle.
    A sandbox whose E2B time-out has passed and that cannot be saved is at least paused. A paused
    sandbox is not checkpointed again if nothing has happened since the last time.
    """
    return await database.all(
        DueSandbox,
        f"""WITH judged AS (
            SELECT id, organisation_id, CASE
                WHEN expires_at < now() AND since_gap < $2::float IS NOT TRUE
                    AND quarantine IS NULL THEN 'expire'
                WHEN operation IS NOT NULL THEN NULL
                WHEN seen_idle > (idle ->> 'delete_after')::integer AND quarantine IS NULL
                    THEN 'delete'
                WHEN state NOT IN ('running', 'paused') OR host_is_lost THEN NULL
                WHEN may_save AND has_lapsed THEN 'time_out'
                WHEN state = 'running' AND has_lapsed THEN 'pause'
                WHEN may_save AND seen_idle > (idle ->> 'suspend_after')::integer THEN 'suspend'
                WHEN state = 'running' AND seen_idle > (idle ->> 'pause_after')::integer
                    THEN 'pause'
                WHEN may_save AND (state = 'running' OR saved_at IS NULL OR saved_at < paused_at)
                    AND now() - coalesce(saved_at, created_at) > checkpoint_every * interval '1 s'
                    THEN 'checkpoint'
            END AS due
            FROM ({ROWS}) AS sandbox,
                (SELECT extract(epoch FROM now() - gap_ended_at) FROM continuity) gap (since_gap),
                LATERAL (SELECT least(idle_seconds, since_gap) AS seen_idle) AS facts
            WHERE state <> 'deleted' AND (
                state IN ('running', 'paused')
                OR expires_at IS NOT NULL OR idle ->> 'delete_after' IS NOT NULL
            ) AND ({_MAY_BE_DUE}) AND id <> ALL ($3)
        ), chosen AS (
            SELECT id, due, row_number() OVER (PARTITION BY organisation_id) AS turn
            FROM judged WHERE due IS NOT NULL ORDER BY turn LIMIT $1
        ) SELECT * FROM chosen JOIN ({ROWS}) AS sandbox USING (id) ORDER BY turn""",
        *(limit, grace_seconds, list(skipped)),
    )
