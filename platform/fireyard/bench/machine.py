"""The machine that runs a local platform, where baselines can run for comparison."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fireyard.bench.baselines.bare_vms import BareVms, open_bare_vms
from fireyard.bench.baselines.container import container
from fireyard.bench.processes import Footprint, footprint_of
from fireyard.bench.timing import Probe
from fireyard.local.down import clear_bench
from fireyard.local.layout import DataDir
from fireyard.model import limits
from fireyard.model.local_hosts import read_hosts
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import locked
from fireyard.system.hardware import cpu_fact
from fireyard.system.programs import HostError, find_program

_TOOLS_DIR = Path(sys.prefix).parent / ".tools/bin"


class LocalMachine:
    """Gives suites the local platform's files and processes, and starts baselines. Needs root."""

    def __init__(self, data: DataDir) -> None:
        config = data.read_config()
        if config is None:
            raise HostError(f"There is no platform in {data.root}. Run `fireyard up` first.")
        self.data = data
        self.config = config
        self.scratch = data.bench
        """On the same disk as the platform's own database, so that a commit costs the same."""
        self.missing: dict[str, str] = {}

    @property
    def description(self) -> str:
        """The hardware, the kernel and the VMM, for the report's heading."""
        memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / limits.GIB
        return (
            f"{os.cpu_count()} CPUs ({cpu_fact('model name')}), {memory_gib:.0f} GiB, "
            f"Linux {os.uname().release}, {self.config.vmm}"
        )

    def find_tool(self, name: str) -> str | None:
        """Return a program's path, or record in `missing` that the program is not installed."""
        if found := find_program(name) or find_program(str(_TOOLS_DIR / name)):
            return found
        self.missing[name] = f"{name} is not installed. Run `scripts/setup --bench`."
        return None

    @contextmanager
    def container(self) -> Iterator[Probe | None]:
        """Yield the runc baseline's probe, or None if runc is not installed."""
        if runc := self.find_tool("runc"):
            with container(runc, self.scratch / "container") as probe:
                yield probe
        else:
            yield None

    @contextmanager
    def bare_vms(self, like_sandbox: str) -> Iterator[BareVms]:
        """Yield a baseline whose VMs start from the same boot snapshot as the sandbox."""
        with open_bare_vms(self.data, self.config, self.folder_of(like_sandbox)) as vms:
            yield vms

    def folder_of(self, sandbox_id: str) -> Path:
        """Return a sandbox's folder on its worker's data disk."""
        return next(self.data.volume.glob(f"worker-*/vms/*/{sandbox_id}"))

    def footprint_of_sandbox(self, sandbox_id: str) -> Footprint:
        """Measure the processes in a sandbox's cgroup."""
        parents = (self.data.cgroup_parent(host.number) for host in read_hosts(self.data.hosts))
        return footprint_of(
            pid for parent in parents for pid in Cgroup(parent).child(sandbox_id).pids()
        )

    def footprint_of_components(self) -> Footprint:
        """Measure the control plane, the workers and the gateways together."""
        kinds = ("control", "worker-*", "gateway-*")
        files = (file for kind in kinds for file in self.data.pid_files.glob(f"{kind}.pid"))
        return footprint_of(int(file.read_text()) for file in files)


@contextmanager
def open_machine(root: Path) -> Iterator[LocalMachine]:
    """Lock the machine for one run, and remove scratch data before and after the run.

    A second run waits, because two runs at once would distort each other's figures.
    """
    with locked(root / "bench.lock"):
        machine = LocalMachine(DataDir(root))
        clear_bench(machine.data)
        try:
            yield machine
        finally:
            clear_bench(machine.data)
