"""Which sandboxes are due for a background save, and how far saves have fallen behind."""

from datetime import datetime

from fireyard.model.fields import Model
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import CHECKPOINT_EVERY, SAVED_AT, SandboxRow

# A paused sandbox that has been saved since it was paused has nothing more to save.
_UNSAVED = f"""SELECT sandbox.*, hosts.usage ->> 'pressure' AS pressure,
        {CHECKPOINT_EVERY} AS interval_seconds,
        date_part('epoch', now() - greatest({SAVED_AT}, started_at)) AS unsaved_seconds
    FROM sandboxes AS sandbox JOIN hosts ON hosts.name = sandbox.host AND lost_at IS NULL
    LEFT JOIN snapshots AS snapshot ON snapshot.id = snapshot_id AND snapshot.sha256 IS NOT NULL
    WHERE state IN ('running', 'paused') AND quarantine IS NULL
        AND (state = 'running' OR ({SAVED_AT} >= paused_at) IS NOT TRUE)"""


class DueSave(Model):
    """A sandbox whose interval has passed since its last save."""

    id: str
    host: str
    organisation_id: str
    now: datetime
    """The database's time."""


async def list_due(database: Database, per_organisation_and_host: int) -> list[DueSave]:
    """Return the due sandboxes, taking the most overdue of each organisation in turn."""
    return await database.all(
        DueSave,
        f"""SELECT id, host, organisation_id, now() FROM (
            SELECT *, row_number() OVER (
                PARTITION BY host, organisation_id ORDER BY interval_seconds - unsaved_seconds
            ) AS turn FROM ({_UNSAVED}) AS sandbox
            WHERE unsaved_seconds >= interval_seconds AND operation IS NULL
                AND pressure IS DISTINCT FROM 'critical'
                -- After a failure, a move or an idle suspend gets the first chance.
                AND save_again_at > now() - interval '5 seconds' IS NOT TRUE
        ) AS due WHERE turn <= :limit ORDER BY turn, interval_seconds - unsaved_seconds""",
        limit=per_organisation_and_host,
    )


async def list_saving_organisations(database: Database, host: str) -> list[str]:
    """Return the organisation of each background save that is in progress on the host."""
    query = """SELECT array_agg(organisation_id) FROM sandboxes WHERE host = :host AND holds_host
        AND operation = 'save' AND operation_detail ->> 'automatic' = 'background'"""
    return list(await database.value(query, host=host) or [])


async def note_unchanged(database: Database, sandbox: SandboxRow, at: datetime) -> None:
    """Record that the sandbox's last save still held all its state at that time."""
    statement = """WITH unchanged AS (
        UPDATE snapshots SET current_at = :at WHERE id = :snapshot_id
            AND EXISTS (SELECT FROM sandboxes WHERE id = :sandbox_id AND sequence = :sequence)
        RETURNING volumes
    ) UPDATE volumes SET saved_at = :at FROM unchanged, attachments
    WHERE volume_id = id AND sandbox_id = :sandbox_id AND is_writer
        AND version = unchanged.volumes[slot + 1]"""
    await database.value(
        statement,
        snapshot_id=sandbox.snapshot_id,
        sandbox_id=sandbox.id,
        sequence=sandbox.sequence,
        at=at,
    )


async def count_behind(database: Database, grace_seconds: float) -> int:
    """Count the sandboxes whose next save is overdue by more than `grace_seconds`."""
    query = f"""SELECT count(*) FROM ({_UNSAVED}) AS sandbox
        WHERE unsaved_seconds > interval_seconds + :grace_seconds::float"""
    return int(await database.value(query, grace_seconds=grace_seconds))
