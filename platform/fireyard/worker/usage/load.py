"""Each VM's recent CPU, disk and network use, from the host's own counters."""

import asyncio
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import psutil

from fireyard.model import limits
from fireyard.model.load import HostLoad, Load
from fireyard.worker.egress.gateway_link import GatewayLink
from fireyard.worker.network import TAP_NAME, namespace_of
from fireyard.worker.sandboxes.sandbox_vm import SandboxVm
from fireyard.worker.usage.monitor import UsageMonitor
from fireyard.worker.vmm.vm import Vm

_SAMPLE_SECONDS = 2
_SENT_BYTES_COLUMN = 8


@dataclass(frozen=True, slots=True)
class _Sample:
    """A VM's running totals, by the name of the rate that each total gives."""

    at: float
    totals: dict[str, float]


class LoadSampler:
    """Keeps a few minutes of samples, and turns them into rates on request."""

    def __init__(
        self, sandboxes: Mapping[str, SandboxVm], monitor: UsageMonitor, gateway: GatewayLink
    ) -> None:
        self._sandboxes = sandboxes
        self._monitor = monitor
        self._gateway = gateway
        # A sandbox that gets a new VM gets a new key, so its counters never seem to fall.
        self._history: WeakKeyDictionary[SandboxVm, deque[_Sample]] = WeakKeyDictionary()

    async def run(self) -> None:
        """Sample every VM regularly, until cancelled."""
        kept = limits.LOAD_SECONDS // _SAMPLE_SECONDS + 1
        while True:
            for sandbox, sample in (await self._sample(list(self._sandboxes.values()))).items():
                self._history.setdefault(sandbox, deque(maxlen=kept)).append(sample)
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def measure(self, seconds: int, only: str | None) -> HostLoad:
        """Return the load of every VM, or of one sandbox's VM, over about the last `seconds`."""
        chosen = [it for name, it in self._sandboxes.items() if only in (None, name)]
        loads = {}
        for sandbox, now in (await self._sample(chosen)).items():
            earlier = [it for it in self._history.get(sandbox, ()) if it.at < now.at] or [now]
            start = min(earlier, key=lambda sample: abs(now.at - seconds - sample.at))
            footprint = self._monitor.footprints.get(sandbox.vm.id)
            sizes = {"memory_mib", "disk_mib"} if footprint else set()
            loads[sandbox.vm.id] = Load.model_validate(
                _rates(start, now) | {name: getattr(footprint, name) for name in sizes}
            )
        return HostLoad(vms=loads)

    async def _sample(self, sandboxes: list[SandboxVm]) -> dict[SandboxVm, _Sample]:
        denials = {
            sandbox: self._gateway.denials[sandbox.vm.id]
            for sandbox in sandboxes
            if sandbox.report().status == "running"
        }

        def read() -> dict[SandboxVm, _Sample]:
            samples = {}
            for sandbox, denied in denials.items():
                with suppress(OSError, psutil.Error):  # The VMM has just exited.
                    totals = _read_totals(sandbox.vm) | {"denied_per_second": denied}
                    samples[sandbox] = _Sample(time.monotonic(), totals)
            return samples

        return await asyncio.to_thread(read)


def _rates(start: _Sample, end: _Sample) -> dict[str, float]:
    seconds = max(end.at - start.at, 1e-3)
    return {
        name: round(max(0, total - start.totals[name]) / seconds, 2)
        for name, total in end.totals.items()
    }


def _read_totals(vm: Vm) -> dict[str, float]:
    processes = list(map(psutil.Process, vm.cgroup.pids()))
    times = [process.cpu_times() for process in processes]
    traffic = [process.io_counters() for process in processes]
    from_guest, to_guest = _tap_bytes(namespace_of(vm).parent.parent / "net/dev")
    return {
        "cpu_percent": 100 * sum(each.user + each.system for each in times),
        "disk_read_bytes_per_second": sum(each.read_bytes for each in traffic),
        "disk_write_bytes_per_second": sum(each.write_bytes for each in traffic),
        "sent_bytes_per_second": from_guest,
        "received_bytes_per_second": to_guest,
    }


def _tap_bytes(devices: Path) -> tuple[int, int]:
    """Return the bytes that the tap device has received from the guest, and sent to the guest."""
    counters = devices.read_text().partition(f"{TAP_NAME}:")[2].split()
    if not counters:
        raise ProcessLookupError(f"{devices} is not a VMM's any longer")
    return int(counters[0]), int(counters[_SENT_BYTES_COLUMN])
