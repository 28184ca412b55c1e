import os
from pathlib import Path

from fireyard.model import limits


def cpu_fact(name: str) -> str:
    """One line of /proc/cpuinfo, for the first processor."""
    with Path("/proc/cpuinfo").open() as facts:
        for line in facts:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return ""


def cpu_model() -> str:
    return "-".join(map(cpu_fact, ("vendor_id", "cpu family", "model", "stepping")))


def has_virtualisation_flag() -> bool:
    """/dev/kvm can exist on a CPU without these, and then cannot run a stock kernel."""
    return not {"vmx", "svm"}.isdisjoint(cpu_fact("flags").split())


def default_memory_mib() -> int:
    """Three quarters of the machine. The rest is for VMMs, the page cache and our own programs."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // limits.MIB * 3 // 4


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
