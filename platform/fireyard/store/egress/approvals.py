"""Held requests. A row stays `pending` only while its gateway keeps polling."""

from datetime import datetime
from typing import Literal

from fireyard.model import limits
from fireyard.model.approvals import Approval, ApprovalStatus
from fireyard.model.fields import Model
from fireyard.store.database import WITHOUT_WAITING, Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

LEASE_SECONDS = 10

_STATUS = f"""CASE WHEN approval.status <> 'pending' THEN approval.status
    WHEN approval.expires_at <= now() AND answered_by IS NULL THEN 'expired'
    WHEN polled_at < now() - interval '{LEASE_SECONDS} seconds' THEN 'abandoned'
    ELSE 'pending' END"""
_ROWS = f"""SELECT approval.id, {_STATUS} AS status, sandbox_id AS sandbox, project.name AS project,
        shown.*, approval.created_at, approval.expires_at, answered_by, remember,
        sandboxes.created_by_key
    FROM approvals AS approval
    JOIN projects AS project ON project.id = approval.project_id
    JOIN sandboxes ON sandboxes.id = sandbox_id,
    jsonb_to_record(approval.shown) AS shown (
        method text, url text, headers jsonb, credentials jsonb, body text, body_bytes bigint,
        body_sha256 text, rule text
    )"""
_VISIBLE = """approval.organisation_id = :organisation_id
    AND (:is_admin OR approval.project_id = :project_id)"""


class ShownRequest(Model):
    """The fields of an `Approval` that describe the request, with credentials masked."""

    format_version: Literal[1] = 1
    method: str
    url: str
    headers: list[tuple[str, str]]
    credentials: list[str]
    body: str
    body_bytes: int
    body_sha256: str
    rule: str


class ApprovalRow(Approval):
    """An approval, with the API key that created its sandbox."""

    created_by_key: str | None


class Progress(Model):
    """An approval's status."""

    id: str
    sandbox_id: str
    status: ApprovalStatus
    remember: bool
    has_changed: bool
    """Whether the statement that returned this has ended the wait."""


async def add(
    transaction: Database,
    sandbox: SandboxRow,
    approval_id: str,
    scope: str,
    shown: ShownRequest,
    seconds: float,
) -> bool:
    """Add a pending approval, and return True, unless too many are pending.

    The caller must hold the organisation's lock. The sandbox's oldest approvals are dropped.
    """
    return bool(
        await transaction.value(
            f"""WITH dropped AS (
                DELETE FROM approvals WHERE id IN (
                    SELECT id FROM approvals WHERE sandbox_id = :sandbox_id
                    ORDER BY status = 'pending' DESC, status = 'allowed' AND remember DESC,
                        created_at DESC
                    OFFSET :kept::integer - 1
                )
            ) INSERT INTO approvals (
                id, sandbox_id, organisation_id, project_id, scope, shown, expires_at
            ) SELECT :approval_id, :sandbox_id, :organisation_id, :project_id, :scope, :shown,
                now() + make_interval(secs => :seconds)
            FROM approvals AS approval
            WHERE organisation_id = :organisation_id AND status = 'pending'
                AND {_STATUS} = 'pending'
            HAVING count(*) < :per_organisation
                AND count(*) FILTER (WHERE sandbox_id = :sandbox_id) < :per_sandbox
            ON CONFLICT DO NOTHING RETURNING true""",
            approval_id=approval_id,
            sandbox_id=sandbox.id,
            organisation_id=sandbox.organisation_id,
            project_id=sandbox.project_id,
            scope=scope,
            shown=shown.model_dump(),
            seconds=seconds,
            kept=limits.KEPT_APPROVALS,
            per_organisation=limits.HELD_PER_ORGANISATION,
            per_sandbox=limits.HELD_PER_SANDBOX,
        )
    )


async def find_remembered(database: Database, sandbox_id: str, scope: str) -> str | None:
    """Return the id of an approval that allows all the sandbox's requests of this scope."""
    query = """SELECT min(id) FROM approvals
        WHERE sandbox_id = :sandbox_id AND scope = :scope AND status = 'allowed' AND remember"""
    approval_id: str | None = await database.value(query, sandbox_id=sandbox_id, scope=scope)
    return approval_id


async def poll(database: Database, sandbox_id: str, approval_id: str) -> Progress | None:
    """Renew an approval's lease, and hand an allowance over to the gateway."""
    return await database.one(
        Progress,
        f"""UPDATE approvals SET polled_at = now(), status = CASE
            WHEN present = 'pending' AND answered_by IS NOT NULL THEN 'allowed' ELSE present
        END FROM (
            SELECT {_STATUS} AS present, status AS stored FROM approvals AS approval
            WHERE id = :approval_id AND sandbox_id = :sandbox_id FOR UPDATE
        ) AS earlier WHERE id = :approval_id
        RETURNING id, sandbox_id, status, remember, status <> stored AS has_changed,
            CASE status WHEN 'pending' THEN {WITHOUT_WAITING} END""",
        sandbox_id=sandbox_id,
        approval_id=approval_id,
    )


async def answer(
    database: Database, approval_id: str, key_id: str, allows: bool, remember: bool
) -> bool:
    """Record the first answer to a pending approval. Returns False if it is too late."""
    return bool(
        await database.value(
            f"""UPDATE approvals AS approval SET answered_by = :key_id, remember = :remember,
                status = CASE WHEN :allows THEN 'pending' ELSE 'denied' END
            WHERE id = :approval_id AND answered_by IS NULL AND {_STATUS} = 'pending'
            RETURNING true""",
            approval_id=approval_id,
            key_id=key_id,
            allows=allows,
            remember=remember,
        )
    )


async def close_lapsed(database: Database) -> list[Progress]:
    """Close the approvals that have expired or whose gateways have stopped polling."""
    return await database.all(
        Progress,
        f"""UPDATE approvals AS approval SET status = {_STATUS}
        WHERE status = 'pending' AND {_STATUS} <> 'pending'
        RETURNING id, sandbox_id, status, remember, true AS has_changed""",
    )


async def find(database: Database, caller: Caller, approval_id: str) -> ApprovalRow | None:
    """Return an approval that the caller may see."""
    return await database.one(
        ApprovalRow,
        f"{_ROWS} WHERE approval.id = :approval_id AND {_VISIBLE}",
        approval_id=approval_id,
        organisation_id=caller.organisation_id,
        project_id=caller.project_id,
        is_admin=caller.is_admin,
    )


async def list_visible(
    database: Database,
    caller: Caller,
    only_pending: bool,
    sandbox_id: str | None,
    before: tuple[datetime, str],
    limit: int,
) -> list[Approval]:
    """Return a page of the approvals that the caller may see, newest first."""
    is_wanted = f"approval.status = 'pending' AND {_STATUS} = 'pending'" if only_pending else "true"
    return await database.page(
        Approval,
        f"""{_ROWS} WHERE {_VISIBLE} AND {is_wanted}
            AND sandbox_id = coalesce(:sandbox_id, sandbox_id)
            AND (approval.created_at, approval.id) < (:before_time, :before_id)
        ORDER BY approval.created_at DESC, approval.id DESC LIMIT :limit""",
        organisation_id=caller.organisation_id,
        project_id=caller.project_id,
        is_admin=caller.is_admin,
        sandbox_id=sandbox_id,
        before_time=before[0],
        before_id=before[1],
        limit=limit,
    )
