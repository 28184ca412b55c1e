"""A project's named secrets, which network rules refer to. Values are stored encrypted."""

from datetime import datetime

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted


class SecretRow(Model):
    """A secret. `sealed` is its encrypted value."""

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
    encrypted: Encrypted,
    metadata: dict[str, str],
) -> None:
    """Add a secret, unless its name or id is taken or the project is at its limit."""
    await database.value(
        """INSERT INTO e2b_secrets (id, project_id, name, sealed, metadata)
        SELECT :secret_id, :project_id, :name, :encrypted, :metadata
        WHERE (SELECT count(*) FROM e2b_secrets WHERE project_id = :project_id) < :most
        ON CONFLICT DO NOTHING""",
        secret_id=secret_id,
        project_id=project_id,
        name=name,
        encrypted=encrypted,
        metadata=metadata,
        most=limits.SECRETS_PER_PROJECT,
    )


async def find(database: Database, project_id: str, id_or_name: str) -> SecretRow | None:
    """Return one of the project's secrets, by id or name in any letter case."""
    query = """SELECT * FROM e2b_secrets
        WHERE project_id = :project_id AND lower(:id_or_name) IN (id, name)"""
    return await database.one(SecretRow, query, project_id=project_id, id_or_name=id_or_name)


async def list_after(
    database: Database, project_id: str, after: str, limit: int
) -> list[SecretRow]:
    """Return a page of the project's secrets, in order of name."""
    query = """SELECT * FROM e2b_secrets WHERE project_id = :project_id AND name > :after
        ORDER BY name LIMIT :limit"""
    return await database.all(SecretRow, query, project_id=project_id, after=after, limit=limit)


async def rotate(
    database: Database, secret_id: str, encrypted: Encrypted, metadata: dict[str, str] | None
) -> SecretRow | None:
    """Replace a secret's value, and its metadata if that is given."""
    return await database.one(
        SecretRow,
        """UPDATE e2b_secrets SET sealed = :encrypted, metadata = coalesce(:metadata, metadata),
            version = version + 1, updated_at = now()
        WHERE id = :secret_id RETURNING *""",
        secret_id=secret_id,
        encrypted=encrypted,
        metadata=metadata,
    )


async def delete(database: Database, secret_id: str) -> None:
    """Delete a secret, if it exists."""
    await database.value("DELETE FROM e2b_secrets WHERE id = :secret_id", secret_id=secret_id)
