"""The counts of each API key's requests."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import datetime

from fireyard.model.key_activity import KeyRequests
from fireyard.store.database import Database


@dataclass
class Tally:
    """Requests of one key, to one route, about one sandbox. `sandbox_id` may be empty."""

    key_id: str
    sandbox_id: str
    action: str
    first_at: datetime
    last_at: datetime
    requests: int = 0
    failures: int = 0


async def add(database: Database, tallies: Iterable[Tally]) -> None:
    """Add to the counts. Rows are locked in a fixed order, so replicas cannot deadlock."""
    ordered = sorted(tallies, key=lambda tally: (tally.key_id, tally.sandbox_id, tally.action))
    await database.run_for_each(
        """INSERT INTO key_requests AS old VALUES (
            :key_id, :sandbox_id, :action, date_trunc('hour', :last_at::timestamptz),
            :requests, :failures, :first_at, :last_at
        ) ON CONFLICT (key_id, sandbox_id, action, hour) DO UPDATE
        SET requests = old.requests + :requests, failures = old.failures + :failures,
            first_at = least(old.first_at, :first_at), last_at = greatest(old.last_at, :last_at)""",
        map(asdict, ordered),
    )


async def list_after(
    database: Database, key_ids: list[str], since: datetime, after: tuple[str, str, str], limit: int
) -> list[KeyRequests]:
    """Return a page of the keys' requests, in order of key, sandbox and route."""
    after_key, after_sandbox, after_action = after
    return await database.all(
        KeyRequests,
        """SELECT key_id, nullif(sandbox_id, '') AS sandbox, action, sum(requests) AS requests,
            sum(failures) AS failures, min(first_at) AS first_at, max(last_at) AS last_at
        FROM key_requests WHERE key_id = ANY (:key_ids) AND last_at >= :since
            AND (key_id, sandbox_id, action) > (:after_key, :after_sandbox, :after_action)
        GROUP BY key_id, sandbox_id, action ORDER BY key_id, sandbox_id, action LIMIT :limit""",
        key_ids=key_ids,
        since=since,
        after_key=after_key,
        after_sandbox=after_sandbox,
        after_action=after_action,
        limit=limit,
    )


async def purge(database: Database, older_than_seconds: float) -> None:
    """Delete a batch of old counts."""
    await database.value(
        """DELETE FROM key_requests WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM key_requests
            WHERE hour < now() - make_interval(secs => :seconds) - interval '1 hour' LIMIT 10000
        ))""",
        seconds=older_than_seconds,
    )
