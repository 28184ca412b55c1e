"""When the platform's own secrets were rotated, and which hosts have the current CAs."""

from datetime import datetime

from fireyard.model.fields import Model
from fireyard.model.rotation import PlatformKey
from fireyard.store.database import Database


class _Rotation(Model):
    secret: str
    rotated_at: datetime


class _HostCas(Model):
    name: str
    authorities: str | None


async def note(database: Database, secret: PlatformKey) -> None:
    """Record that a secret has just been rotated."""
    query = """INSERT INTO rotations VALUES (:secret)
        ON CONFLICT (secret) DO UPDATE SET rotated_at = now()"""
    await database.value(query, secret=secret)


async def list_times(database: Database) -> dict[str, datetime]:
    """Return when each secret was last rotated. A secret that never was is left out."""
    rows = await database.all(_Rotation, "SELECT * FROM rotations")
    return {row.secret: row.rotated_at for row in rows}


async def outdate_egress_settings(database: Database) -> None:
    """Cause every resident sandbox's egress settings to be sent to its gateway again."""
    await database.value("UPDATE organisations SET egress_changes = egress_changes + 1")


async def list_held(database: Database) -> dict[str, str | None]:
    """Return, for each host, the identifier of the CAs that the host last reported."""
    query = "SELECT name, authorities FROM hosts WHERE status <> 'ended' ORDER BY name"
    return {row.name: row.authorities for row in await database.all(_HostCas, query)}
