"""A scratch platform whose object store and caches a suite may examine."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fireyard import Sandbox
from fireyard.bench.machine import LocalMachine
from fireyard.bench.scratch import free_port, run_fireyard, scratch_data
from fireyard.bench.target import MEMORY_MIB, Effort, Target
from fireyard.local.layout import DataDir
from fireyard.model.connection import Connection
from fireyard.system.files import discard_folder, remove_tree
from fireyard.worker.storage.cache import complete_folders


@dataclass(frozen=True)
class StoragePlatform:
    """The platform, and what can be measured of it from outside."""

    target: Target
    data: DataDir

    def create(self, **changes: Any) -> Sandbox:
        """Create a sandbox that is saved only on request."""
        return self.target.create(**{"disk_mib": 4096, "checkpoint_every": None} | changes)

    def bytes_stored_by(self, work: Callable[[], object]) -> int:
        """Return how much the object store grows while `work` runs."""

        def measure() -> int:
            return sum(file.stat().st_size for file in self.data.objects.glob("packs/*/*/*"))

        before = measure()
        work()
        return measure() - before

    def peak_worker_mib(self, work: Callable[[], object]) -> float:
        """Return the most resident memory that a worker has while `work` runs."""
        pids = [file.read_text().strip() for file in self.data.pid_files.glob("worker-*.pid")]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # This resets the peak.
        work()
        statuses = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return max(map(int, re.findall(r"^VmHWM:\s+(\d+)", statuses, re.M))) / 1024

    def forget_snapshots(self) -> None:
        """Empty the hosts' caches, so that the next resume downloads its snapshot."""
        for cache in self.data.volume.glob("worker-*/snapshots/*"):
            for folder in complete_folders(cache):
                with suppress(FileNotFoundError):  # Its worker has just removed it.
                    remove_tree(discard_folder(folder))


@contextmanager
def open_storage_platform(
    machine: LocalMachine, effort: Effort, hosts: int = 2
) -> Iterator[StoragePlatform]:
    """Yield the platform once it is up."""
    with scratch_data(machine.scratch / "storage") as data:
        run_fireyard(
            data,
            *("up", "--detach", "--workers", str(hosts), "--port", str(free_port())),
            *("--vmm", machine.config.vmm),
            FIREYARD_FIRECRACKER_DIR=str(machine.config.firecracker_dir or ""),
            FIREYARD_HOST_MEMORY_MIB=str(4 * MEMORY_MIB),
            FIREYARD_POOLS="{}",
        )
        connection = Connection.read(data.root)
        assert connection is not None, "`fireyard up` writes it"
        yield StoragePlatform(Target(connection, effort, machine=None), data)
