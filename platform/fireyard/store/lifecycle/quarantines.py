"""The mark of quarantine. Triggers refuse what it forbids."""

from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import ROWS, SandboxRow, change


async def impose(
    database: Database, sandbox_id: str, reason: str, by_operator: bool
) -> SandboxRow | None:
    """A second one keeps the first one's time, reason and evidence."""
    return await change(
        database,
        """UPDATE sandboxes SET egress_changes = egress_changes + 1,
            quarantine = coalesce(quarantine, jsonb_build_object('at', now(), 'reason', $2::text))
                || jsonb_build_object(
                    'by_operator', $3 OR (quarantine -> 'by_operator')::boolean IS TRUE
                )
        WHERE id = $1 AND state NOT IN ('creating', 'deleted')""",
        *(sandbox_id, reason, by_operator),
    )


async def note_evidence(database: Database, sandbox_id: str, checkpoint_id: str) -> None:
    await database.value(
        """UPDATE sandboxes
        SET quarantine = quarantine || jsonb_build_object('checkpoint', $2::text) WHERE id = $1""",
        *(sandbox_id, checkpoint_id),
    )


async def lift(database: Database, sandbox_id: str, by_operator: bool) -> SandboxRow | None:
    """None if it takes an operator."""
    return await change(
        database,
        """UPDATE sandboxes SET quarantine = NULL, egress_changes = egress_changes + 1,
            active_at = CASE WHEN quarantine IS NULL THEN active_at ELSE now() END
        WHERE id = $1 AND ($2 OR (quarantine -> 'by_operator')::boolean IS NOT TRUE)""",
        *(sandbox_id, by_operator),
    )


async def list_unfinished(database: Database) -> list[SandboxRow]:
    return await database.all(
        SandboxRow,
        f"""SELECT * FROM ({ROWS} WHERE sandbox.quarantine IS NOT NULL) AS sandbox
        WHERE operation IS NULL AND NOT (holds_host AND host_is_lost) AND (
            state = 'running' OR state <> 'failed' AND may_save AND NOT quarantine ? 'checkpoint'
        )""",
    )
