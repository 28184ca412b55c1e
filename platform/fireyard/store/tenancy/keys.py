"""API keys. Only a key's hash is stored."""

from datetime import datetime

from fireyard.model.ids import api_key_in, hash_api_key, is_id, new_api_key, new_id
from fireyard.model.network import NetworkPolicy
from fireyard.model.tenancy import ApiKey, CreateKey, NewApiKey
from fireyard.store.database import Database


class Caller(ApiKey):
    """A key, with what a request needs to know of its owner."""

    project_id: str
    organisation_id: str
    in_operator_organisation: bool
    requests_per_second: int | None
    network_default: NetworkPolicy | None
    network_ceiling: NetworkPolicy | None

    @property
    def is_admin(self) -> bool:
        return self.role == "admin"

    def may_see(self, organisation_id: str, project_id: str) -> bool:
        return (
            self.organisation_id == organisation_id
            if self.is_admin
            else self.project_id == project_id
        )

    @property
    def is_operator(self) -> bool:
        return self.is_admin and self.in_operator_organisation


def _with_owner(keys: str) -> str:
    return f"""
        SELECT key.*, project.name AS project, organisation.name AS organisation,
            organisation.id AS organisation_id, organisation.requests_per_second,
            organisation.network_default, organisation.network_ceiling,
            organisation.is_operator AS in_operator_organisation
        FROM {keys} AS key
        JOIN projects AS project ON project.id = key.project_id
        JOIN organisations AS organisation ON organisation.id = project.organisation_id"""


async def authenticate(database: Database, key: str) -> Caller | None:
    query = f"{_with_owner('api_keys')} WHERE key.hash = $1 AND key.revoked_at IS NULL"
    return await database.one(Caller, query, hash_api_key(key))


async def find_caller(database: Database, key_id: str) -> Caller | None:
    query = f"{_with_owner('api_keys')} WHERE key.id = $1 AND key.revoked_at IS NULL"
    return await database.one(Caller, query, key_id)


async def is_revoked(database: Database, key_id: str) -> bool:
    query = "SELECT revoked_at IS NOT NULL FROM api_keys WHERE id = $1"
    return bool(await database.value(query, key_id))


async def create(
    database: Database, organisation: str, request: CreateKey, key: str | None = None
) -> NewApiKey | None:
    """Returns None if there is no such project, or if `key` is known already, even as revoked."""
    key = key or new_api_key()
    created = await database.one(
        ApiKey,
        f"""WITH created AS (
            INSERT INTO api_keys (id, project_id, name, role, hash, hint)
            SELECT $1, project.id, $4, $5, $6, $7
            FROM projects AS project JOIN organisations AS organisation
                ON organisation.id = project.organisation_id
            WHERE organisation.name = $2 AND project.name = $3
            ON CONFLICT (hash) DO NOTHING RETURNING *
        ) {_with_owner("created")}""",
        new_id(),
        organisation,
        request.project,
        request.name,
        request.role,
        hash_api_key(key),
        key[-4:],
    )
    return None if created is None else NewApiKey(**created.model_dump(), key=key)


async def list_after(database: Database, organisation: str, after: str, limit: int) -> list[ApiKey]:
    query = f"""{_with_owner("api_keys")}
        WHERE organisation.name = $1 AND key.id > $2 ORDER BY key.id LIMIT $3"""
    return await database.all(ApiKey, query, organisation, after, limit)


async def find(database: Database, id_or_key: str, organisation_id: str | None) -> ApiKey | None:
    """Find a key of that organisation, or of any, by its id or value. It may be revoked."""
    key_id = id_or_key.strip()
    return await database.one(
        ApiKey,
        f"""{_with_owner("api_keys")} WHERE (key.id = $1 OR key.hash = $2)
            AND organisation.id = coalesce($3, organisation.id)""",
        # Only a hash reaches the database, whose own log may quote a parameter.
        key_id if is_id(key_id) and api_key_in(key_id) == key_id else None,
        hash_api_key(api_key_in(id_or_key)),
        organisation_id,
    )


async def revoke(database: Database, key_id: str) -> datetime:
    """Revoke the key, and return when it was first revoked."""
    revoked_at: datetime = await database.value(
        """UPDATE api_keys SET revoked_at = coalesce(revoked_at, now()) WHERE id = $1
        RETURNING revoked_at""",
        key_id,
    )
    return revoked_at
