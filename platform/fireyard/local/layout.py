"""Where a platform on this machine keeps things, and how it was last started."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fireyard.model.connection import CONNECTION_FILE, Connection
from fireyard.model.fields import Model
from fireyard.model.local_hosts import MAX_WORKERS, worker_name
from fireyard.model.sandboxes import VmmName
from fireyard.system.files import write_atomically
from fireyard.system.programs import HostError

UIDS_PER_WORKER = 1024

_FIRST_UID = 1_000_000_000


class LocalConfig(Model):
    format_version: Literal[1] = 1
    port: int
    workers: int
    max_workers: int = 0
    """The autoscaler may go up to this, if it is above `workers`."""
    vmm: VmmName
    firecracker_dir: Path | None
    guest_bundle_dir: Path
    bucket: str | None = None
    database_url: str | None
    """Set only for a database that the platform does not run itself."""

    @property
    def most_workers(self) -> int:
        return max(self.workers, self.max_workers)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


@dataclass(frozen=True)
class DataDir:
    root: Path

    @property
    def name(self) -> str:
        """Tells this platform's cgroups and sockets from those of others on the machine."""
        return f"fireyard-{self._digest.hex()[:10]}"

    @property
    def volume(self) -> Path:
        return self.root / "volume"

    @property
    def objects(self) -> Path:
        return self.root / "objects"

    @property
    def hosts(self) -> Path:
        return self.root / "hosts"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def pid_files(self) -> Path:
        return self.root / "run"

    @property
    def bench(self) -> Path:
        """Each folder in it is the data folder of something that `fireyard bench` has started."""
        return self.root / "bench"

    @property
    def worker_token(self) -> Path:
        return self.root / "worker-token"

    @property
    def master_key(self) -> Path:
        return self.root / "master-key"

    @property
    def settings_file(self) -> Path:
        return self.root / "settings.json"

    @property
    def lock(self) -> Path:
        return self.root / "platform.lock"

    def worker_dir(self, number: int) -> Path:
        return self.volume / worker_name(number)

    def cgroup_parent(self, number: int) -> str:
        return f"{self.name}-{number}"

    def first_uid(self, number: int) -> int:
        return _FIRST_UID + self._slot(number) * UIDS_PER_WORKER

    def gateway_uid(self, number: int) -> int:
        return _FIRST_UID - 1 - self._slot(number)

    def gateway_socket(self, number: int) -> str:
        """It is abstract, because the gateway may not be able to enter the data folder."""
        return f"@{self.name}-{number}"

    def has_vms(self, number: int) -> bool:
        return any(self.worker_dir(number).glob("vms/*/*/record.json"))

    def read_config(self) -> LocalConfig | None:
        path = self.root / "platform.json"
        try:
            return LocalConfig.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValidationError as error:
            raise HostError(f"{path} is damaged, or is from a newer Fireyard.") from error

    def write_config(self, config: LocalConfig) -> None:
        write_atomically(self.root / "platform.json", config.model_dump_json(indent=2))

    def write_connection(self, connection: Connection) -> None:
        write_atomically(self.root / CONNECTION_FILE, connection.model_dump_json(indent=2))

    def _slot(self, number: int) -> int:
        return int.from_bytes(self._digest[:2]) * MAX_WORKERS + number - 1

    @property
    def _digest(self) -> bytes:
        return hashlib.sha256(os.fsencode(self.root)).digest()


def gateway_name(number: int) -> str:
    return f"gateway-{number}"
