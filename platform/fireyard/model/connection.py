"""The file in which `fireyard up` or `fireyard login` records a platform's URL and an API key."""

import os
from ipaddress import ip_address
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field

from fireyard.model.fields import Model

DEFAULT_PORT = 7720
DEFAULT_TLS_PORT = 7723
CONNECTION_FILE = "connection.json"


class Connection(Model):
    """A platform's URL, and an API key for that platform."""

    format_version: Literal[1] = 1
    url: str
    api_key: str = Field(repr=False)
    ca_certificate: str | None = None
    """The only CAs to trust for this URL, in PEM. None means the usual public CAs."""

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
    def read(cls, folder: Path) -> Self | None:
        """Read the connection file in `folder`. Return None if it is missing or unreadable."""
        try:
            return cls.model_validate_json((folder / CONNECTION_FILE).read_text("utf-8-sig"))
        except (OSError, ValueError):
            return None


def default_data_dir() -> Path:
    """Return $FIREYARD_DATA_DIR, or /var/lib/fireyard."""
    return Path(os.environ.get("FIREYARD_DATA_DIR") or "/var/lib/fireyard")


def login_dir() -> Path:
    """Return the folder of `fireyard login`: $FIREYARD_LOGIN_DIR, or ~/.config/fireyard."""
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(os.environ.get("FIREYARD_LOGIN_DIR") or Path(config, "fireyard"))


def is_loopback(host: str) -> bool:
    """Return whether a host name or an IP address always means this machine."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.rpartition(".")[2] == "localhost"
