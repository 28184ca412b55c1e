"""The hosts of a one-machine platform: a folder with a file for each.

Control adds files and marks them. The watchdog starts a worker for each, and for one that is
marked, ends the worker and its VMs and then removes the file.
"""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from fireyard.model.fields import Model
from fireyard.model.ids import new_id

MAX_WORKERS = 16


class LocalHost(Model):
    format_version: Literal[1] = 1
    number: int
    id: str
    launched_at: datetime
    is_terminating: bool = False

    @classmethod
    def new(cls, number: int) -> "LocalHost":
        return cls(number=number, id=f"local-{new_id()}", launched_at=datetime.now(UTC))

    def file_in(self, folder: Path) -> Path:
        return folder / f"{self.number}.json"


def read_hosts(folder: Path) -> list[LocalHost]:
    found = []
    for file in folder.glob("*.json"):
        try:
            found.append(LocalHost.model_validate_json(file.read_bytes()))
        except FileNotFoundError:
            continue
    return sorted(found, key=lambda host: host.number)


def worker_name(number: int) -> str:
    return f"worker-{number}"
