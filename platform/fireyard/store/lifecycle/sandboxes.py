"""Finding and editing sandboxes. They are added in `births`, and change state in `transitions`."""

from datetime import datetime

from fireyard.model.sandboxes import HostedSandbox, State, UpdateSandbox
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import (
    EGRESS_VERSION,
    RESIDENT,
    ROWS,
    ListedSandbox,
    SandboxRow,
    change,
)
from fireyard.store.tenancy.keys import Caller


async def update(database: Database, sandbox_id: str, changes: UpdateSandbox) -> SandboxRow | None:
    named = changes.model_fields_set
    return await change(
        database,
        """UPDATE sandboxes SET env = coalesce($2, env), metadata = coalesce($3, metadata),
            network = coalesce($4, network), idle = coalesce($5, idle),
            credentials = CASE WHEN $6 THEN $7 ELSE credentials END,
            checkpoint_every = CASE WHEN $8 THEN $9 ELSE checkpoint_every END,
            expires_at = CASE WHEN $10 THEN now() + make_interval(secs => $11) ELSE expires_at END,
            egress_changes = egress_changes + $12::boolean::integer
        WHERE id = $1 AND state <> 'deleted'""",
        *(sandbox_id, changes.env, changes.metadata),
        changes.network and changes.network.model_dump(),
        changes.idle and changes.idle.model_dump(),
        *("credentials" in named, changes.credentials),
        *("checkpoint_every" in named, changes.checkpoint_every),
        *("lifetime" in named, changes.lifetime),
        changes.changes_egress,
    )


async def note_egress_in_force(
    database: Database, sandbox: SandboxRow, version: int
) -> SandboxRow | None:
    """A database restored from a backup is behind its workers, and must count on past them."""
    return await change(
        database,
        f"""UPDATE sandboxes SET egress_version_in_force = greatest(egress_version_in_force, $3),
            egress_changes = egress_changes + (
                SELECT CASE WHEN $3 > {EGRESS_VERSION} THEN $3 - ({EGRESS_VERSION}) + 1 ELSE 0 END
                FROM sandboxes AS sandbox, projects AS project, organisations AS organisation
                WHERE sandbox.id = $1 AND project.id = $4 AND organisation.id = $5
            )
        WHERE id = $1 AND generation = $2""",
        *(sandbox.id, sandbox.generation, version, sandbox.project_id, sandbox.organisation_id),
    )


async def purge_deleted(database: Database, older_than_seconds: float) -> None:
    await database.value(
        """DELETE FROM sandboxes WHERE id IN (
            SELECT id FROM sandboxes WHERE state = 'deleted' AND operation IS NULL
                AND state_changed_at < now() - make_interval(secs => $1) LIMIT 10000
        )""",
        older_than_seconds,
    )


async def find(database: Database, sandbox_id: str) -> SandboxRow | None:
    return await database.one(SandboxRow, f"{ROWS} WHERE sandbox.id = $1", sandbox_id)


async def find_by_idempotency_key(
    database: Database, project_id: str, key: str
) -> SandboxRow | None:
    query = f"{ROWS} WHERE sandbox.project_id = $1 AND sandbox.idempotency_key = $2"
    return await database.one(SandboxRow, query, project_id, key)


async def list_children(database: Database, fork_id: str) -> list[SandboxRow]:
    query = f"{ROWS} WHERE sandbox.fork_id = $1 ORDER BY sandbox.id"
    return await database.all(SandboxRow, query, fork_id)


async def list_visible(
    database: Database,
    caller: Caller,
    states: list[State],
    metadata: dict[str, str],
    before: tuple[datetime, str],
    limit: int,
) -> list[ListedSandbox]:
    """Newest first, from just before the given creation time and id."""
    scope = "organisation_id" if caller.is_admin else "project_id"
    return await database.page(
        ListedSandbox,
        f"""{ROWS}
        WHERE sandbox.{scope} = $1 AND sandbox.state = ANY ($2) AND sandbox.metadata @> $3
            AND (sandbox.created_at, sandbox.id) < ($4, $5)
        ORDER BY sandbox.created_at DESC, sandbox.id DESC LIMIT $6""",
        caller.organisation_id if caller.is_admin else caller.project_id,
        states,
        metadata,
        *before,
        limit,
    )


async def list_labelled(
    database: Database, project_id: str, metadata: dict[str, str]
) -> list[SandboxRow]:
    query = f"""{ROWS} WHERE sandbox.project_id = $1 AND sandbox.state <> 'deleted'
        AND sandbox.metadata @> $2"""
    return await database.all(SandboxRow, query, project_id, metadata)


