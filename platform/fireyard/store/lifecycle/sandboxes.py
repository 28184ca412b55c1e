"""Finding and editing sandboxes. `inserts` adds them, and `transitions` changes their state."""

from datetime import datetime

from fireyard.model.sandboxes import HostedSandbox, State, UpdateSandbox
from fireyard.store.database import WITHOUT_WAITING, Database
from fireyard.store.lifecycle.sandbox_rows import (
    EGRESS_VERSION,
    RESIDENT,
    ROWS,
    ListedSandbox,
    SandboxRow,
    change,
)
from fireyard.store.oversight import policy_changes
from fireyard.store.tenancy.keys import Caller


async def update(
    database: Database, sandbox_id: str, changes: UpdateSandbox, key_id: str | None = None
) -> SandboxRow | None:
    """Apply the settings that `changes` names. Returns None if the sandbox is deleted.

    Every change except to the metadata and the disk is recorded as that key's.
    """
    given = changes.model_dump(include=changes.model_fields_set - {"metadata", "disk_mib"})
    values = {
        "expires_at" if name == "lifetime" else name: value
        for name, value in given.items()
        if value is not None or name in ("credentials", "checkpoint_every")
    }
    if not (key_id and values):
        return await _update(database, sandbox_id, changes)
    async with database.transaction() as transaction:
        await policy_changes.note(transaction, "sandboxes", sandbox_id, key_id, values)
        return await _update(transaction, sandbox_id, changes)


async def _update(database: Database, sandbox_id: str, changes: UpdateSandbox) -> SandboxRow | None:
    named = changes.model_fields_set
    return await change(
        database,
        """UPDATE sandboxes SET env = coalesce(:env, env), metadata = coalesce(:metadata, metadata),
            network = coalesce(:network, network), idle = coalesce(:idle, idle),
            credentials = CASE WHEN :sets_credentials THEN :credentials ELSE credentials END,
            checkpoint_every = CASE WHEN :sets_checkpoint_every
                THEN :checkpoint_every ELSE checkpoint_every END,
            has_default_saves = has_default_saves AND NOT :sets_checkpoint_every,
            expires_at = CASE WHEN :sets_lifetime
                THEN now() + make_interval(secs => :lifetime) ELSE expires_at END,
            egress_changes = egress_changes + :changes_egress::boolean::integer
        WHERE id = :sandbox_id AND state <> 'deleted'""",
        sandbox_id=sandbox_id,
        env=changes.env,
        metadata=changes.metadata,
        network=changes.network and changes.network.model_dump(),
        idle=changes.idle and changes.idle.model_dump(),
        sets_credentials="credentials" in named,
        credentials=changes.credentials,
        sets_checkpoint_every="checkpoint_every" in named,
        checkpoint_every=changes.checkpoint_every,
        sets_lifetime="lifetime" in named,
        lifetime=changes.lifetime,
        changes_egress=changes.changes_egress,
    )


async def grow_disk(database: Database, sandbox_id: str, disk_mib: int) -> SandboxRow | None:
    """Raise the size of the sandbox's disk. Returns None if the sandbox is deleted."""
    statement = """UPDATE sandboxes SET disk_mib = greatest(disk_mib, :disk_mib)
        WHERE id = :sandbox_id AND state <> 'deleted'"""
    return await change(database, statement, sandbox_id=sandbox_id, disk_mib=disk_mib)


async def note_egress_in_force(
    database: Database, sandbox: SandboxRow, version: int
) -> SandboxRow | None:
    """Record the version of the egress settings that the host has confirmed.

    A database that was restored from a backup may be behind the host. The sandbox's version then
    jumps past the host's, so that the settings are sent again. The commit does not wait for the
    disk, because losing it also only sends the settings again.
    """
    return await change(
        database,
        f"""UPDATE sandboxes
        SET egress_version_in_force = greatest(egress_version_in_force, :version),
            egress_changes = egress_changes + (
                SELECT CASE WHEN :version > {EGRESS_VERSION}
                    THEN :version - ({EGRESS_VERSION}) + 1 ELSE 0 END
                FROM sandboxes AS sandbox, projects AS project, organisations AS organisation
                WHERE sandbox.id = :sandbox_id AND project.id = :project_id
                    AND organisation.id = :organisation_id
            )
        WHERE id = :sandbox_id AND generation = :generation AND {WITHOUT_WAITING} <> ''""",
        sandbox_id=sandbox.id,
        generation=sandbox.generation,
        version=version,
        project_id=sandbox.project_id,
        organisation_id=sandbox.organisation_id,
    )


