"""Credentials, and the record of their uses. Values are stored encrypted, in `sealed`."""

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
from fireyard.store.tenancy.keys import Caller

Encrypted = dict[str, Any]

_PATH_CHARACTERS = 256


class CredentialRow(CredentialInfo):
    """A credential and its owner, without its value."""

    owner_id: str
    organisation_id: str
    project_id: str | None

    def is_visible_to(self, caller: Caller) -> bool:
        """Return whether the caller's key may see this credential."""
        is_in_scope = caller.is_admin or self.project_id in (None, caller.project_id)
        return self.organisation_id == caller.organisation_id and is_in_scope


class EncryptedRule(Model):
    """A credential that holds a whole header from a network rule."""

    id: str
    hosts: list[str]
    header: str
    sealed: Encrypted


class NumberedUse(CredentialUse):
    """A use of a credential, with the number that is its cursor."""

    number: int


class ValueSource(Model):
    """Where a credential's value is."""

    organisation: str
    sealed: Encrypted | None
    secret_id: str | None
    secret_key: str | None


class TakenUse(ValueSource):
    """The outcome of asking to use a credential."""

    number: int
    outcome: str
    wait_seconds: float


@dataclass(frozen=True)
class Owner:
    """The organisation, project or sandbox that a credential belongs to."""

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


async def _change(
    database: Database, statement: str, /, **parameters: object
) -> CredentialRow | None:
    query = f"WITH changed AS ({statement} RETURNING *) {_rows_of('changed')}"
    return await database.one(CredentialRow, query, **parameters)


async def create(
    database: Database,
    credential_id: str,
    owner: Owner,
    request: CreateCredential,
    encrypted: Encrypted | None,
    key_id: str,
    is_rule: bool = False,
) -> CredentialRow | None:
    """Add a credential.

    Returns None if the id or the name is taken, or the owner is deleted or at its limit.
    """
    secret = request.secret
    return await _change(
        database,
        """INSERT INTO credentials (
            id, name, scope, owner_id, organisation_id, project_id, hosts, path_prefix, methods,
            header, format, username, env, uses_per_minute, sealed, secret_id, secret_key, is_rule,
            set_by_key, set_at
        ) SELECT :id, :name, :scope, :owner_id, :organisation_id, :project_id, :hosts, :path_prefix,
            :methods, :header, :format, :username, :env, :uses_per_minute, :encrypted, :secret_id,
            :secret_key, :is_rule, :key_id, now()
        WHERE (
            SELECT count(*) FROM credentials WHERE owner_id = :owner_id AND revoked_at IS NULL
        ) < :most AND (:scope <> 'sandbox' OR EXISTS (
            SELECT FROM sandboxes WHERE id = :owner_id AND state <> 'deleted' FOR NO KEY UPDATE
        )) ON CONFLICT DO NOTHING""",
        id=credential_id,
        name=request.name,
        scope=request.effective_scope,
        owner_id=owner.id,
        organisation_id=owner.organisation_id,
        project_id=owner.project_id,
        hosts=request.hosts,
        path_prefix=request.path_prefix,
        methods=request.methods,
        header=request.header,
        format=request.format,
        username=request.username,
        env=request.env,
        uses_per_minute=request.uses_per_minute,
        encrypted=encrypted,
        secret_id=secret and secret.id,
        secret_key=secret and secret.key,
        most=limits.CREDENTIALS_PER_SCOPE,
        is_rule=is_rule,
        key_id=key_id,
    )


async def update(
    database: Database,
    credential_id: str,
    changes: UpdateCredential,
    encrypted: Encrypted | None,
    key_id: str,
) -> CredentialRow | None:
    """Change a credential's rate limit or value. Returns None if it has been revoked."""
    secret = changes.secret
    return await _change(
        database,
        """UPDATE credentials SET uses_per_minute = coalesce(:uses_per_minute, uses_per_minute),
            version = version + :has_new_value::boolean::integer,
            sealed = CASE WHEN :has_new_value THEN :encrypted ELSE sealed END,
            secret_id = CASE WHEN :has_new_value THEN :secret_id ELSE secret_id END,
            secret_key = CASE WHEN :has_new_value THEN :secret_key ELSE secret_key END,
            set_by_key = CASE WHEN :has_new_value THEN :key_id ELSE set_by_key END,
            set_at = CASE WHEN :has_new_value THEN now() ELSE set_at END
        WHERE id = :credential_id AND revoked_at IS NULL""",
        credential_id=credential_id,
        uses_per_minute=changes.uses_per_minute,
        key_id=key_id,
        has_new_value=bool(encrypted or secret),
        encrypted=encrypted,
        secret_id=secret and secret.id,
        secret_key=secret and secret.key,
    )


async def revoke(database: Database, credential_id: str) -> None:
    """Revoke a credential, and erase its value."""
    await database.value(
        """UPDATE credentials SET revoked_at = now(), sealed = NULL
        WHERE id = :credential_id AND revoked_at IS NULL""",
        credential_id=credential_id,
    )


async def revoke_rules(database: Database, sandbox_id: str) -> None:
    """Revoke the credentials that came from a sandbox's network rules."""
    await database.value(
        """UPDATE credentials SET revoked_at = now(), sealed = NULL
        WHERE owner_id = :sandbox_id AND is_rule AND revoked_at IS NULL""",
        sandbox_id=sandbox_id,
    )


