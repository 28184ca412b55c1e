"""Snapshots and bases. Triggers discard a snapshot when nothing holds it any longer."""

from fireyard.model import limits
from fireyard.model.errors import Code, RateLimitError
from fireyard.model.fields import Model
from fireyard.model.fleet import Stranded
from fireyard.model.ids import new_id
from fireyard.model.snapshots import Captured, SnapshotSource, SnapshotTraits, Stored
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_PER_ROUND = 100


class SnapshotRow(SnapshotSource):
    sandbox_id: str
    timeline: int
    host: str


class TraitsCount(Model):
    traits: SnapshotTraits
    snapshots: int
    stored_bytes: int


class Dependants(Stranded):
    """What needs a host that can load snapshots with these traits."""

    traits: SnapshotTraits


async def add(database: Database, sandbox: SandboxRow) -> str:
    """In the same transaction, something must come to hold it."""
    snapshot_id = new_id()
    await database.value(
        """INSERT INTO snapshots (id, organisation_id, sandbox_id, timeline, host)
        VALUES ($1, $2, $3, $4, $5)""",
        *(snapshot_id, sandbox.organisation_id, sandbox.id, sandbox.timeline, sandbox.host),
    )
    return snapshot_id


async def require_quota(
    database: Database, organisation_id: str, replaced: str | None = None
) -> None:
    """A size is known only afterwards. The snapshot that would be `replaced` does not count."""
    most = await database.value(
        """SELECT max_stored_mib FROM organisations WHERE id = $1
        AND used_stored_bytes >= max_stored_mib * $3::bigint
            + coalesce((SELECT bytes FROM snapshots WHERE id = $2 AND holders = 1), 0)""",
        *(organisation_id, replaced, limits.MIB),
    )
    if most is not None:
        raise RateLimitError(
            Code.QUOTA_EXCEEDED,
            f"The organisation has used its quota of {most} MiB of storage. Delete a checkpoint, "
            "suspended sandbox, volume or template, prune the build cache, or ask an operator to "
            "raise the quota.",
        )


async def note_captured(database: Database, captured: Captured, will_be_stored: bool) -> str | None:
    """Return the id under which the snapshot's base is, or is to be, stored.

    Returns None if the snapshot is not to be stored, or was discarded while it was being captured.
    """
    object_id: str | None = await database.value(
        """WITH base AS (
            INSERT INTO bases (object_id, base_id) SELECT $4, $2 WHERE $5
            ON CONFLICT (base_id) WHERE NOT is_discarded DO UPDATE SET used_at = now()
            RETURNING object_id
        ) UPDATE snapshots SET base_id = $2, traits = $3, base_object = (SELECT * FROM base),
            volumes = $6
        WHERE id = $1 AND discarded_at IS NULL RETURNING base_object""",
        *(captured.id, captured.base_id, captured.traits.model_dump(), new_id(), will_be_stored),
        captured.volumes,
    )
    return object_id


async def note_stored(database: Database, sandbox: SandboxRow, stored: Stored) -> None:
    """In the transaction that finishes the sandbox's operation, once it has locked the sandbox."""
    await database.value(
        """WITH charged AS (
            UPDATE organisations SET used_stored_bytes = used_stored_bytes + $4 WHERE id = $1
            RETURNING id
        ) UPDATE snapshots SET sha256 = $3, bytes = $4 FROM charged WHERE snapshots.id = $2""",
        *(sandbox.organisation_id, sandbox.pending_snapshot_id, stored.sha256, stored.bytes),
    )


async def find(database: Database, snapshot_id: str | None) -> SnapshotRow | None:
    """None too if it was never captured."""
    query = "SELECT * FROM snapshots WHERE id = $1 AND traits IS NOT NULL"
    return await database.one(SnapshotRow, query, snapshot_id)


async def list_discarded_among(database: Database, ids: list[str]) -> list[str]:
    """Return those of a host's snapshots that nothing holds, including any that have no row.

    A capture or a fetch can finish after the snapshot's row has been removed. A row is added
    before its snapshot is captured, so a host's copy that has no row can never be asked for.

    A host that lists a discarded snapshot may still be uploading it. Removal of the object is
    therefore put off, or the upload could finish afterwards and leave an object with no row.
    """
    if not ids:
        return []
    found = await database.value(
        """WITH postponed AS (
            UPDATE snapshots SET discarded_at = clock_timestamp()
            WHERE id = ANY ($1) AND discarded_at IS NOT NULL AND sha256 IS NULL
        ) SELECT array_agg(listed) FROM unnest($1::text[]) AS listed
        WHERE NOT EXISTS (SELECT FROM snapshots WHERE id = listed AND discarded_at IS NULL)""",
        ids,
    )
    return list(found or [])


async def count_by_traits(database: Database) -> list[TraitsCount]:
    return await database.all(
        TraitsCount,
        """SELECT traits || '{"guest_bundle": ""}' AS traits, count(*) AS snapshots,
            sum(bytes) AS stored_bytes
        FROM snapshots WHERE discarded_at IS NULL AND sha256 IS NOT NULL GROUP BY 1 ORDER BY 1""",
    )


async def count_dependants(database: Database, ignored_checkpoint: str) -> list[Dependants]:
    return await database.all(
        Dependants,
        """SELECT traits || '{"guest_bundle": ""}' AS traits, sum(is_sandbox) AS sandboxes,
            sum(1 - is_sandbox) AS checkpoints
        FROM snapshots JOIN (
            SELECT snapshot_id, 1 AS is_sandbox FROM sandboxes WHERE state = 'suspended'
            UNION ALL SELECT snapshot_id, 0 FROM checkpoints WHERE name <> $1
        ) AS dependant ON snapshot_id = id WHERE traits IS NOT NULL GROUP BY 1 ORDER BY 1""",
        ignored_checkpoint,
    )


async def list_removable(database: Database, older_than_seconds: float) -> list[str]:
    """Those that no backup still young enough to be restored can refer to.

    A host that is briefly away may be in the middle of an upload, and is waited for.
    """
    found = await database.value(
        """SELECT array_agg(id) FROM (
            SELECT id FROM snapshots WHERE discarded_at < now() - make_interval(secs => $1)
                AND NOT EXISTS (
                    SELECT FROM hosts WHERE last_heartbeat_at
                    BETWEEN now() - interval '1 hour' AND discarded_at + interval '1 second'
                )
            LIMIT $2
        ) AS old""",
        *(older_than_seconds, _PER_ROUND),
    )
    return list(found or [])


async def forget(database: Database, snapshot_id: str) -> None:
    await database.value("DELETE FROM snapshots WHERE id = $1", snapshot_id)


async def discard_unused_bases(database: Database, older_than_seconds: float) -> list[str]:
    """Returns the objects to remove. A base that is needed again is stored under a new id."""
    found = await database.value(
        """WITH discarded AS (
            UPDATE bases SET is_discarded = true WHERE used_at < now() - make_interval(secs => $1)
                AND NOT EXISTS (SELECT FROM snapshots WHERE base_object = object_id)
            RETURNING object_id
        ) SELECT array_agg(object_id) FROM discarded""",
        older_than_seconds,
    )
    return list(found or [])


async def forget_base(database: Database, object_id: str) -> None:
    await database.value("DELETE FROM bases WHERE object_id = $1", object_id)
