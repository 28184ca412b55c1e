"""The pinned versions of Debian and Firecracker, from data/pins.toml."""

import tomllib
from functools import cache
from pathlib import Path

from pydantic import BaseModel

DATA = Path(__file__).with_name("data")


class DebianPin(BaseModel):
    """The Debian suite that guests are built from, and the name of its Python package."""

    suite: str
    python: str


class DownloadPin(BaseModel):
    """A release archive, and the SHA-256 that the archive must have."""

    version: str
    url: str
    sha256: str


class GuestPins(BaseModel):
    """The content of pins.toml. Earlier Firecrackers are kept to load older snapshots."""

    debian: DebianPin
    firecracker: DownloadPin
    earlier_firecrackers: list[DownloadPin] = []


@cache
def pins() -> GuestPins:
    """Read pins.toml, once."""
    return GuestPins.model_validate(tomllib.loads((DATA / "pins.toml").read_text()))
