"""Credentials, and the record of their uses. A value is only ever here sealed."""

from dataclasses import dataclass
from typing import Any

from fireyard.model import limits
from fireyard.model.credentials import (
    CreateCredential,
    CredentialInfo,
    CredentialUse,
    UpdateCredential,
)
from fireyard.model.fields import Model
from fireyard.model.gateway import CredentialRequest
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

Encrypted = dict[str, Any]

_PATH_CHARACTERS = 256


class CredentialRow(CredentialInfo):
    owner_id: str
    organisation_id: str
    project_id: str | None

    def is_visible_to(self, caller: Caller) -> bool:
        is_near = caller.is_admin or self.project_id in (None, caller.project_id)
        return self.organisation_id == caller.organisation_id and is_near


class EncryptedRule(Model):
    id: str
    hosts: list[str]
    header: str
    sealed: Encrypted


class NumberedUse(CredentialUse):
    number: int


class TakenUse(Model):
    number: int
    outcome: str
    wait_seconds: float
    organisation: str
    sealed: Encrypted | None
    secret_id: str | None
    secret_key: str | None


@dataclass(frozen=True)
class Owner:
    id: str
    organisation_id: str
    project_id: str | None


def _rows_of(credentials: str) -> str:
    return f"""
        SELECT credential.*, project.name AS project,
            CASE credential.scope WHEN 'sandbox' THEN credential.owner_id END AS sandbox
        FROM {credentials} AS credential
        LEFT JOIN projects AS project ON project.id = credential.project_id"""


_ROWS = _rows_of("credentials")


async def _change(database: Database, statement: str, *arguments: object) -> CredentialRow | None:
    query = f"WITH changed AS ({statement} RETURNING *) {_rows_of('changed')}"
    return await database.one(CredentialRow, query, *arguments)


async def create(
    database: Database,
    credential_id: str,
    owner: Owner,
    request: CreateCredential,
    sealed: Encrypted | None,
    is_rule: bool = False,
) -> CredentialRow | None:
    """Returns None if the id or the name is taken, or the owner is gone or has all that it may."""
    secret = request.secret
    return await _change(
        database,
        """INSERT INTO credentials (
            id, name, scope, owner_id, organisation_id, project_id, hosts, path_prefix, methods,
            header, format, username, env, uses_per_minute, sealed, secret_id, secret_key, is_rule
        ) SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $19
        WHERE (SELECT count(*) FROM credentials WHERE owner_id = $4 AND revoked_at IS NULL) < $18
            AND ($3 <> 'sandbox' OR EXISTS (
                SELECT FROM sandboxes WHERE id = $4 AND state <> 'deleted' FOR NO KEY UPDATE
            ))
        ON CONFLICT DO NOTHING""",
        *(credential_id, request.name, request.effective_scope),
        *(owner.id, owner.organisation_id, owner.project_id),
        *(request.hosts, request.path_prefix, request.methods),
        *(request.header, request.format, request.username, request.env, request.uses_per_minute),
        *(sealed, secret and secret.id, secret and secret.key),
        *(limits.CREDENTIALS_PER_SCOPE, is_rule),
    )


async def update(
    database: Database, credential_id: str, changes: UpdateCredential, sealed: Encrypted | None
) -> CredentialRow | None:
    secret = changes.secret
    return await _change(
        database,
        """UPDATE credentials SET uses_per_minute = coalesce($2, uses_per_minute),
            version = version + $3::boolean::integer,
            sealed = CASE WHEN $3 THEN $4 ELSE sealed END,
            secret_id = CASE WHEN $3 THEN $5 ELSE secret_id END,
            secret_key = CASE WHEN $3 THEN $6 ELSE secret_key END
        WHERE id = $1 AND revoked_at IS NULL""",
        *(credential_id, changes.uses_per_minute, bool(sealed or secret)),
        *(sealed, secret and secret.id, secret and secret.key),
    )


async def revoke(database: Database, credential_id: str) -> None:
    await database.value(
        """UPDATE credentials SET revoked_at = now(), sealed = NULL
        WHERE id = $1 AND revoked_at IS NULL""",
        credential_id,
    )


async def revoke_rules(database: Database, sandbox_id: str) -> None:
    await database.value(
        """UPDATE credentials SET revoked_at = now(), sealed = NULL
        WHERE owner_id = $1 AND is_rule AND revoked_at IS NULL""",
        sandbox_id,
    )


