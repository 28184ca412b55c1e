"""What a VMM may use of its host."""

import pytest

from fireyard.model import limits
from fireyard.model.sandboxes import MachineSize
from fireyard.system.cgroups import Cgroup
from fireyard.worker.vmm import logs
from fireyard.worker.vmm.firecracker import Firecracker
from fireyard.worker.vmm.vm import Vm


@pytest.mark.parametrize("memory_mib", [512, 8192, 32_768, limits.MAX_MEMORY_MIB])
def test_the_overhead_covers_page_tables_and_fits_the_share_that_hosts_withhold(memory_mib):
    overhead = Firecracker.overhead_mib(MachineSize(vcpus=1, memory_mib=memory_mib, disk_mib=1024))

    page_tables = memory_mib // 256
    assert page_tables + 96 <= overhead <= memory_mib // 4


def test_a_long_log_is_emptied_and_later_messages_are_still_shown(tmp_path):
    size = MachineSize(vcpus=1, memory_mib=256, disk_mib=1024)
    vm = Vm("test", size, 0, tmp_path, Cgroup("unused"), "")

    with vm.vmm_messages.open("wb", buffering=0) as log:
        log.write(b"a warning\n" * 200_000)
        logs.trim(vm)
        log.write(b"a bad syscall\n")

    assert vm.vmm_messages.stat().st_blocks * 512 < limits.MIB
    assert logs.tail(vm) == "a bad syscall"
