"""The API keys and credentials that a data folder's platforms are known to have revoked.

A restore records them in the data folder before it replaces the database. So a later restore in
that folder still knows them, even after an interruption, or if an older backup came in between.
"""

from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fireyard.model.fields import Model
from fireyard.store.database import Database
from fireyard.store.storage import backups
from fireyard.system.files import write_atomically
from fireyard.system.programs import HostError

REVOCATIONS_FILE = "revocations.json"


class Revocations(Model):
    """When each API key and credential was revoked, by id."""

    format_version: Literal[1] = 1
    keys: dict[str, datetime] = {}
    credentials: dict[str, datetime] = {}

    def including(self, other: "Revocations") -> "Revocations":
        """Return the revocations of both."""
        return Revocations(
            keys=other.keys | self.keys, credentials=other.credentials | self.credentials
        )


async def list_revocations(database: Database) -> Revocations:
    """Return the revocations that a database records."""
    return Revocations(
        keys=await backups.list_revoked_keys(database),
        credentials=await backups.list_revoked_credentials(database),
    )


def read_revocations(data_dir: Path) -> Revocations:
    """Return the revocations that earlier restores recorded in the data folder."""
    path = data_dir / REVOCATIONS_FILE
    try:
        return Revocations.model_validate_json(path.read_bytes() if path.exists() else "{}")
    except ValidationError:
        raise HostError(
            f"Cannot read {path}. If a newer Fireyard wrote the file, use that version. "
            "Otherwise delete the file, and check the keys after the restore."
        ) from None


def write_revocations(data_dir: Path, revocations: Revocations) -> None:
    """Record the revocations for later restores."""
    write_atomically(data_dir / REVOCATIONS_FILE, revocations.model_dump_json(indent=1))
