"""The sandboxes that failed with their host, and what each of them lost."""

from datetime import datetime

from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import ROWS, SandboxRow


class FailedOnHost(SandboxRow):
    """A sandbox that has failed on a host, and that may since have been recovered."""

    was_fenced: bool
    """The sandbox failed because the host was fenced."""
    awaits_recovery: bool
    saved_before_failure: datetime | None
    lost_seconds: float | None
    volume_loss_at_failure: str | None
    last_outcome: str | None


def cause_of_loss(host: str) -> str:
    """Return the reason that a fence gives to the host's sandboxes. Release 0.1.0 gives it too."""
    return f"Its host, {host}, was lost."


async def record(transaction: Database, host: str) -> None:
    """Record the sandboxes that a fence has failed in this transaction."""
    await transaction.value(
        f"""INSERT INTO host_losses
        SELECT id, host, generation, now(),
            (SELECT last_heartbeat_at FROM hosts WHERE name = host), saved_at, volume_loss
        FROM ({ROWS}) AS sandbox
        WHERE state = 'failed' AND state_changed_at = now() AND host = :host AND reason = :reason
        ON CONFLICT (sandbox_id) DO UPDATE
        SET (host, generation, fenced_at, last_heard_at, saved_at, volume_loss, outcome) = (
            excluded.host, excluded.generation, excluded.fenced_at, excluded.last_heard_at,
            excluded.saved_at, excluded.volume_loss, NULL
        )""",
        host=host,
        reason=cause_of_loss(host),
    )


async def note_outcome(database: Database, host: str, sandbox: FailedOnHost, outcome: str) -> None:
    """Record the result of a recovery, so that the report can be shown again."""
    await database.value(
        """INSERT INTO host_losses AS old
        VALUES (:id, :host, :generation, now(), NULL, :saved_at, :volume_loss, :outcome)
        ON CONFLICT (sandbox_id) DO UPDATE SET outcome = :outcome, host = :host,
            saved_at = :saved_at, volume_loss = :volume_loss,
            fenced_at = CASE WHEN :is_recorded THEN old.fenced_at ELSE now() END,
            last_heard_at = CASE WHEN :is_recorded THEN old.last_heard_at END""",
        id=sandbox.id,
        host=host,
        generation=sandbox.generation,
        saved_at=sandbox.saved_before_failure,
        volume_loss=sandbox.volume_loss_at_failure,
        outcome=outcome,
        is_recorded=sandbox.was_fenced,
    )


async def list_failed(database: Database, host: str) -> list[FailedOnHost]:
    """Return the sandboxes that are failed on the host, and all that its latest loss failed."""
    return await database.all(
        FailedOnHost,
        f"""SELECT sandbox.*, loss.outcome AS last_outcome,
            loss.host IS NOT NULL OR sandbox.reason = :reason IS TRUE AS was_fenced,
            state = 'failed' AND coalesce(loss.generation = sandbox.generation, true)
                AS awaits_recovery,
            CASE WHEN loss.host IS NULL THEN sandbox.saved_at ELSE loss.saved_at END
                AS saved_before_failure,
            CASE WHEN last_heard_at IS NOT NULL
                THEN extract(epoch FROM greatest(last_heard_at, loss.saved_at) - loss.saved_at)
            END AS lost_seconds,
            coalesce(loss.volume_loss, sandbox.volume_loss) AS volume_loss_at_failure
        FROM ({ROWS} WHERE sandbox.state <> 'deleted' AND sandbox.id IN (
            SELECT id FROM sandboxes WHERE state = 'failed' AND host = :host
            UNION SELECT sandbox_id FROM host_losses WHERE host = :host
                AND fenced_at > (SELECT max(fenced_at) FROM host_losses WHERE host = :host)
                    - interval '1 hour'
        )) AS sandbox
        LEFT JOIN host_losses AS loss ON loss.sandbox_id = sandbox.id AND loss.host = :host
            AND (state <> 'failed' OR loss.generation = sandbox.generation)
        WHERE loss.host IS NOT NULL OR sandbox.host = :host
        ORDER BY organisation, project, id""",
        host=host,
        reason=cause_of_loss(host),
    )


async def has_existed(database: Database, host: str) -> bool:
    """Return whether there is or was such a host."""
    query = "SELECT EXISTS (SELECT FROM hosts WHERE name = :host)"
    return bool(await database.value(query, host=host))