async def compare_with_host(
    database: Database,
    host: str,
    reported: list[str],
    running: dict[str, int],
    settled_since: datetime | None,
) -> tuple[set[str], list[SandboxRow]]:
    """Of the sandboxes that a host reports or should have: the ids of those that are plainly as
    they should be, which is nearly all; and the rows of the others.

    `running` has the generation of each VM that runs.
    """
    found = await database.value(
        """SELECT ARRAY[
            string_agg(id, ' ') FILTER (WHERE is_agreed), string_agg(id, ' ') FILTER (WHERE is_due)
        ] FROM (
            SELECT id, state = ANY ($2) AND $3::jsonb -> id = to_jsonb(generation) AS is_agreed,
                operation IS NULL AND state_changed_at < $4 AS is_due
            FROM sandboxes WHERE host = $1 AND holds_host
        ) AS hosted""",
        *(host, RESIDENT, running, settled_since),
    )
    agreed, expected = (set((ids or "").split()) for ids in found)
    if not (others := list({*reported, *expected} - agreed)):
        return agreed, []
    return agreed, await database.all(
        SandboxRow,
        f"""{ROWS} WHERE sandbox.id = ANY ($2) AND (
            sandbox.id = ANY ($3)
            OR sandbox.host = $1 AND sandbox.holds_host AND sandbox.operation IS NULL
                AND sandbox.state_changed_at < $4
        )""",
        *(host, others, list(set(reported) - agreed), settled_since),
    )


async def list_egress_behind(database: Database, owner_id: str | None) -> list[SandboxRow]:
    """Those of one organisation, project or sandbox; or of all. The scan carries only ids."""
    return await database.all(
        SandboxRow,
        f"""{ROWS} WHERE sandbox.id = ANY (ARRAY(
            SELECT sandbox.id FROM sandboxes AS sandbox
            JOIN projects AS project ON project.id = sandbox.project_id
            JOIN organisations AS organisation ON organisation.id = project.organisation_id
            WHERE sandbox.holds_host AND sandbox.state = ANY ($2)
                AND sandbox.egress_version_in_force < {EGRESS_VERSION}
                AND coalesce($1 IN (sandbox.id, project.id, organisation.id), true)
        ))""",
        owner_id,
        RESIDENT,
    )


async def list_unfinished(database: Database, older_than_seconds: float) -> list[SandboxRow]:
    query = f"""{ROWS} WHERE sandbox.operation IS NOT NULL
        AND sandbox.state_changed_at < now() - make_interval(secs => $1)"""
    return await database.all(SandboxRow, query, older_than_seconds)


async def list_resident(database: Database, host: str) -> list[SandboxRow]:
    """Those that last failed to be saved come last. Those in use, and large ones, come first."""
    query = f"""{ROWS} WHERE sandbox.host = $1 AND sandbox.holds_host AND sandbox.state = ANY ($2)
        ORDER BY sandbox.save_again_at NULLS FIRST, sandbox.state = 'paused',
            sandbox.memory_mib DESC, sandbox.created_at"""
    return await database.all(SandboxRow, query, host, RESIDENT)


async def count_by_state(database: Database) -> dict[str, int]:
    counts = await database.value(
        """SELECT jsonb_object_agg(state, count) FROM (
            SELECT state, count(*) FROM sandboxes WHERE state <> 'deleted' GROUP BY state
        ) AS counted"""
    )
    return dict(counts or {})


class HostedRow(ListedSandbox, HostedSandbox):
    pass


async def list_on_host(database: Database, host: str, after: str, limit: int) -> list[HostedRow]:
    return await database.page(
        HostedRow,
        f"""SELECT *, (
            SELECT coalesce(sum((decision -> 'count')::integer), 0) FROM (
                SELECT decision FROM egress_decisions WHERE sandbox_id = hosted.id
                ORDER BY number DESC LIMIT 1000
            ) AS latest WHERE NOT (decision -> 'is_allowed')::boolean
        ) AS refused_egress FROM (
            {ROWS} WHERE sandbox.host = $1 AND sandbox.holds_host AND sandbox.id > $2
            ORDER BY sandbox.id LIMIT $3
        ) AS hosted ORDER BY id""",
        *(host, after, limit),
    )


async def list_failed(database: Database, older_than_seconds: float) -> list[SandboxRow]:
    """Those that still have something on their host, or nothing to go back to."""
    query = f"""{ROWS} WHERE sandbox.state = 'failed' AND sandbox.operation IS NULL
        AND sandbox.state_changed_at < now() - make_interval(secs => $1)
        AND sandbox.quarantine IS NULL AND (
            sandbox.snapshot_id IS NULL OR sandbox.left_disk OR sandbox.disk_snapshot_id IS NOT NULL
        )"""
    return await database.all(SandboxRow, query, older_than_seconds)
