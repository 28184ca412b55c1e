"""The worker's settings, which come from FIREYARD_* environment variables."""

from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from fireyard.model.builds import Registry
from fireyard.model.fields import Name
from fireyard.model.hosts import DEFAULT_CGROUP_PARENT
from fireyard.model.sandboxes import VmmName
from fireyard.serving.control_link import ControlLinkSettings
from fireyard.serving.settings import Listed, Settings


class WorkerTuning(Settings):
    """The settings that an operator may adjust, on one machine or in a stack."""

    max_sandboxes: PositiveInt = 1000
    host_memory_mib: PositiveInt | None = None
    memory_overcommit: Annotated[float, Field(ge=1, le=4)] = 1
    host_vcpus: PositiveInt | None = None
    disk_reserve_mib: PositiveInt = 1024
    template_cache_mib: PositiveInt | None = None
    snapshot_cache_mib: PositiveInt | None = None
    boot_snapshot_cache_mib: PositiveInt | None = None

    vm_disk_mib_per_second: PositiveInt = 400
    vm_disk_operations_per_second: PositiveInt = 100_000
    vm_network_mib_per_second: PositiveInt = 125

    heartbeat_seconds: PositiveFloat = 2
    clock_check_seconds: PositiveFloat = 300
    boot_seconds: PositiveFloat = 120
    probe_seconds: PositiveFloat = 10
    guest_silence_seconds: PositiveFloat = 60
    flush_stall_seconds: PositiveFloat = 30
    flush_seconds: PositiveFloat = 300
    delete_flush_seconds: PositiveFloat = 3600
    save_stall_seconds: PositiveFloat = 120
    gateway_call_seconds: PositiveFloat = 10


class Registries(Settings):
    """The settings for pulling OCI images."""

    private_registries: Listed[Registry] = []
    """Registries that images may come from even though their addresses are not public."""


class WorkerSettings(WorkerTuning, Registries, ControlLinkSettings):
    """All of a worker's settings, including the paths and addresses that its launcher sets."""

    listen_address: str = "127.0.0.1"
    worker_port: int = 0
    host_name: Name
    worker_release: str | None = None
    """The software version reported to control. The default is the package's version."""
    worker_token_file: Path
    worker_dir: Path
    guest_bundle_dir: Path
    gateway_socket: str
    """Where the worker listens for its gateway: a path, or `@` and an abstract socket name."""
    gateway_uid: PositiveInt
    vmm: VmmName = "firecracker"
    firecracker_dir: Path | None = None
    cgroup_parent: Name = DEFAULT_CGROUP_PARENT
    first_uid: Annotated[int, Field(gt=65_535, lt=2**31)] = 1_000_000_000
