"""Replacing the platform's own secrets, and following who has taken them up."""

from datetime import datetime

from fireyard.model.fields import Model
from fireyard.model.rotation import PlatformKey
from fireyard.store.database import Database


class _Rotation(Model):
    secret: str
    rotated_at: datetime


class _Holder(Model):
    name: str
    authorities: str | None


async def note(database: Database, secret: PlatformKey) -> None:
    query = (
        "INSERT INTO rotations VALUES ($1) ON CONFLICT (secret) DO UPDATE SET rotated_at = now()"
    )
    await database.value(query, secret)


async def list_times(database: Database) -> dict[str, datetime]:
    rows = await database.all(_Rotation, "SELECT * FROM rotations")
    return {row.secret: row.rotated_at for row in rows}


async def outdate_egress_settings(database: Database) -> None:
    """Every resident sandbox's are then sent to its gateway again."""
    await database.value("UPDATE organisations SET egress_changes = egress_changes + 1")


async def list_held(database: Database) -> dict[str, str | None]:
    query = "SELECT name, authorities FROM hosts WHERE status <> 'ended' ORDER BY name"
    return {row.name: row.authorities for row in await database.all(_Holder, query)}
