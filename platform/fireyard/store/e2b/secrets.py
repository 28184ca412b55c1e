"""A project's named secrets, for network rules to refer to. A value is only ever here sealed."""

from datetime import datetime

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted


class SecretRow(Model):
    id: str
    name: str
    sealed: Encrypted
    version: int
    metadata: dict[str, str]
    created_at: datetime
    updated_at: datetime


async def add(
    database: Database,
    secret_id: str,
    project_id: str,
    name: str,
    sealed: Encrypted,
    metadata: dict[str, str],
) -> None:
    """Unless the name or the id is taken, or the project has all that it may."""
    await database.value(
        """INSERT INTO e2b_secrets (id, project_id, name, sealed, metadata)
        SELECT $1, $2, $3, $4, $5
        WHERE (SELECT count(*) FROM e2b_secrets WHERE project_id = $2) < $6
        ON CONFLICT DO NOTHING""",
        *(secret_id, project_id, name, sealed, metadata, limits.SECRETS_PER_PROJECT),
    )


async def find(database: Database, project_id: str, id_or_name: str) -> SecretRow | None:
    query = "SELECT * FROM e2b_secrets WHERE project_id = $1 AND lower($2) IN (id, name)"
    return await database.one(SecretRow, query, project_id, id_or_name)


async def list_after(
    database: Database, project_id: str, after: str, limit: int
) -> list[SecretRow]:
    query = "SELECT * FROM e2b_secrets WHERE project_id = $1 AND name > $2 ORDER BY name LIMIT $3"
    return await database.all(SecretRow, query, project_id, after, limit)


async def rotate(
    database: Database, secret_id: str, sealed: Encrypted, metadata: dict[str, str] | None
) -> SecretRow | None:
    return await database.one(
        SecretRow,
        """UPDATE e2b_secrets SET sealed = $2, metadata = coalesce($3, metadata),
            version = version + 1, updated_at = now()
        WHERE id = $1 RETURNING *""",
        *(secret_id, sealed, metadata),
    )


async def delete(database: Database, secret_id: str) -> None:
    await database.value("DELETE FROM e2b_secrets WHERE id = $1", secret_id)
