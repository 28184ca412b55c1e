"""Snapshots. Their content is in `stored_objects`.

Triggers count each snapshot's references, and discard the snapshot when the last one goes.
"""

from fireyard.model import limits
from fireyard.model.errors import Code, RateLimitError
from fireyard.model.fields import Model
from fireyard.model.fleet import Stranded
from fireyard.model.ids import new_id
from fireyard.model.snapshots import PERIODIC_CHECKPOINT, Captured, SnapshotSource, SnapshotTraits
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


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
        """INSERT INTO snapshots (id, organisation_id, sandbox_id, timeline, host, after_step)
        SELECT :snapshot_id, :organisation_id, :sandbox_id, :timeline, :host, max(step)
        FROM steps WHERE sandbox_id = :sandbox_id AND NOT is_abandoned""",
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

    A new snapshot's size is known only afterwards, so the quota can be overshot. What only the
    snapshot that would be `replaced` uses does not count.
    """
    most = await database.value(
        """SELECT max_stored_mib FROM organisations WHERE id = :organisation_id
        AND used_stored_bytes >= max_stored_mib * :mib::bigint
            + coalesce((
                SELECT bytes + (
                    SELECT coalesce(sum(packs.bytes), 0) FROM stored_objects AS object
                    JOIN packs ON packs.id = ANY (packs) AND payer_id = :organisation_id
                    JOIN pack_uses ON pack_id = packs.id AND pack_uses.organisation_id = payer_id
                    WHERE object.id = :replaced AND NOT is_free AND charges = 1
                ) FROM snapshots WHERE id = :replaced AND holders = 1
            ), 0)""",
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


async def note_captured(database: Database, captured: Captured) -> bool:
    """Record a capture. Returns False if the snapshot was discarded while it was being captured."""
    statement = """UPDATE snapshots
        SET base_id = :base_id, traits = :traits, volumes = :volumes
        WHERE id = :snapshot_id AND discarded_at IS NULL RETURNING true"""
    return bool(
        await database.value(
            statement,
            snapshot_id=captured.id,
            base_id=captured.base_id,
            traits=captured.traits.model_dump(),
            volumes=captured.volumes,
        )
    )


async def note_size(database: Database, sandbox: SandboxRow) -> None:
    """Record the size of the VM in the sandbox's last save, before the sandbox is resized."""
    await database.value(
        """UPDATE snapshots SET vcpus = :vcpus, memory_mib = :memory_mib
        WHERE id = :snapshot_id AND vcpus IS NULL""",
        snapshot_id=sandbox.snapshot_id,
        vcpus=sandbox.vcpus,
        memory_mib=sandbox.memory_mib,
    )


async def note_stored(database: Database, snapshot_id: str) -> SnapshotRow | None:
    """Mark a snapshot as stored, and return it. Returns None unless its volumes are stored too."""
    return await database.one(
        SnapshotRow,
        """UPDATE snapshots SET sha256 = right(manifest, 64), base_object = NULL
        FROM stored_objects AS object
        WHERE snapshots.id = :snapshot_id AND object.id = :snapshot_id AND manifest IS NOT NULL
            AND volumes <@ ARRAY(
                SELECT id FROM stored_objects WHERE id = ANY (volumes) AND bytes IS NOT NULL
            )
        RETURNING snapshots.*""",
        snapshot_id=snapshot_id,
    )


async def find(database: Database, snapshot_id: str | None) -> SnapshotRow | None:
    """Return a snapshot, or None if it does not exist or was never captured."""
    query = "SELECT * FROM snapshots WHERE id = :snapshot_id AND traits IS NOT NULL"
    return await database.one(SnapshotRow, query, snapshot_id=snapshot_id)


async def list_discarded_among(database: Database, ids: list[str]) -> list[str]:
    """Return the listed snapshots of a host that are discarded, or that have no row.

    A capture or a fetch can finish after the snapshot's row has been removed. A row is added
    before its snapshot is captured, so a host's copy that has no row can never be asked for.
    """
    if not ids:
        return []
    found = await database.value(
        """SELECT array_agg(listed) FROM unnest(:ids::text[]) AS listed
        WHERE NOT EXISTS (SELECT FROM snapshots WHERE id = listed AND discarded_at IS NULL)""",
        ids=ids,
    )
    return list(found or [])


async def count_by_traits(database: Database) -> list[TraitsCount]:
    """Count the stored snapshots by the kind of host that they need."""
    return await database.all(
        TraitsCount,
        """SELECT traits || '{"guest_bundle": ""}' AS traits, count(*) AS snapshots,
            sum(coalesce(object.bytes, snapshots.bytes)) AS stored_bytes
        FROM snapshots LEFT JOIN stored_objects AS object USING (id)
        WHERE discarded_at IS NULL AND sha256 IS NOT NULL GROUP BY 1 ORDER BY 1""",
    )


async def count_dependants(database: Database, ignored_checkpoint: str) -> list[Dependants]:
    """Count suspended sandboxes and checkpoints by the kind of host that they need.

    Periodic checkpoints are left out, because their sandboxes soon replace them.
    """
    return await database.all(
        Dependants,
        """SELECT traits || '{"guest_bundle": ""}' AS traits, sum(is_sandbox) AS sandboxes,
            sum(1 - is_sandbox) AS checkpoints
        FROM snapshots JOIN (
            SELECT snapshot_id, 1 AS is_sandbox FROM sandboxes WHERE state = 'suspended'
            UNION ALL SELECT snapshot_id, 0 FROM checkpoints WHERE name <> ALL (:ignored)
        ) AS dependant ON snapshot_id = id WHERE traits IS NOT NULL GROUP BY 1 ORDER BY 1""",
        ignored=[ignored_checkpoint, PERIODIC_CHECKPOINT],
    )


async def forget(database: Database, snapshot_id: str) -> None:
    """Delete the row of a snapshot that was never captured."""
    await database.value("DELETE FROM snapshots WHERE id = :snapshot_id", snapshot_id=snapshot_id)


async def retire_discarded(database: Database) -> None:
    """Delete the rows of discarded snapshots.

    The snapshots and boot snapshots of release 0.1.0 have no row in `stored_objects`. They get an
    unused row here, so that they are collected like everything else.
    """
    await database.value(
        """WITH retired AS (DELETE FROM snapshots WHERE discarded_at IS NOT NULL RETURNING *)
        INSERT INTO stored_objects (id, kind, organisation_id, bytes, unused_since)
        SELECT id, 'snapshot', organisation_id, bytes, discarded_at FROM retired
        WHERE base_object IS NOT NULL ON CONFLICT DO NOTHING"""
    )
    await database.value(
        """WITH retired AS (
            DELETE FROM bases WHERE NOT EXISTS (SELECT FROM snapshots WHERE base_object = object_id)
            RETURNING object_id
        ) INSERT INTO stored_objects (id, kind, organisation_id, bytes, unused_since)
        SELECT object_id, 'base', id, 0, now() FROM retired, organisations WHERE is_operator
        ON CONFLICT DO NOTHING"""
    )
