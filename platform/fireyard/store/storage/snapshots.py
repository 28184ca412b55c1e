"""Snapshots, and the boot snapshots (the table `bases`) that they are stored as changes to.

Triggers count each snapshot's references, and discard the snapshot when the last one goes.
"""

from fireyard.model import limits
from fireyard.model.errors import Code, RateLimitError
from fireyard.model.fields import Model
from fireyard.model.fleet import Stranded
from fireyard.model.ids import new_id
from fireyard.model.snapshots import Captured, SnapshotSource, SnapshotTraits, Stored
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_BATCH = 100


class SnapshotRow(SnapshotSource):
    """A captured snapshot. `timeline` is its sandbox's restore epoch at the time."""

    sandbox_id: str
    timeline: int
    host: str


class TraitsCount(Model):
    """The number and size of the stored snapshots that need the same kind of host."""

    traits: SnapshotTraits
    snapshots: int
    stored_bytes: int


class Dependants(Stranded):
    """The sandboxes and checkpoints that need a host that can load these traits."""

    traits: SnapshotTraits


async def add(database: Database, sandbox: SandboxRow) -> str:
    """Add a snapshot's row, and return its id. The same transaction must add a reference to it."""
    snapshot_id = new_id()
    await database.value(
        """INSERT INTO snapshots (id, organisation_id, sandbox_id, timeline, host)
        VALUES (:snapshot_id, :organisation_id, :sandbox_id, :timeline, :host)""",
        snapshot_id=snapshot_id,
        organisation_id=sandbox.organisation_id,
        sandbox_id=sandbox.id,
        timeline=sandbox.timeline,
        host=sandbox.host,
    )
    return snapshot_id


async def require_quota(
    database: Database, organisation_id: str, replaced: str | None = None
) -> None:
    """Raise if the organisation has used up its storage quota.

    A new snapshot's size is known only afterwards, so the quota can be overshot. The snapshot that
    would be `replaced` does not count.
    """
    most = await database.value(
        """SELECT max_stored_mib FROM organisations WHERE id = :organisation_id
        AND used_stored_bytes >= max_stored_mib * :mib::bigint
            + coalesce((SELECT bytes FROM snapshots WHERE id = :replaced AND holders = 1), 0)""",
        organisation_id=organisation_id,
        replaced=replaced,
        mib=limits.MIB,
    )
    if most is not None:
        raise RateLimitError(
            Code.QUOTA_EXCEEDED,
            f"The organisation has used its quota of {most} MiB of storage. Delete a checkpoint, "
            "suspended sandbox, volume or template, prune the build cache, or ask an operator to "
            "raise the quota.",
        )


async def note_captured(database: Database, captured: Captured, will_be_stored: bool) -> str | None:
    """Record a capture, and return the object id for the snapshot's boot snapshot.

    Returns None if the snapshot is not to be stored, or was discarded while it was being captured.
    """
    object_id: str | None = await database.value(
        """WITH boot_snapshot AS (
            INSERT INTO bases (object_id, base_id) SELECT :object_id, :base_id WHERE :will_be_stored
            ON CONFLICT (base_id) WHERE NOT is_discarded DO UPDATE SET used_at = now()
            RETURNING object_id
        ) UPDATE snapshots SET base_id = :base_id, traits = :traits,
            base_object = (SELECT * FROM boot_snapshot), volumes = :volumes
        WHERE id = :snapshot_id AND discarded_at IS NULL RETURNING base_object""",
        snapshot_id=captured.id,
        base_id=captured.base_id,
        traits=captured.traits.model_dump(),
        object_id=new_id(),
        will_be_stored=will_be_stored,
        volumes=captured.volumes,
    )
    return object_id


async def note_stored(database: Database, sandbox: SandboxRow, stored: Stored) -> None:
    """Record that the pending snapshot is stored, and charge the organisation for it.

    Call this in the transaction that finishes the operation, after it has locked the sandbox.
    """
    await database.value(
        """WITH charged AS (
            UPDATE organisations SET used_stored_bytes = used_stored_bytes + :bytes
            WHERE id = :organisation_id RETURNING id
        ) UPDATE snapshots SET sha256 = :sha256, bytes = :bytes FROM charged
        WHERE snapshots.id = :snapshot_id""",
        organisation_id=sandbox.organisation_id,
        snapshot_id=sandbox.pending_snapshot_id,
        sha256=stored.sha256,
        bytes=stored.bytes,
    )


