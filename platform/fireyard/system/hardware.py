"""Facts about this machine's CPU, memory and current boot."""

import os
from pathlib import Path

from fireyard.model import limits

_VCPUS_PER_CPU = 8
_FEWEST_VCPUS = 64


def cpu_fact(name: str) -> str:
    """Return a field of /proc/cpuinfo for the first processor, or "" if there is no such field."""
    with Path("/proc/cpuinfo").open() as facts:
        for line in facts:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return ""


def cpu_model() -> str:
    """Return the CPU's vendor, family, model and stepping. A snapshot needs the same string."""
    return "-".join(map(cpu_fact, ("vendor_id", "cpu family", "model", "stepping")))


def has_virtualisation_flag() -> bool:
    """Return whether the CPU has Intel VT-x or AMD-V.

    /dev/kvm can exist on a CPU with neither, and then cannot run a stock kernel.
    """
    return not {"vmx", "svm"}.isdisjoint(cpu_fact("flags").split())


def default_memory_mib() -> int:
    """Return the memory to offer to guests: three quarters of the machine's.

    The rest is for VMMs, the page cache and Fireyard's components.
    """
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // limits.MIB * 3 // 4


def default_vcpus() -> int:
    """Return the vCPUs to offer to guests, which mostly wait for a model and not for a CPU."""
    return max(_FEWEST_VCPUS, _VCPUS_PER_CPU * (os.cpu_count() or 1))


def boot_id() -> str:
    """Return an id that changes whenever the machine restarts."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
