"""Facts about this machine for a bug report. This module needs no server dependency."""

import platform
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from fireyard.local.layout import DataDir
from fireyard.local.postgres import installed_versions
from fireyard.system.cgroups import find_hierarchies
from fireyard.system.hardware import cpu_fact, cpu_model, has_virtualisation_flag
from fireyard.system.mounts import mounts
from fireyard.system.programs import find_program

_LIBRARIES = "fireyard aiohttp asyncpg cryptography fastapi httpx pydantic pyroute2 uvicorn uvloop"
_PROGRAMS = ("qemu-system-x86_64", "btrfs", "nft", "skopeo", "umoci", "bwrap")
_KERNEL_FILES = ("meminfo", "loadavg", "uptime", "pressure/cpu", "pressure/memory", "pressure/io")
_COMMAND_SECONDS = 10


def describe_versions() -> str:
    """Return the versions of Python, the system, and the libraries and tools that Fireyard uses."""
    lines = [f"python {sys.version}", f"system {platform.platform()}"]
    with suppress(OSError):
        lines.append(f"distribution {platform.freedesktop_os_release().get('PRETTY_NAME')}")
    for library in _LIBRARIES.split():
        with suppress(PackageNotFoundError):
            lines.append(f"{library} {version(library)}")
    lines.append(f"postgresql {installed_versions()}")
    lines += [_output_of(program, "--version") for program in _PROGRAMS]
    return "\n".join(lines)


def describe_kernel() -> str:
    """Return the kernel's version, the CPU's features, and the memory and load figures."""
    facts = [
        " ".join(platform.uname()[2:5]),
        f"cpu {cpu_model()} ({cpu_fact('model name')})",
        f"vmx or svm {has_virtualisation_flag()}; /dev/kvm {Path('/dev/kvm').exists()}",
    ]
    files = [Path("/proc", name) for name in _KERNEL_FILES]
    return "\n".join(
        [*facts, *(f"\n{file}\n{file.read_text()}" for file in files if file.exists())]
    )


def read_kernel_warnings() -> str:
    """Return the warnings and errors in the kernel's log."""
    return _output_of("dmesg", "--level=emerg,alert,crit,err,warn")


def describe_cgroups() -> str:
    """Return the cgroup version and the mount point of each controller."""
    found = find_hierarchies()
    roots = (f"{controller} {root}" for controller, root in found.roots.items())
    return "\n".join([f"version {found.version}", *roots, Path("/proc/cgroups").read_text()])


def describe_btrfs(data: DataDir) -> str:
    """Return the data disk's mount options, space usage and device errors."""
    btrfs_mounts = [
        f"{mount.path} {','.join(sorted(mount.options))}"
        for mount in mounts()
        if mount.filesystem == "btrfs" and data.volume.is_relative_to(mount.path)
    ]
    return "\n".join(
        [
            *(btrfs_mounts or [f"{data.volume} is not on a mounted btrfs filesystem."]),
            _output_of("df", "-h", str(data.root), str(data.volume)),
            _output_of("btrfs", "filesystem", "usage", str(data.volume)),
            _output_of("btrfs", "device", "stats", str(data.volume)),
        ]
    )


def _output_of(program: str, *arguments: str) -> str:
    output = "Not installed."
    if path := find_program(program):
        try:
            output = subprocess.run(
                [path, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=_COMMAND_SECONDS,
            ).stdout.decode(errors="replace")
        except (OSError, subprocess.TimeoutExpired) as error:
            output = str(error)
    return f"\n$ {' '.join([program, *arguments])}\n{output.rstrip()}"
