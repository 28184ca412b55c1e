"""Starting a VMM that outlives the worker. The two share no session, cgroup or pipe."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fireyard.system.cgroups import CgroupLimits
from fireyard.system.programs import require_program
from fireyard.system.threads import in_thread
from fireyard.worker.network import enter_new_network
from fireyard.worker.vmm.vm import Vm


async def launch(
    vm: Vm, command: list[str], limits: CgroupLimits, console: Path | None, stdin: Path | None
) -> None:
    """Create the VM's cgroup and network namespace, and start the VMM in them."""

    def start() -> None:
        vm.cgroup.create(limits)
        enter_new_network(tap_owner=vm.uid)
        spawn(vm, command, console, stdin)

    # The thread ends up in the VM's network namespace, so it must never be used again.
    single_use = ThreadPoolExecutor(max_workers=1)
    try:
        await in_thread(start, single_use)
    finally:
        single_use.shutdown(wait=False)


def spawn(vm: Vm, command: list[str], console: Path | None, stdin: Path | None) -> None:
    """Start the VMM detached, in the VM's cgroup and the calling thread's network namespace."""
    detached = [require_program("setsid"), "--fork", *command]
    with (
        open(stdin or os.devnull, "rb") as source,
        open(console or os.devnull, "wb") as output,
        vm.vmm_log.open("wb") as errors,
    ):
        subprocess.run(
            vm.cgroup.joining(detached),
            stdin=source,
            stdout=output,
            stderr=errors,
            cwd=vm.jail,
            env={},
            start_new_session=True,
            check=True,
        )
