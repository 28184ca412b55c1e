"""The progress of a step: `pending` until its capture, `uploading`, and then `stored`.

Steps that are pending at the same time share one snapshot, so the statements work by snapshot.
"""

from typing import Literal

from fireyard.model import limits
from fireyard.store.database import Database
from fireyard.store.history.steps import NOT_KEPT, StepSettings, StepState
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import stored_objects

UPLOADS_ON_HOST = """SELECT FROM steps JOIN snapshots ON snapshots.id = snapshot_id
    WHERE steps.status = 'uploading' AND snapshots.host = :name"""
"""The steps of which only the host `:name` has a copy."""

_SANDBOXES_PER_PASS = 1000


async def list_unstored(database: Database, sandbox_id: str) -> list[StepState]:
    """Return a sandbox's pending and uploading steps, oldest first."""
    query = """SELECT step, timeline, status, problem, snapshot_id FROM steps
        WHERE sandbox_id = :sandbox_id AND status IN ('pending', 'uploading') ORDER BY step"""
    return await database.all(StepState, query, sandbox_id=sandbox_id)


async def find_next_upload(database: Database, sandbox_id: str) -> StepState | None:
    """Return the oldest uploading step that is not waiting after a failure."""
    query = """SELECT * FROM steps WHERE sandbox_id = :sandbox_id AND status = 'uploading'
        AND retry_at <= now() ORDER BY step LIMIT 1"""
    return await database.one(StepState, query, sandbox_id=sandbox_id)


async def list_sandboxes_with_work(database: Database) -> list[str]:
    """Return the ids of some sandboxes with a step to capture or to upload."""
    ids: list[str] = await database.value(
        """SELECT ARRAY(
            SELECT sandbox_id FROM steps JOIN sandboxes ON sandboxes.id = sandbox_id
            WHERE status IN ('pending', 'uploading') AND retry_at <= now() AND state <> 'creating'
            GROUP BY 1 ORDER BY min(retry_at) LIMIT :limit
        )""",
        limit=_SANDBOXES_PER_PASS,
    )
    return ids


async def has_uploads_on(database: Database, host: str) -> bool:
    """Return whether the host has the only copy of any step."""
    return bool(await database.value(f"SELECT EXISTS ({UPLOADS_ON_HOST})", name=host))


async def assign_snapshot(
    transaction: Database, sandbox: SandboxRow, snapshot_id: str, replaced: str | None = None
) -> bool:
    """Give a snapshot to the pending steps that came before it. Returns False if there is none.

    Only steps that have no snapshot, or that have the snapshot `replaced`, are changed.
    """
    await stored_objects.lock_organisation(transaction, sandbox.organisation_id)
    copies = [volume.model_copy(update={"is_copy": True}) for volume in sandbox.volumes]
    settings = StepSettings(size=sandbox.size, env=sandbox.env, volumes=copies)
    return bool(
        await transaction.value(
            """UPDATE steps SET snapshot_id = :snapshot_id, settings = :settings
            WHERE sandbox_id = :sandbox_id AND status = 'pending' AND timeline = :timeline
                AND snapshot_id IS NOT DISTINCT FROM :replaced
                AND step <= (SELECT after_step FROM snapshots WHERE id = :snapshot_id)
            RETURNING true""",
            sandbox_id=sandbox.id,
            timeline=sandbox.timeline,
            snapshot_id=snapshot_id,
            replaced=replaced,
            settings=settings.model_dump(mode="json"),
        )
    )


async def note_captured(database: Database, sandbox: SandboxRow, snapshot_id: str) -> None:
    """Record that the sandbox's host has taken the snapshot, and which commands overlapped."""
    await database.value(
        """WITH located AS (
            UPDATE snapshots SET host = :host WHERE id = :snapshot_id RETURNING sha256
        ) UPDATE steps SET captured_at = now(), retry_at = now(), problem = NULL,
            status = CASE WHEN (SELECT sha256 FROM located) IS NULL
                THEN 'uploading' ELSE 'stored' END,
            overlaps_with = ARRAY(
                SELECT id FROM command_log AS other
                WHERE other.sandbox_id = :sandbox_id AND id IS DISTINCT FROM command_id AND (
                    other.reason IS NULL
                    OR other.exit_code IS NOT NULL AND other.ended_at > steps.started_at
                ) ORDER BY number LIMIT :most
            )
        WHERE snapshot_id = :snapshot_id AND status = 'pending'""",
        sandbox_id=sandbox.id,
        snapshot_id=snapshot_id,
        host=sandbox.host,
        most=limits.STEP_OVERLAPS,
    )


async def note_stored(database: Database, snapshot_id: str) -> None:
    """Record that the snapshot is in the object store."""
    statement = """UPDATE steps SET status = 'stored', problem = NULL
        WHERE snapshot_id = :snapshot_id AND status = 'uploading'"""
    await database.value(statement, snapshot_id=snapshot_id)


async def postpone(database: Database, snapshot_id: str, problem: str, seconds: float) -> None:
    """Record why an upload failed, and when to try again."""
    await database.value(
        """UPDATE steps SET problem = :problem, retry_at = now() + make_interval(secs => :seconds)
        WHERE snapshot_id = :snapshot_id AND status = 'uploading'""",
        snapshot_id=snapshot_id,
        problem=problem,
        seconds=seconds,
    )


async def give_up(
    database: Database,
    sandbox: SandboxRow,
    step: StepState,
    status: Literal["lost", "over_quota"],
    problem: str,
) -> None:
    """Record that a step will not be kept, unless the step has progressed since it was read."""
    async with database.transaction() as transaction:
        await stored_objects.lock_organisation(transaction, sandbox.organisation_id)
        await transaction.value(
            f"""UPDATE steps SET status = :status, problem = :problem, {NOT_KEPT}
            WHERE sandbox_id = :sandbox_id AND step = :step AND status = :earlier_status""",
            sandbox_id=sandbox.id,
            step=step.step,
            earlier_status=step.status,
            status=status,
            problem=problem,
        )


async def lose_uploads_on(database: Database, host: str, problem: str) -> None:
    """Give up the steps of which only a fenced host had a copy."""
    await database.value(
        f"""UPDATE steps SET status = 'lost', problem = :problem, {NOT_KEPT}
        WHERE status = 'uploading'
            AND snapshot_id IN (SELECT id FROM snapshots WHERE host = :host)""",
        host=host,
        problem=problem,
    )


async def lose_old_uploads(database: Database, seconds: float) -> None:
    """Give up the steps that have failed to upload for so long that their hosts drop them."""
    await database.value(
        f"""UPDATE steps SET status = 'lost', {NOT_KEPT}
        WHERE status = 'uploading' AND captured_at < now() - make_interval(secs => :seconds)""",
        seconds=seconds,
    )
