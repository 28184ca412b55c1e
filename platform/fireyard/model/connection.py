"""Where a platform on this machine leaves its address and key, for clients to find."""

import os
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import ValidationError

from fireyard.model.fields import Model

DEFAULT_PORT = 7720
CONNECTION_FILE = "connection.json"


class Connection(Model):
    format_version: Literal[1] = 1
    url: str
    api_key: str

    @property
    def variables(self) -> dict[str, str]:
        """For any address that is left unset, E2B's clients would call E2B's cloud."""
        return {
            "FIREYARD_URL": self.url,
            "FIREYARD_API_KEY": self.api_key,
            **dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), self.url),
            "E2B_DOMAIN": urlsplit(self.url).netloc.replace("127.0.0.1", "localhost"),
            "E2B_API_KEY": self.api_key,
        }

    @classmethod
    def read(cls, data_dir: Path) -> Self | None:
        try:
            return cls.model_validate_json((data_dir / CONNECTION_FILE).read_bytes())
        except (OSError, ValidationError):
            return None


def default_data_dir() -> Path:
    return Path(os.environ.get("FIREYARD_DATA_DIR") or "/var/lib/fireyard")
