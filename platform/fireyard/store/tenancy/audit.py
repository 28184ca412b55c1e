"""The audit log. An entry is written before its action, so no action goes unrecorded."""

from fireyard.model.records import AuditEntry
from fireyard.store.database import Database
from fireyard.store.tenancy.keys import Caller


class NumberedEntry(AuditEntry):
    """An audit entry, with the number that is its cursor."""

    number: int


async def begin(
    database: Database, caller: Caller, request_id: str, action: str, path: str, body: str | None
) -> int:
    """Add an entry whose outcome is not yet known, and return its number."""
    number: int = await database.value(
        """INSERT INTO audit_log (key_id, organisation_id, request_id, action, path, body)
        VALUES (:key_id, :organisation_id, :request_id, :action, :path, :body) RETURNING number""",
        key_id=caller.id,
        organisation_id=caller.organisation_id,
        request_id=request_id,
        action=action,
        path=path,
        body=body,
    )
    return number


async def finish(database: Database, number: int, outcome: str) -> None:
    """Record the outcome of an entry's action."""
    await database.value(
        "UPDATE audit_log SET outcome = :outcome WHERE number = :number",
        number=number,
        outcome=outcome,
    )


async def list_before(
    database: Database, organisation_id: str | None, key_id: str | None, before: int, limit: int
) -> list[NumberedEntry]:
    """Return a page of entries, newest first. A filter of None matches every entry."""
    return await database.all(
        NumberedEntry,
        """SELECT entry.*, key.name AS key_name, organisation.name AS organisation
        FROM audit_log AS entry JOIN api_keys AS key ON key.id = key_id
        JOIN organisations AS organisation ON organisation.id = organisation_id
        WHERE organisation_id = coalesce(:organisation_id, organisation_id)
            AND key_id = coalesce(:key_id, key_id) AND number < :before
        ORDER BY number DESC LIMIT :limit""",
        organisation_id=organisation_id,
        key_id=key_id,
        before=before,
        limit=limit,
    )


async def purge(database: Database, older_than_seconds: float) -> None:
    """Delete old entries."""
    statement = "DELETE FROM audit_log WHERE at < now() - make_interval(secs => :seconds)"
    await database.value(statement, seconds=older_than_seconds)