async def purge_deleted(database: Database, older_than_seconds: float) -> None:
    """Delete a batch of the rows of sandboxes that were deleted long ago."""
    await database.value(
        """DELETE FROM sandboxes WHERE id IN (
            SELECT id FROM sandboxes WHERE state = 'deleted' AND operation IS NULL
                AND state_changed_at < now() - make_interval(secs => :seconds) LIMIT 10000
        )""",
        seconds=older_than_seconds,
    )


async def find(database: Database, sandbox_id: str) -> SandboxRow | None:
    """Return a sandbox, even a deleted one. The caller must check access."""
    return await database.one(
        SandboxRow, f"{ROWS} WHERE sandbox.id = :sandbox_id", sandbox_id=sandbox_id
    )


async def find_by_idempotency_key(
    database: Database, project_id: str, key: str
) -> SandboxRow | None:
    """Return the sandbox that an earlier create or fork with this key added."""
    query = f"{ROWS} WHERE sandbox.project_id = :project_id AND sandbox.idempotency_key = :key"
    return await database.one(SandboxRow, query, project_id=project_id, key=key)


async def list_visible(
    database: Database,
    caller: Caller,
    states: list[State],
    metadata: dict[str, str],
    before: tuple[datetime, str],
    limit: int,
) -> list[ListedSandbox]:
    """Return a page of sandboxes, newest first, from just before a creation time and id."""
    before_time, before_id = before
    scope = "organisation_id" if caller.is_admin else "project_id"
    return await database.page(
        ListedSandbox,
        f"""{ROWS}
        WHERE sandbox.{scope} = :owner_id AND sandbox.state = ANY (:states)
            AND sandbox.metadata @> :metadata
            AND (sandbox.created_at, sandbox.id) < (:before_time, :before_id)
        ORDER BY sandbox.created_at DESC, sandbox.id DESC LIMIT :limit""",
        owner_id=caller.organisation_id if caller.is_admin else caller.project_id,
        states=states,
        metadata=metadata,
        before_time=before_time,
        before_id=before_id,
        limit=limit,
    )


async def list_labelled(
    database: Database, project_id: str, metadata: dict[str, str]
) -> list[SandboxRow]:
    """Return the project's undeleted sandboxes whose metadata includes `metadata`."""
    query = f"""{ROWS} WHERE sandbox.project_id = :project_id AND sandbox.state <> 'deleted'
        AND sandbox.metadata @> :metadata"""
    return await database.all(SandboxRow, query, project_id=project_id, metadata=metadata)


async def list_labelled_after(
    database: Database, project_id: str, metadata: dict[str, str], after: str, limit: int
) -> list[str]:
    """Return a page of the ids of the sandboxes that `list_labelled` returns."""
    ids: list[str] = await database.value(
        """SELECT ARRAY(
            SELECT id FROM sandboxes WHERE project_id = :project_id AND state <> 'deleted'
                AND metadata @> :metadata AND id > :after
            ORDER BY id LIMIT :limit
        )""",
        project_id=project_id,
        metadata=metadata,
        after=after,
        limit=limit,
    )
    return ids


async def compare_with_host(
    database: Database,
    host: str,
    reported: list[str],
    running: dict[str, int],
    settled_since: datetime | None,
) -> tuple[set[str], list[SandboxRow]]:
    """Compare a host's inventory with the sandboxes that the host should have.

    Returns the ids of the sandboxes that match, which is nearly all, and the rows of the others.
    `running` has the generation of each running VM.
    """
    found = await database.value(
        """SELECT ARRAY[
            string_agg(id, ' ') FILTER (WHERE is_agreed), string_agg(id, ' ') FILTER (WHERE is_due)
        ] FROM (
            SELECT id,
                state = ANY (:resident) AND :running::jsonb -> id = to_jsonb(generation)
                    AS is_agreed,
                operation IS NULL AND state_changed_at < :settled_since AS is_due
            FROM sandboxes WHERE host = :host AND holds_host
        ) AS hosted""",
        host=host,
        resident=RESIDENT,
        running=running,
        settled_since=settled_since,
    )
    agreed, expected = (set((ids or "").split()) for ids in found)
    if not (others := list({*reported, *expected} - agreed)):
        return agreed, []
    return agreed, await database.all(
        SandboxRow,
        f"""{ROWS} WHERE sandbox.id = ANY (:others) AND (
            sandbox.id = ANY (:disputed)
            OR sandbox.host = :host AND sandbox.holds_host AND sandbox.operation IS NULL
                AND sandbox.state_changed_at < :settled_since
        )""",
        host=host,
        others=others,
        disputed=list(set(reported) - agreed),
        settled_since=settled_since,
    )


