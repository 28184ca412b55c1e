"""The file in which `fireyard up` records the platform's URL and API key for local clients."""

import os
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import ValidationError

from fireyard.model.fields import Model

DEFAULT_PORT = 7720
DEFAULT_TLS_PORT = 7723
CONNECTION_FILE = "connection.json"


class Connection(Model):
    """A platform's URL, and an API key for that platform."""

    format_version: Literal[1] = 1
    url: str
    api_key: str

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that point Fireyard's and E2B's clients at the platform.

        Every E2B address is set, because E2B's clients call E2B's cloud for an unset address.
        """
        return {
            "FIREYARD_URL": self.url,
            "FIREYARD_API_KEY": self.api_key,
            **dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), self.url),
            "E2B_DOMAIN": urlsplit(self.url).netloc.replace("127.0.0.1", "localhost"),
            "E2B_API_KEY": self.api_key,
        }

    @classmethod
    def read(cls, data_dir: Path) -> Self | None:
        """Read the connection file in `data_dir`. Return None if it is missing or unreadable."""
        try:
            return cls.model_validate_json((data_dir / CONNECTION_FILE).read_bytes())
        except (OSError, ValidationError):
            return None


def default_data_dir() -> Path:
    """Return $FIREYARD_DATA_DIR, or /var/lib/fireyard."""
    return Path(os.environ.get("FIREYARD_DATA_DIR") or "/var/lib/fireyard")