async def list_rules(database: Database, sandbox_id: str) -> list[EncryptedRule]:
    """Return the live credentials that came from a sandbox's network rules."""
    query = """SELECT * FROM credentials
        WHERE owner_id = :sandbox_id AND is_rule AND revoked_at IS NULL AND sealed IS NOT NULL"""
    return await database.all(EncryptedRule, query, sandbox_id=sandbox_id)


async def find(database: Database, credential_id: str) -> CredentialRow | None:
    """Return a credential, even a revoked one. The caller must check access."""
    return await database.one(
        CredentialRow, f"{_ROWS} WHERE credential.id = :credential_id", credential_id=credential_id
    )


async def list_visible(
    database: Database, caller: Caller, with_revoked: bool, after: str, limit: int
) -> list[CredentialRow]:
    """Return a page of the credentials that the caller may see, in order of id."""
    return await database.all(
        CredentialRow,
        f"""{_ROWS} WHERE credential.organisation_id = :organisation_id
            AND (:is_admin OR coalesce(credential.project_id, :project_id) = :project_id)
            AND (:with_revoked OR revoked_at IS NULL) AND credential.id > :after
        ORDER BY credential.id LIMIT :limit""",
        organisation_id=caller.organisation_id,
        is_admin=caller.is_admin,
        project_id=caller.project_id,
        with_revoked=with_revoked,
        after=after,
        limit=limit,
    )


async def list_owned_by(database: Database, *owner_ids: str) -> list[CredentialRow]:
    """Return the live credentials of these organisations, projects or sandboxes."""
    query = f"{_ROWS} WHERE owner_id = ANY (:owner_ids) AND revoked_at IS NULL"
    return await database.all(CredentialRow, query, owner_ids=owner_ids)


async def find_source(database: Database, credential_id: str) -> ValueSource | None:
    """Return where a live credential's value is, for masking it. This records no use."""
    query = """SELECT organisation.name AS organisation, sealed, secret_id, secret_key
        FROM credentials JOIN organisations AS organisation ON organisation.id = organisation_id
        WHERE credentials.id = :credential_id AND revoked_at IS NULL"""
    return await database.one(ValueSource, query, credential_id=credential_id)


async def take_use(
    database: Database,
    credential_id: str,
    sandbox_id: str,
    project_id: str,
    request: CredentialRequest,
) -> TakenUse | None:
    """Apply the rate limit, record the use and fetch the value, in one statement.

    `sandbox_id` is empty for an image pull. Returns None if the credential has just been revoked.
    """
    return await database.one(
        TakenUse,
        """WITH credential AS (
            SELECT *, greatest(used_until, clock_timestamp())
                + interval '1 minute' / uses_per_minute AS next_used_until
            FROM credentials WHERE id = :credential_id AND revoked_at IS NULL FOR NO KEY UPDATE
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
                :sandbox_id, :project_id, :host, :port, :method, :path
            FROM judged RETURNING number, outcome
        ) SELECT number, outcome, wait_seconds, organisation.name AS organisation,
            sealed, secret_id, secret_key
        FROM audited, judged
        JOIN organisations AS organisation ON organisation.id = judged.organisation_id""",
        credential_id=credential_id,
        sandbox_id=sandbox_id,
        project_id=project_id,
        host=request.host,
        port=request.port,
        method=request.method,
        path=request.path[:_PATH_CHARACTERS],
    )


async def give_back(database: Database, use: TakenUse, outcome: str) -> None:
    """Refund a use whose value was not sent after all, and record the real outcome."""
    await database.value(
        """WITH amended AS (
            UPDATE credential_uses SET outcome = :outcome WHERE number = :number
            RETURNING credential_id
        ) UPDATE credentials SET used_until = used_until - interval '1 minute' / uses_per_minute
        FROM amended WHERE id = amended.credential_id""",
        number=use.number,
        outcome=outcome,
    )


async def list_uses(
    database: Database, credential_id: str, caller: Caller, before: int, limit: int
) -> list[NumberedUse]:
    """Return a page of the uses that the caller may see, newest first."""
    return await database.all(
        NumberedUse,
        """SELECT * FROM credential_uses
        WHERE credential_id = :credential_id AND (:is_admin OR project_id = :project_id)
            AND number < :before
        ORDER BY number DESC LIMIT :limit""",
        credential_id=credential_id,
        is_admin=caller.is_admin,
        project_id=caller.project_id,
        before=before,
        limit=limit,
    )


async def purge_audit(database: Database, older_than_seconds: float) -> None:
    """Delete a batch of old uses, and the old revoked credentials that have no uses left."""
    await database.value(
        """WITH uses AS (
            DELETE FROM credential_uses WHERE number IN (
                SELECT number FROM credential_uses
                WHERE at < now() - make_interval(secs => :seconds) LIMIT 10000
            )
        ) DELETE FROM credentials WHERE revoked_at < now() - make_interval(secs => :seconds)
            AND NOT EXISTS (SELECT FROM credential_uses WHERE credential_id = credentials.id)""",
        seconds=older_than_seconds,
    )
