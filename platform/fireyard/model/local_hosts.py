"""The hosts of a one-machine platform, stored as a folder with one file for each host.

The control plane adds a file to launch a host, and sets `is_terminating` to terminate a host. The
watchdog runs a worker for each file. For a terminating host, the watchdog stops the worker and its
VMs, and then removes the file.
"""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.ids import new_id

MAX_WORKERS = 16


class LocalHost(Model):
    """One worker on this machine, which stands in for a cloud instance."""

    format_version: Literal[1] = 1
    number: int
    id: str
    launched_at: datetime
    is_terminating: bool = False

    @classmethod
    def new(cls, number: int) -> "LocalHost":
        """Describe a host that is launched now."""
        return cls(number=number, id=f"local-{new_id()}", launched_at=datetime.now(UTC))

    def file_in(self, folder: Path) -> Path:
        """Return the path of this host's file in `folder`."""
        return folder / f"{self.number}.json"


def read_hosts(folder: Path) -> list[LocalHost]:
    """Read every host's file in `folder`, in order of number."""
    found = []
    for file in folder.glob("*.json"):
        try:
            found.append(LocalHost.model_validate_json(file.read_bytes()))
        except FileNotFoundError:
            continue
    return sorted(found, key=lambda host: host.number)


def worker_name(number: int) -> str:
    """Return the host name under which worker `number` registers."""
    return f"worker-{number}"
