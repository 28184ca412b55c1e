"""The audit log. An entry is begun before the deed, so nothing is done that it does not show."""

from fireyard.model.records import AuditEntry
from fireyard.store.database import Database
from fireyard.store.tenancy.keys import Caller


class NumberedEntry(AuditEntry):
    number: int


async def begin(
    database: Database, caller: Caller, request_id: str, action: str, path: str, body: str | None
) -> int:
    number: int = await database.value(
        """INSERT INTO audit_log (key_id, organisation_id, request_id, action, path, body)
        VALUES ($1, $2, $3, $4, $5, $6) RETURNING number""",
        *(caller.id, caller.organisation_id, request_id, action, path, body),
    )
    return number


async def finish(database: Database, number: int, outcome: str) -> None:
    await database.value("UPDATE audit_log SET outcome = $2 WHERE number = $1", number, outcome)


async def list_before(
    database: Database, organisation_id: str | None, key_id: str | None, before: int, limit: int
) -> list[NumberedEntry]:
    return await database.all(
        NumberedEntry,
        """SELECT entry.*, key.name AS key_name, organisation.name AS organisation
        FROM audit_log AS entry JOIN api_keys AS key ON key.id = key_id
        JOIN organisations AS organisation ON organisation.id = organisation_id
        WHERE organisation_id = coalesce($1, organisation_id) AND key_id = coalesce($2, key_id)
            AND number < $3
        ORDER BY number DESC LIMIT $4""",
        *(organisation_id, key_id, before, limit),
    )


async def purge(database: Database, older_than_seconds: float) -> None:
    statement = "DELETE FROM audit_log WHERE at < now() - make_interval(secs => $1)"
    await database.value(statement, older_than_seconds)
