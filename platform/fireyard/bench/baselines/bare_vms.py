"""The baseline of bare VMs: a VMM and a direct channel to the agent, with no other component.

The clock starts when the VMM starts. Making the jail, cgroup and network counts as Fireyard's
overhead.
"""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import uvloop

from fireyard.bench.baselines.bare_agent import BareAgent
from fireyard.local.layout import UIDS_PER_WORKER, DataDir, LocalConfig
from fireyard.model.ids import new_id
from fireyard.model.local_hosts import MAX_WORKERS
from fireyard.system.files import disable_copy_on_write, remove_tree
from fireyard.system.programs import HostError
from fireyard.worker.machines import Machines, load_driver
from fireyard.worker.sandboxes.records import VmRecord
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.vmm import launch
from fireyard.worker.vmm.vm import BASE_MEMORY_FILE, MEMORY_FILE, Vm, VmmError

_PREPARING_SECONDS = 120


class BareVms:
    """Times restores and forks from the same boot snapshot as the sandbox in folder `like`."""

    def __init__(self, runner: asyncio.Runner, settings: WorkerSettings, like: Path) -> None:
        self._runner = runner
        self._settings = settings
        self._machines = Machines(load_driver(settings), settings)
        self._size = VmRecord.read(like).size
        self._base = next(
            memory.parent
            for memory in like.parents[2].glob(f"base-snapshots/*/*/{MEMORY_FILE}")
            if memory.samefile(like / BASE_MEMORY_FILE)
        )

    def restore(self) -> float:
        """Time a restore of the boot snapshot, with setting its clock, entropy and hostname."""
        with self._restored(self._base, 1) as (seconds, _):
            return seconds

    def fork(self, count: int) -> float:
        """Time one snapshot, followed by `count` concurrent restores of that snapshot."""
        snapshot = self._settings.worker_dir / new_id()
        snapshot.mkdir()
        with self._restored(self._base, 1) as (_, [(parent, _)]):
            saving = self._runner.run(self._save(parent, snapshot))
            with self._restored(snapshot, count) as (restoring, _):
                remove_tree(snapshot)
                return saving + restoring

    @contextmanager
    def agent(self) -> Iterator[BareAgent]:
        """Yield the agent of a restored VM that lasts for the block."""
        with self._restored(self._base, 1) as (_, [(_, agent)]):
            yield agent

    @contextmanager
    def _restored(
        self, snapshot: Path, count: int
    ) -> Iterator[tuple[float, list[tuple[Vm, BareAgent]]]]:
        machines, began = self._machines, []
        together = threading.Barrier(
            count, lambda: began.append(time.perf_counter()), _PREPARING_SECONDS
        )
        spawn = launch.spawn

        def spawn_together(*arguments: Any) -> None:
            # No VMM starts, and the clock does not, until every VM has its cgroup and network.
            together.wait()
            spawn(*arguments)

        uids = range(self._settings.first_uid, self._settings.first_uid + count)
        vms = [machines.locate(new_id(), self._size, uid) for uid in uids]

        async def restore(vm: Vm) -> BareAgent:
            channel = await machines.restore(vm, snapshot, as_new_sandbox=True)
            return BareAgent(self._runner, channel)

        async def restore_all() -> list[BareAgent]:
            return await asyncio.gather(*map(restore, vms))

        agents = []
        try:
            with patch.object(launch, "spawn", spawn_together):
                agents = self._runner.run(restore_all())
            yield time.perf_counter() - began[0], list(zip(vms, agents, strict=True))
        except (VmmError, threading.BrokenBarrierError) as error:
            raise HostError(f"A bare VM failed: {error!r}") from error
        finally:
            for agent in agents:
                agent.close()
            for vm in vms:
                self._runner.run(machines.destroy(vm.id))

    async def _save(self, vm: Vm, snapshot: Path) -> float:
        driver, started = self._machines.driver, time.perf_counter()
        await driver.pause(vm)
        await driver.snapshot(vm, snapshot)
        await driver.resume(vm)
        return time.perf_counter() - started


@contextmanager
def open_bare_vms(data: DataDir, config: LocalConfig, like: Path) -> Iterator[BareVms]:
    """Yield a `BareVms` on the platform's data disk. `like` is a sandbox's folder."""
    settings = WorkerSettings(
        host_name="bench",
        worker_dir=data.volume / "bench",
        cgroup_parent=f"{data.name}-bench",
        first_uid=data.first_uid(MAX_WORKERS) + UIDS_PER_WORKER - 16,
        vmm=config.vmm,
        firecracker_dir=config.firecracker_dir,
        guest_bundle_dir=config.guest_bundle_dir,
        # A VM needs none of these.
        control_url="",
        worker_token_file=Path(),
        gateway_socket="",
        gateway_uid=1,
    )
    settings.worker_dir.mkdir(mode=0o700, exist_ok=True)
    disable_copy_on_write(settings.worker_dir)
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        yield BareVms(runner, settings, like)
