"""A platform with real VMs, in a network namespace that leads only to the benchmark's origin."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fireyard.bench.isolated import origin
from fireyard.bench.isolated.network import isolated_namespaces
from fireyard.bench.machine import LocalMachine
from fireyard.bench.scratch import module, run_fireyard, scratch_data, start_server
from fireyard.local.layout import DataDir
from fireyard.local.service import Service
from fireyard.system.cgroups import Cgroup
from fireyard.system.programs import run
from fireyard.worker.network import TO_GATEWAY, inside

_REDIRECT_HOST_TRAFFIC = f"""table inet bench {{ chain from_host {{
    type filter hook prerouting priority raw; iifname "lo" tcp dport {origin.PORT} {TO_GATEWAY}
}}; }}"""


@dataclass(frozen=True)
class IsolatedPlatform:
    """A scratch platform in the isolated network, driven through the CLI."""

    machine: LocalMachine
    data: DataDir
    namespace: Path

    @property
    def ca_file(self) -> Path:
        """The file with the CA certificate of the origin, which the gateway must trust."""
        return self.data.root / "origin.pem"

    @contextmanager
    def up(self, **settings: str) -> Iterator[None]:
        """Run the platform, with one worker and no pools. `settings` are FIREYARD_ variables."""
        config = self.machine.config
        self.fireyard(
            *("up", "--detach", "--vmm", config.vmm),
            FIREYARD_FIRECRACKER_DIR=str(config.firecracker_dir or ""),
            FIREYARD_EGRESS_NAMESERVERS=origin.ADDRESS,
            FIREYARD_EGRESS_CA_FILE=str(self.ca_file),
            FIREYARD_POOLS="{}",
            **settings,
        )
        yield
        self.fireyard("down")

    def open_namespace_of(self, sandbox_id: str) -> Path:
        """Return a sandbox's network namespace, with host processes routed to the gateway."""
        # The VMM has the cgroup's lowest pid. KVM's later threads are outside the namespace.
        vmm = min(Cgroup(self.data.cgroup_parent(1)).child(sandbox_id).pids())
        namespace = Path(f"/proc/{vmm}/ns/net")
        with inside(namespace):
            run("nft", "-f", "-", stdin=_REDIRECT_HOST_TRAFFIC.encode())
        return namespace

    def fireyard(self, *arguments: str, **settings: str) -> bytes:
        """Run the CLI against this platform, and return its stdout."""
        with inside(self.namespace):
            return run_fireyard(self.data, *arguments, **settings)


@contextmanager
def open_isolated_platform(machine: LocalMachine, name: str) -> Iterator[IsolatedPlatform]:
    """Start the origin, and yield a platform that is not yet up."""
    with isolated_namespaces() as (ours, theirs), scratch_data(machine.scratch / name) as data:
        platform = IsolatedPlatform(machine, data, ours)
        with inside(theirs):
            server = Service(data, "origin", module(origin.__name__, platform.ca_file))
            start_server(server, origin.PORT, origin.ADDRESS)
        yield platform
