"""Starting a VMM so that it owes nothing to the worker: not a session, a cgroup, or a pipe."""

import os
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fireyard.system.cgroups import CgroupLimits
from fireyard.system.programs import require_program
from fireyard.system.threads import in_thread
from fireyard.worker.network import enter_new_network
from fireyard.worker.vmm.vm import Vm


async def launch(
    vm: Vm,
    command: list[str],
    limits: CgroupLimits,
    console: Path | None,
    stdin: Path | None,
    when_prepared: Callable[[], object],
) -> None:
    def start() -> None:
        vm.cgroup.create(limits)
        enter_new_network(tap_owner=vm.uid)
        when_prepared()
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

    # The thread ends up in the VM's network namespace, so it must never be used again.
    single_use = ThreadPoolExecutor(max_workers=1)
    try:
        await in_thread(start, single_use)
    finally:
        single_use.shutdown(wait=False)
