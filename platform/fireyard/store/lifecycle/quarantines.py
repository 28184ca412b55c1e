"""Marking sandboxes as quarantined. Triggers reject the changes that quarantine forbids."""

from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import ROWS, SandboxRow, change


async def impose(
    database: Database, sandbox_id: str, reason: str, by_operator: bool
) -> SandboxRow | None:
    """Quarantine a sandbox. Returns None if it is still being created, or is deleted.

    A repeat keeps the first quarantine's time, reason and evidence.
    """
    return await change(
        database,
        """UPDATE sandboxes SET egress_changes = egress_changes + 1,
            quarantine = coalesce(
                quarantine, jsonb_build_object('at', now(), 'reason', :reason::text)
            ) || jsonb_build_object(
                'by_operator', :by_operator OR (quarantine -> 'by_operator')::boolean IS TRUE
            )
        WHERE id = :sandbox_id AND state NOT IN ('creating', 'deleted')""",
        sandbox_id=sandbox_id,
        reason=reason,
        by_operator=by_operator,
    )


async def note_evidence(database: Database, sandbox_id: str, checkpoint_id: str) -> None:
    """Record the checkpoint that preserves the quarantined sandbox's state."""
    await database.value(
        """UPDATE sandboxes
        SET quarantine = quarantine || jsonb_build_object('checkpoint', :checkpoint_id::text)
        WHERE id = :sandbox_id""",
        sandbox_id=sandbox_id,
        checkpoint_id=checkpoint_id,
    )


async def lift(database: Database, sandbox_id: str, by_operator: bool) -> SandboxRow | None:
    """End a quarantine. Returns None if an operator imposed it and the caller is no operator."""
    return await change(
        database,
        """UPDATE sandboxes SET quarantine = NULL, egress_changes = egress_changes + 1,
            active_at = CASE WHEN quarantine IS NULL THEN active_at ELSE now() END
        WHERE id = :sandbox_id
            AND (:by_operator OR (quarantine -> 'by_operator')::boolean IS NOT TRUE)""",
        sandbox_id=sandbox_id,
        by_operator=by_operator,
    )


async def list_unfinished(database: Database) -> list[SandboxRow]:
    """Return the quarantined sandboxes that still have to be paused or checkpointed."""
    return await database.all(
        SandboxRow,
        f"""SELECT * FROM ({ROWS} WHERE sandbox.quarantine IS NOT NULL) AS sandbox
        WHERE operation IS NULL AND NOT (holds_host AND host_is_lost) AND (
            state = 'running' OR state <> 'failed' AND may_save AND NOT quarantine ? 'checkpoint'
        )""",
    )
