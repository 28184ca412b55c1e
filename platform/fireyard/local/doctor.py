"""`fireyard doctor`: checks that this machine can run a platform.

This module must not import the server's dependencies, because it reports whether they are missing.
"""

import os
import platform
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from fireyard.images.debian import KEYRING
from fireyard.local.postgres import installed_versions
from fireyard.model.fields import Model
from fireyard.system.cgroups import find_hierarchies
from fireyard.system.hardware import has_virtualisation_flag
from fireyard.system.programs import HostError, find_program, run

SERVER_EXTRA_REMEDY = (
    "Install Fireyard with its `server` extra. In a clone: pip install '.[server]'"
)

_PACKAGES = {
    "mkfs.btrfs": "btrfs-progs",
    "mkfs.ext4": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "lz4": "lz4",
    "nft": "nftables",
    "mount": "mount",
    "setpriv": "util-linux",
    "setsid": "util-linux",
    "unshare": "util-linux",
}
_FOR_IMAGES = {"bwrap": "bubblewrap", "gzip": "gzip", "skopeo": "skopeo", "umoci": "umoci"}
_SERVER_MODULES = ("aiohttp", "asyncpg", "dns", "fastapi", "h2", "pyroute2", "uvicorn", "zstandard")


class Finding(Model):
    """The result of one check, with a remedy unless the check passed."""

    name: str
    status: Literal["ok", "warning", "missing", "failed"]
    """`missing` is a prerequisite that the machine lacks. `failed` is a fault of the platform."""
    remedy: str | None = None


def has_server_dependencies() -> bool:
    """Return whether the packages of the `server` extra are installed."""
    return all(map(find_spec, _SERVER_MODULES))


def find_kvm_problem() -> str | None:
    """Return why KVM cannot work here, or None. This does not try to boot a VM."""
    if not has_virtualisation_flag():
        return "The CPU shows neither vmx nor svm. Use bare metal, or nested virtualisation."
    if not Path("/dev/kvm").exists():
        return "There is no /dev/kvm. Run: modprobe kvm_intel (or kvm_amd)"
    return None


def examine_host(needs_postgres: bool, needs_qemu: bool) -> list[Finding]:
    """Check each requirement. An optional requirement that is not met is only a warning."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return [
            _finding(
                "x86-64 Linux",
                False,
                "Use an x86-64 Linux machine. Only the SDK runs on other systems.",
            )
        ]
    kvm_problem = find_kvm_problem()
    findings = [
        _finding("root", os.geteuid() == 0, "Run the command with sudo."),
        _finding("server dependencies", has_server_dependencies(), SERVER_EXTRA_REMEDY),
        *(
            _finding(program, bool(find_program(program)), f"apt-get install {package}")
            for program, package in _PACKAGES.items()
        ),
        *(
            _finding(
                program,
                bool(find_program(program)),
                f"apt-get install {package} (needed for templates from images)",
                False,
            )
            for program, package in _FOR_IMAGES.items()
        ),
        _finding("Debian's keyring", KEYRING.exists(), "apt-get install debian-archive-keyring"),
        _finding(
            "PostgreSQL",
            bool(installed_versions()),
            "apt-get install postgresql (or set FIREYARD_DATABASE_URL)",
            needs_postgres,
        ),
        _finding("btrfs in the kernel", _has_btrfs(), "Use a kernel with btrfs: modprobe btrfs"),
        _finding("/dev/net/tun", Path("/dev/net/tun").exists(), "modprobe tun"),
        _finding("cgroups", _has_cgroups(), "Mount cgroups, v1 or v2, with cpu, memory and pids."),
        _finding("KVM", not kvm_problem, f"{kvm_problem} Without KVM, VMs are emulated.", False),
        _finding(
            "QEMU",
            bool(find_program("qemu-system-x86_64")),
            "apt-get install qemu-system-x86 (needed to run VMs without KVM)",
            needs_qemu or bool(kvm_problem),
        ),
    ]
    if folder := os.environ.get("FIREYARD_FIRECRACKER_DIR"):
        findings += [
            _finding(
                name, os.access(Path(folder, name), os.X_OK), f"Put {name} in {folder}.", False
            )
            for name in ("firecracker", "jailer")
        ]
    return findings


def _finding(name: str, is_present: bool, remedy: str, is_required: bool = True) -> Finding:
    if is_present:
        return Finding(name=name, status="ok")
    return Finding(name=name, status="missing" if is_required else "warning", remedy=remedy)


def _has_btrfs() -> bool:
    if "btrfs" in Path("/proc/filesystems").read_text().split():
        return True
    try:
        run("modprobe", "--dry-run", "btrfs")
    except HostError:
        return False
    return True


def _has_cgroups() -> bool:
    try:
        find_hierarchies()
    except HostError:
        return False
    return True