async def find(database: Database, snapshot_id: str | None) -> SnapshotRow | None:
    """Return a snapshot, or None if it does not exist or was never captured."""
    query = "SELECT * FROM snapshots WHERE id = :snapshot_id AND traits IS NOT NULL"
    return await database.one(SnapshotRow, query, snapshot_id=snapshot_id)


async def list_discarded_among(database: Database, ids: list[str]) -> list[str]:
    """Return the listed snapshots of a host that are discarded, or that have no row.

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
            WHERE id = ANY (:ids) AND discarded_at IS NOT NULL AND sha256 IS NULL
        ) SELECT array_agg(listed) FROM unnest(:ids::text[]) AS listed
        WHERE NOT EXISTS (SELECT FROM snapshots WHERE id = listed AND discarded_at IS NULL)""",
        ids=ids,
    )
    return list(found or [])


async def count_by_traits(database: Database) -> list[TraitsCount]:
    """Count the stored snapshots by the kind of host that they need."""
    return await database.all(
        TraitsCount,
        """SELECT traits || '{"guest_bundle": ""}' AS traits, count(*) AS snapshots,
            sum(bytes) AS stored_bytes
        FROM snapshots WHERE discarded_at IS NULL AND sha256 IS NOT NULL GROUP BY 1 ORDER BY 1""",
    )


async def count_dependants(database: Database, ignored_checkpoint: str) -> list[Dependants]:
    """Count suspended sandboxes and checkpoints by the kind of host that they need."""
    return await database.all(
        Dependants,
        """SELECT traits || '{"guest_bundle": ""}' AS traits, sum(is_sandbox) AS sandboxes,
            sum(1 - is_sandbox) AS checkpoints
        FROM snapshots JOIN (
            SELECT snapshot_id, 1 AS is_sandbox FROM sandboxes WHERE state = 'suspended'
            UNION ALL SELECT snapshot_id, 0 FROM checkpoints WHERE name <> :ignored_checkpoint
        ) AS dependant ON snapshot_id = id WHERE traits IS NOT NULL GROUP BY 1 ORDER BY 1""",
        ignored_checkpoint=ignored_checkpoint,
    )


async def list_removable(database: Database, older_than_seconds: float) -> list[str]:
    """Return a batch of discarded snapshots that no restorable backup can refer to.

    A host that is briefly away may be in the middle of an upload, and is waited for.
    """
    found = await database.value(
        """SELECT array_agg(id) FROM (
            SELECT id FROM snapshots WHERE discarded_at < now() - make_interval(secs => :seconds)
                AND NOT EXISTS (
                    SELECT FROM hosts WHERE last_heartbeat_at
                    BETWEEN now() - interval '1 hour' AND discarded_at + interval '1 second'
                )
            LIMIT :limit
        ) AS old""",
        seconds=older_than_seconds,
        limit=_BATCH,
    )
    return list(found or [])


async def forget(database: Database, snapshot_id: str) -> None:
    """Delete a snapshot's row, after its object has been removed."""
    await database.value("DELETE FROM snapshots WHERE id = :snapshot_id", snapshot_id=snapshot_id)


async def discard_unused_boot_snapshots(database: Database, older_than_seconds: float) -> list[str]:
    """Discard the unused boot snapshots, and return their object ids for removal.

    A boot snapshot that is needed again is stored under a new object id.
    """
    found = await database.value(
        """WITH discarded AS (
            UPDATE bases SET is_discarded = true
            WHERE used_at < now() - make_interval(secs => :seconds)
                AND NOT EXISTS (SELECT FROM snapshots WHERE base_object = object_id)
            RETURNING object_id
        ) SELECT array_agg(object_id) FROM discarded""",
        seconds=older_than_seconds,
    )
    return list(found or [])


async def forget_boot_snapshot(database: Database, object_id: str) -> None:
    """Delete a boot snapshot's row, after its object has been removed."""
    await database.value("DELETE FROM bases WHERE object_id = :object_id", object_id=object_id)
