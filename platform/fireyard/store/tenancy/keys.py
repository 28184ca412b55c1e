"""API keys. Only a key's hash is stored."""

from datetime import datetime

from fireyard.model.ids import api_key_in, hash_api_key, is_id, new_api_key, new_id
from fireyard.model.network import NetworkPolicy
from fireyard.model.tenancy import ApiKey, CreateKey, NewApiKey, Suspension
from fireyard.store.database import Database


class Caller(ApiKey):
    """An API key, with what a request needs to know about the key's organisation."""

    project_id: str
    organisation_id: str
    in_operator_organisation: bool
    requests_per_second: int | None
    network_default: NetworkPolicy | None
    network_ceiling: NetworkPolicy | None
    suspension: Suspension | None

    @property
    def is_admin(self) -> bool:
        """Return whether the key may act on its whole organisation."""
        return self.role == "admin"

    def may_see(self, organisation_id: str, project_id: str) -> bool:
        """Return whether the key may see what belongs to that organisation and project."""
        return (
            self.organisation_id == organisation_id
            if self.is_admin
            else self.project_id == project_id
        )

    @property
    def is_operator(self) -> bool:
        """Return whether the key may administer the platform."""
        return self.is_admin and self.in_operator_organisation


def _with_owner(keys: str) -> str:
    return f"""
        SELECT key.*, project.name AS project, organisation.name AS organisation,
            organisation.id AS organisation_id, organisation.requests_per_second,
            organisation.network_default, organisation.network_ceiling, organisation.suspension,
            organisation.is_operator AS in_operator_organisation
        FROM {keys} AS key
        JOIN projects AS project ON project.id = key.project_id
        JOIN organisations AS organisation ON organisation.id = project.organisation_id"""


async def authenticate(database: Database, key: str) -> Caller | None:
    """Return the caller that has this key, unless the key is unknown or revoked."""
    query = f"{_with_owner('api_keys')} WHERE key.hash = :hash AND key.revoked_at IS NULL"
    return await database.one(Caller, query, hash=hash_api_key(key))


async def find_caller(database: Database, key_id: str) -> Caller | None:
    """Return the caller with this key id, unless the key is unknown or revoked."""
    query = f"{_with_owner('api_keys')} WHERE key.id = :key_id AND key.revoked_at IS NULL"
    return await database.one(Caller, query, key_id=key_id)


async def is_revoked(database: Database, key_id: str) -> bool:
    """Return whether the key exists and has been revoked."""
    query = "SELECT revoked_at IS NOT NULL FROM api_keys WHERE id = :key_id"
    return bool(await database.value(query, key_id=key_id))


async def create(
    database: Database,
    organisation: str,
    request: CreateKey,
    key: str | None = None,
    created_by_key: str | None = None,
) -> NewApiKey | None:
    """Add a key, with a random value unless `key` is given.

    Returns None if there is no such project, or if `key` already exists, even as a revoked key.
    """
    key = key or new_api_key()
    created = await database.one(
        ApiKey,
        f"""WITH created AS (
            INSERT INTO api_keys (
                id, project_id, name, role, can_approve, hash, hint, created_by_key
            ) SELECT :id, project.id, :name, :role, :can_approve, :hash, :hint, :created_by_key
            FROM projects AS project JOIN organisations AS organisation
                ON organisation.id = project.organisation_id
            WHERE organisation.name = :organisation AND project.name = :project
            ON CONFLICT (hash) DO NOTHING RETURNING *
        ) {_with_owner("created")}""",
        id=new_id(),
        organisation=organisation,
        project=request.project,
        name=request.name,
        role=request.role,
        can_approve=request.can_approve,
        hash=hash_api_key(key),
        hint=key[-4:],
        created_by_key=created_by_key,
    )
    return None if created is None else NewApiKey(**created.model_dump(), key=key)


async def list_after(database: Database, organisation: str, after: str, limit: int) -> list[ApiKey]:
    """Return a page of an organisation's keys, including revoked keys, in order of id."""
    query = f"""{_with_owner("api_keys")}
        WHERE organisation.name = :organisation AND key.id > :after ORDER BY key.id LIMIT :limit"""
    return await database.all(ApiKey, query, organisation=organisation, after=after, limit=limit)


async def find(database: Database, id_or_key: str, organisation_id: str | None) -> ApiKey | None:
    """Find a key of that organisation, or of any, by its id or value. It may be revoked."""
    key_id = id_or_key.strip()
    return await database.one(
        ApiKey,
        f"""{_with_owner("api_keys")} WHERE (key.id = :id OR key.hash = :hash)
            AND organisation.id = coalesce(:organisation_id, organisation.id)""",
        id=key_id if is_id(key_id) and api_key_in(key_id) == key_id else None,
        hash=hash_api_key(api_key_in(id_or_key)),
        organisation_id=organisation_id,
    )


async def revoke(database: Database, key_id: str) -> datetime:
    """Revoke the key, and return when it was first revoked."""
    revoked_at: datetime = await database.value(
        """UPDATE api_keys SET revoked_at = coalesce(revoked_at, now()) WHERE id = :key_id
        RETURNING revoked_at""",
        key_id=key_id,
    )
    return revoked_at