async def list_rules(database: Database, sandbox_id: str) -> list[EncryptedRule]:
    query = "SELECT * FROM credentials WHERE owner_id = $1 AND is_rule AND revoked_at IS NULL"
    return await database.all(EncryptedRule, f"{query} AND sealed IS NOT NULL", sandbox_id)


async def find(database: Database, credential_id: str) -> CredentialRow | None:
    return await database.one(CredentialRow, f"{_ROWS} WHERE credential.id = $1", credential_id)


async def list_visible(
    database: Database, caller: Caller, with_revoked: bool, after: str, limit: int
) -> list[CredentialRow]:
    return await database.all(
        CredentialRow,
        f"""{_ROWS} WHERE credential.organisation_id = $1
            AND ($2 OR coalesce(credential.project_id, $3) = $3)
            AND ($4 OR revoked_at IS NULL) AND credential.id > $5
        ORDER BY credential.id LIMIT $6""",
        *(caller.organisation_id, caller.is_admin, caller.project_id, with_revoked, after, limit),
    )


async def list_owned_by(database: Database, *owner_ids: str) -> list[CredentialRow]:
    query = f"{_ROWS} WHERE owner_id = ANY ($1) AND revoked_at IS NULL"
    return await database.all(CredentialRow, query, owner_ids)


async def take_use(
    database: Database, credential_id: str, sandbox: SandboxRow, request: CredentialRequest
) -> TakenUse | None:
    """Rate-limit, audit and fetch. Returns None if the credential has just been revoked."""
    return await database.one(
        TakenUse,
        """WITH credential AS (
            SELECT *, greatest(used_until, clock_timestamp())
                + interval '1 minute' / uses_per_minute AS next_used_until
            FROM credentials WHERE id = $1 AND revoked_at IS NULL FOR NO KEY UPDATE
        ), judged AS (
            SELECT *, extract(epoch FROM next_used_until - clock_timestamp()) - 60 AS wait_seconds
            FROM credential
        ), charged AS (
            UPDATE credentials SET used_until = next_used_until
            FROM judged WHERE credentials.id = judged.id AND wait_seconds <= 0
        ), audited AS (
            INSERT INTO credential_uses (
                credential_id, version, outcome, sandbox, project_id, host, port, method, path
            ) SELECT id, version, CASE WHEN wait_seconds <= 0 THEN 'added' ELSE 'rate_limited' END,
                $2, $3, $4, $5, $6, $7
            FROM judged RETURNING number, outcome
        ) SELECT number, outcome, wait_seconds, organisation.name AS organisation,
            sealed, secret_id, secret_key
        FROM audited, judged
        JOIN organisations AS organisation ON organisation.id = judged.organisation_id""",
        *(credential_id, sandbox.id, sandbox.project_id),
        *(request.host, request.port, request.method, request.path[:_PATH_CHARACTERS]),
    )


async def give_back(database: Database, use: TakenUse, outcome: str) -> None:
    """The value was not sent after all."""
    await database.value(
        """WITH amended AS (
            UPDATE credential_uses SET outcome = $2 WHERE number = $1 RETURNING credential_id
        ) UPDATE credentials SET used_until = used_until - interval '1 minute' / uses_per_minute
        FROM amended WHERE id = amended.credential_id""",
        use.number,
        outcome,
    )


async def list_uses(
    database: Database, credential_id: str, caller: Caller, before: int, limit: int
) -> list[NumberedUse]:
    return await database.all(
        NumberedUse,
        """SELECT * FROM credential_uses
        WHERE credential_id = $1 AND ($2 OR project_id = $3) AND number < $4
        ORDER BY number DESC LIMIT $5""",
        *(credential_id, caller.is_admin, caller.project_id, before, limit),
    )


async def purge_audit(database: Database, older_than_seconds: float) -> None:
    """Forget old uses, and then the revoked credentials that have none left."""
    await database.value(
        """WITH uses AS (
            DELETE FROM credential_uses WHERE number IN (
                SELECT number FROM credential_uses
                WHERE at < now() - make_interval(secs => $1) LIMIT 10000
            )
        ) DELETE FROM credentials WHERE revoked_at < now() - make_interval(secs => $1)
            AND NOT EXISTS (SELECT FROM credential_uses WHERE credential_id = credentials.id)""",
        older_than_seconds,
    )