async def list_egress_behind(database: Database, owner_id: str | None) -> list[SandboxRow]:
    """Return the sandboxes whose host has yet to confirm their egress settings.

    `owner_id` is an organisation, a project or a sandbox, or None for all sandboxes. The inner
    query selects only ids, because it scans every resident sandbox.
    """
    return await database.all(
        SandboxRow,
        f"""{ROWS} WHERE sandbox.id = ANY (ARRAY(
            SELECT sandbox.id FROM sandboxes AS sandbox
            JOIN projects AS project ON project.id = sandbox.project_id
            JOIN organisations AS organisation ON organisation.id = project.organisation_id
            WHERE sandbox.holds_host AND sandbox.state = ANY (:resident)
                AND sandbox.egress_version_in_force < {EGRESS_VERSION}
                AND coalesce(:owner_id IN (sandbox.id, project.id, organisation.id), true)
        ))""",
        owner_id=owner_id,
        resident=RESIDENT,
    )


async def list_unfinished(database: Database, older_than_seconds: float) -> list[SandboxRow]:
    """Return the sandboxes whose operation was recorded that long ago, and is still unfinished."""
    query = f"""{ROWS} WHERE sandbox.operation IS NOT NULL
        AND sandbox.state_changed_at < now() - make_interval(secs => :seconds)"""
    return await database.all(SandboxRow, query, seconds=older_than_seconds)


async def list_resident(database: Database, host: str) -> list[SandboxRow]:
    """Return a host's running and paused sandboxes, in the order in which to move them.

    Running and large sandboxes come first. Sandboxes whose last save failed come last.
    """
    query = f"""{ROWS}
        WHERE sandbox.host = :host AND sandbox.holds_host AND sandbox.state = ANY (:resident)
        ORDER BY sandbox.save_again_at NULLS FIRST, sandbox.state = 'paused',
            sandbox.memory_mib DESC, sandbox.created_at"""
    return await database.all(SandboxRow, query, host=host, resident=RESIDENT)


async def count_by_state(database: Database) -> dict[str, int]:
    """Count the undeleted sandboxes in each state."""
    counts = await database.value(
        """SELECT jsonb_object_agg(state, count) FROM (
            SELECT state, count(*) FROM sandboxes WHERE state <> 'deleted' GROUP BY state
        ) AS counted"""
    )
    return dict(counts or {})


class HostedRow(ListedSandbox, HostedSandbox):
    """A sandbox in the operator's list of one host's sandboxes."""


async def list_on_host(database: Database, host: str, after: str, limit: int) -> list[HostedRow]:
    """Return a page of a host's sandboxes, each with its count of recent egress denials."""
    return await database.page(
        HostedRow,
        f"""SELECT *, (
            SELECT coalesce(sum((decision -> 'count')::integer), 0) FROM (
                SELECT decision FROM egress_decisions WHERE sandbox_id = hosted.id
                ORDER BY number DESC LIMIT 1000
            ) AS latest WHERE NOT (decision -> 'is_allowed')::boolean
        ) AS refused_egress FROM (
            {ROWS} WHERE sandbox.host = :host AND sandbox.holds_host AND sandbox.id > :after
            ORDER BY sandbox.id LIMIT :limit
        ) AS hosted ORDER BY id""",
        host=host,
        after=after,
        limit=limit,
    )


async def list_failed(database: Database, older_than_seconds: float) -> list[SandboxRow]:
    """Return long-failed sandboxes that still have a disk to discard, or no save to go back to."""
    query = f"""{ROWS} WHERE sandbox.state = 'failed' AND sandbox.operation IS NULL
        AND sandbox.state_changed_at < now() - make_interval(secs => :seconds)
        AND sandbox.quarantine IS NULL AND (
            sandbox.snapshot_id IS NULL OR sandbox.left_disk OR sandbox.disk_snapshot_id IS NOT NULL
        )"""
    return await database.all(SandboxRow, query, seconds=older_than_seconds)
