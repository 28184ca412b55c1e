"""The layout of a local platform's data folder, and the record of its last start."""

import hashlib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fireyard.local.public_access import PublicAccess
from fireyard.model.connection import CONNECTION_FILE, Connection, default_data_dir
from fireyard.model.fields import Model
from fireyard.model.local_hosts import MAX_WORKERS, worker_name
from fireyard.model.sandboxes import VmmName
from fireyard.system.files import write_atomically
from fireyard.system.programs import HostError

UIDS_PER_WORKER = 1024

_FIRST_UID = 1_000_000_000


class LocalConfig(Model):
    """What the last start derived from the settings, as stored in platform.json."""

    format_version: Literal[1] = 1
    port: int
    workers: int
    max_workers: int = 0
    """The autoscaler's maximum. It has no effect unless it is above `workers`."""
    vmm: VmmName
    firecracker_dir: Path | None
    guest_bundle_dir: Path
    bucket: str | None = None
    database_url: str | None
    """Set only for a database that the platform does not run itself."""
    public: PublicAccess | None = None
    tls_dir: Path | None = None
    """The folder with the certificate of the public listener."""

    @property
    def worker_limit(self) -> int:
        """Return the largest number of workers that the platform may have."""
        return max(self.workers, self.max_workers)

    @property
    def url(self) -> str:
        """Return the URL of the API on loopback."""
        return f"http://127.0.0.1:{self.port}"


@dataclass(frozen=True)
class DataDir:
    """A platform's data folder, and the names and user ids that derive from its path."""

    root: Path

    @property
    def name(self) -> str:
        """Return a name, unique on this machine, for the platform's cgroups and sockets."""
        return f"fireyard-{self._digest.hex()[:10]}"

    @property
    def option(self) -> str:
        """Return the option, if any, that a suggested command needs in order to use this folder."""
        is_default = self.root == default_data_dir().resolve()
        return "" if is_default else f" --data-dir {shlex.quote(str(self.root))}"

    @property
    def volume(self) -> Path:
        """Return the mount point of the btrfs data disk. It is not a tenant's volume."""
        return self.root / "volume"

    @property
    def objects(self) -> Path:
        """Return the folder that is the object store when there is no bucket."""
        return self.root / "objects"

    @property
    def hosts(self) -> Path:
        """Return the folder that stands in for a scaling group, with a file for each host."""
        return self.root / "hosts"

    @property
    def logs(self) -> Path:
        """Return the folder that holds each service's log."""
        return self.root / "logs"

    @property
    def pid_files(self) -> Path:
        """Return the folder that holds each service's pid file."""
        return self.root / "run"

    @property
    def bench(self) -> Path:
        """Return the parent of the data folders that `fireyard bench` creates."""
        return self.root / "bench"

    @property
    def worker_token(self) -> Path:
        """Return the file with the token that workers present to the control plane."""
        return self.root / "worker-token"

    @property
    def master_key(self) -> Path:
        """Return the file with the key that encrypts secrets in the database."""
        return self.root / "master-key"

    @property
    def settings_file(self) -> Path:
        """Return the file that holds the saved settings."""
        return self.root / "settings.json"

    @property
    def config_file(self) -> Path:
        """Return the file that records the last start."""
        return self.root / "platform.json"

    @property
    def tls(self) -> Path:
        """Return the folder that holds the certificates of the public listener."""
        return self.root / "tls"

    @property
    def generated_ca(self) -> Path:
        """Return the file with the certificate of the generated CA, which clients must trust."""
        return self.tls / "generated" / "ca.crt"

    @property
    def lock(self) -> Path:
        """Return the file that `up` and `down` lock while they run."""
        return self.root / "platform.lock"

    def worker_dir(self, number: int) -> Path:
        """Return a worker's folder on the data disk."""
        return self.volume / worker_name(number)

    def cgroup_parent(self, number: int) -> str:
        """Return the name of the cgroup that contains a worker's VMs."""
        return f"{self.name}-{number}"

    def first_uid(self, number: int) -> int:
        """Return the first user id of the range that a worker's VMs run as."""
        return _FIRST_UID + self._slot(number) * UIDS_PER_WORKER

    def gateway_uid(self, number: int) -> int:
        """Return the user id that a worker's gateway runs as."""
        return _FIRST_UID - 1 - self._slot(number)

    def gateway_socket(self, number: int) -> str:
        """Return the address at which a worker listens for its gateway.

        The socket is abstract, because the gateway may not be able to enter the data folder.
        """
        return f"@{self.name}-{number}"

    def has_vms(self, number: int) -> bool:
        """Return whether a worker has the record of any VM on the data disk."""
        return any(self.worker_dir(number).glob("vms/*/*/record.json"))

    def read_config(self) -> LocalConfig | None:
        """Return the options of the last start, or None if the platform has never started."""
        path = self.config_file
        try:
            return LocalConfig.model_validate_json(path.read_bytes()) if path.exists() else None
        except ValidationError as error:
            raise HostError(
                f"Cannot read {path}. If a newer Fireyard wrote the file, use that version. "
                "Otherwise restore the file from a backup."
            ) from error

    def write_config(self, config: LocalConfig) -> None:
        """Record the options of this start."""
        write_atomically(self.config_file, config.model_dump_json(indent=2))

    def write_connection(self, connection: Connection) -> None:
        """Record the URL and the API key that `fireyard env` prints."""
        write_atomically(
            self.root / CONNECTION_FILE, connection.model_dump_json(indent=2, exclude_none=True)
        )

    def _slot(self, number: int) -> int:
        return int.from_bytes(self._digest[:2]) * MAX_WORKERS + number - 1

    @property
    def _digest(self) -> bytes:
        return hashlib.sha256(os.fsencode(self.root)).digest()


def gateway_name(number: int) -> str:
    """Return the service name of a worker's gateway."""
    return f"gateway-{number}"
