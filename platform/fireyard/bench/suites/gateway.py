"""The gateway with TLS termination, against mitmproxy; and what one sandbox costs another there.

It runs a platform of its own with no way out. An emulated guest could not load a gateway, so the
client runs beside the VM, in the sandbox's namespace.
"""

import json
import os
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fireyard.bench.machine import Machine
from fireyard.bench.results import NotMeasurableError, Row, Rows, figure
from fireyard.bench.scratch import module, scratch_data, start_server
from fireyard.bench.sealed import origin
from fireyard.bench.sealed.load import Load
from fireyard.bench.sealed.network import sealed_pair
from fireyard.bench.target import Effort, Target
from fireyard.bench.timing import in_turn, milliseconds, percentile
from fireyard.local.layout import DataDir
from fireyard.local.service import Service
from fireyard.model import limits
from fireyard.system.cgroups import Cgroup
from fireyard.system.programs import HostError, last_lines, run
from fireyard.worker.network import TO_GATEWAY, inside

_CONNECTIONS = 8
_MITMPROXY_PORT = 8443
_FROM_BESIDE_THE_VM = f"""table inet bench {{ chain from_host {{
    type filter hook prerouting priority raw; iifname "lo" tcp dport {origin.PORT} {TO_GATEWAY}
}}; }}"""


def measure(target: Target) -> Rows:
    machine = target.require_machine()
    if not (h2load := machine.find_tool("h2load")):
        raise NotMeasurableError("It needs h2load.")
    with sealed_pair() as (ours, theirs), scratch_data(machine.scratch / "gateway") as data:
        platform = _SealedPlatform(machine, data, ours, h2load)
        with inside(theirs):
            server = Service(data, "origin", module(origin.__name__, platform.authority_file))
            start_server(server, origin.PORT, origin.ADDRESS)
        with platform.up(FIREYARD_EGRESS_MIB_PER_SECOND="1e6"):
            yield from _throughput(target.effort, platform.new_sandbox(), platform.mitmproxy())
        with platform.up():
            yield _slowdown(target.effort, platform.new_sandbox(), platform.new_sandbox())


def _throughput(effort: Effort, *proxies: Load | None) -> Rows:
    pages, files = effort.of(10_000, quick=100), effort.of(5, quick=1)
    for name, unit, amount, work in (
        ("requests of 1 KiB", "per s", pages, ("/page", pages, _CONNECTIONS)),
        ("bulk", "MB/s", files * origin.BULK_MIB * limits.MIB / 1e6, ("/bulk", files, 1)),
    ):

        def rate(samples: Sequence[float], amount: float = amount) -> float:
            return amount / percentile(samples)

        probes = (partial(proxy.seconds_for, *work) if proxy else None for proxy in proxies)
        ours, theirs = in_turn(effort.of(3, quick=1), *probes)
        yield Row(
            measure=f"Gateway, {name}",
            value=rate(ours),
            unit=unit,
            baseline=figure("mitmproxy", theirs, rate),
            at_least=3,
        )


def _slowdown(effort: Effort, quiet: Load, noisy: Load) -> Row:
    requests = 200  # Few enough to stay within its own allowance.

    def alone() -> float:
        return quiet.seconds_for("/page", requests) / requests

    def beside() -> float:
        with noisy.flooding("/page", 4 * _CONNECTIONS), noisy.flooding("/bulk", _CONNECTIONS):
            time.sleep(1)
            return alone()

    disturbed, undisturbed = in_turn(effort.of(7, quick=1), beside, alone, rest_seconds=1)
    return Row(
        measure="A request, beside a sandbox that floods the gateway",
        value=milliseconds(disturbed),
        unit="ms",
        baseline=figure("alone", undisturbed, milliseconds),
    )


@dataclass(frozen=True)
class _SealedPlatform:
    machine: Machine
    data: DataDir
    namespace: Path
    h2load: str

    @property
    def authority_file(self) -> Path:
        return self.data.root / "origin.pem"

    @contextmanager
    def up(self, **settings: str) -> Iterator[None]:
        config = self.machine.config
        self._fireyard(
            *("up", "--detach", "--vmm", config.vmm),
            FIREYARD_FIRECRACKER_DIR=str(config.firecracker_dir or ""),
            FIREYARD_EGRESS_NAMESERVERS=origin.ADDRESS,
            FIREYARD_EGRESS_CA_FILE=str(self.authority_file),
            FIREYARD_POOLS="{}",
            **settings,
        )
        yield
        self._fireyard("down")

    def new_sandbox(self) -> Load:
        made = json.loads(self._fireyard("sandbox", "create", "--json", "--allow", origin.NAME))
        # The VMM is the first of its group. KVM's threads, which come later, are outside.
        vmm = min(Cgroup(self.data.cgroup_parent(1)).child(made["id"]).pids())
        namespace = Path(f"/proc/{vmm}/ns/net")
        with inside(namespace):
            run("nft", "-f", "-", stdin=_FROM_BESIDE_THE_VM.encode())
        return Load(self.h2load, namespace, f"{origin.ADDRESS}:{origin.PORT}")

    def mitmproxy(self) -> Load | None:
        """As quick as its settings can make it: no output, and bodies streamed."""
        if not (mitmdump := self.machine.find_tool("mitmdump")):
            return None
        settings = {
            "confdir": self.data.root / "mitmproxy",
            "stream_large_bodies": "1m",
            "ssl_insecure": "true",
        }
        command = [mitmdump, "--quiet", f"--listen-port={_MITMPROXY_PORT}"]
        command += [f"--mode=reverse:https://{origin.ADDRESS}"]
        command += [f"--set={name}={value}" for name, value in settings.items()]
        with inside(self.namespace):
            start_server(Service(self.data, "mitmproxy", command), _MITMPROXY_PORT)
        return Load(self.h2load, self.namespace, f"127.0.0.1:{_MITMPROXY_PORT}")

    def _fireyard(self, *arguments: str, **settings: str) -> bytes:
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("FIREYARD_") or name == "FIREYARD_CACHE_DIR"
        }
        with inside(self.namespace):
            done = subprocess.run(
                module("fireyard", *arguments),
                env=kept | settings | {"FIREYARD_DATA_DIR": str(self.data.root)},
                capture_output=True,
            )
        if done.returncode:
            raise HostError(f"`fireyard {arguments[0]}` failed:\n{last_lines(done.stderr)}")
        return done.stdout
