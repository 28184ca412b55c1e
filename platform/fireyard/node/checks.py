"""What a node needs before it can run sandboxes."""

import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from fireyard.system.cgroups import find_hierarchies
from fireyard.system.programs import HostError, run

# The oldest host kernel that Firecracker supports.
_MIN_KERNEL = (5, 10)
_MODULES = ("btrfs", "tun", "nf_tables", "nft_reject_inet", "nft_tproxy")


def find_missing(kvm_check: Path, needs_loop: bool) -> Iterator[str]:
    """Load the kernel modules that a host needs, and yield each requirement that is not met."""
    release = platform.release()
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < _MIN_KERNEL:
        yield f"Linux {release} is too old. Install {'.'.join(map(str, _MIN_KERNEL))} or later."
    try:
        run(sys.executable, kvm_check)
    except HostError as error:
        yield str(error).splitlines()[-1]
    for module in (*_MODULES, *(["loop"] if needs_loop else [])):
        try:
            run("modprobe", module)
        except HostError:
            yield f"The kernel module {module} is missing. Install the extra modules for {release}."
    try:
        find_hierarchies()
    except HostError as error:
        yield f"{error} Enable the cpu, memory and pids controllers."
