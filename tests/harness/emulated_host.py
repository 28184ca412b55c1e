"""A Debian host with working KVM, on a machine that has none: QEMU emulates AMD-V for it.

It has systemd, cgroup v2, a btrfs NVMe disk on /data, this checkout on /payload, and no network
but ssh from loopback.
"""

import os
import shlex
import shutil
import subprocess
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

from fireyard.images import debian
from fireyard.images.bundle import guest_bundle
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.firecracker import firecracker_release
from fireyard.images.pins import pins
from fireyard.images.runtime import guest_runtime
from fireyard.images.template import base_template
from fireyard.system import ext4
from fireyard.system.files import make_sparse_file, remove_tree
from fireyard.system.programs import HostError, log_tail, run
from fireyard.worker.vmm.qemu import clock_arguments
from harness.platform import REPOSITORY, free_port
from harness.waiting import eventually

UV = [sys.executable, "-m", "uv"]

_PACKAGES = """btrfs-progs bubblewrap busybox-static curl debian-archive-keyring e2fsprogs git
    iproute2 kmod linux-image-amd64 lz4 mmdebstrap nftables openssh-server postgresql procps python3
    skopeo systemd-sysv udev umoci""".split()  # noqa: SIM905
_SETUP = """
set -eu
mkdir /payload /data
echo '/dev/vdb /payload ext4 defaults 0 0' >/etc/fstab
echo '/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_data /data btrfs noatime 0 0' >>/etc/fstab
echo kvm_amd >/etc/modules-load.d/kvm.conf
printf '[Match]\\nType=ether\\n[Network]\\nAddress=10.0.2.15/24\\n' >/etc/systemd/network/a.network
printf 'AuthorizedKeysFile /payload/key.pub\\nStrictModes no\\n' >/etc/ssh/sshd_config.d/test.conf
systemctl enable systemd-networkd
systemctl disable postgresql
"""
# Two layers of emulation make everything dozens of times slower.
_ENVIRONMENT = {
    "PYTHONPATH": "/payload/site",
    "FIREYARD_CACHE_DIR": "/payload/cache",
    "FIREYARD_FIRECRACKER_DIR": "/payload/firecracker",
    "FIREYARD_START_SECONDS": "900",
    "FIREYARD_BOOT_SECONDS": "600",
    "FIREYARD_PROBE_SECONDS": "600",
    "FIREYARD_GUEST_SILENCE_SECONDS": "240",
    "FIREYARD_FLUSH_STALL_SECONDS": "240",
    "FIREYARD_SAVE_STALL_SECONDS": "600",
    "FIREYARD_HOST_SILENCE_SECONDS": "300",
    "FIREYARD_WORKER_OUTAGE_SECONDS": "300",
    "FIREYARD_HEARTBEAT_SECONDS": "10",
    "FIREYARD_CONTROLLER_SECONDS": "10",
    "FIREYARD_TEST_PATIENCE": "600",
    "FIREYARD_TEST_VMM": "firecracker",
}
_BOOT_SECONDS = 600


def find_firecracker():
    """The folder of its programs. Raises `HostError` if they cannot be had."""
    given = os.environ.get("FIREYARD_FIRECRACKER_DIR")
    return given or firecracker_release(BuildCache(default_cache_dir()), pins().firecracker)


def require_firecracker():
    try:
        return find_firecracker()
    except HostError as error:
        message = f"FIRECRACKER WAS NOT TESTED. {error}"
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)


class EmulatedHost:
    def __init__(self, key, port):
        self._ssh = ["ssh", "-F", "none", "-i", key, "-p", str(port), "-o", "BatchMode=yes"]
        self._ssh += ["-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null"]
        self._ssh += ["-o", "LogLevel=ERROR", "-o", "ConnectTimeout=30"]
        self._ssh += ["-o", "ServerAliveInterval=60", "root@127.0.0.1"]

    def run(self, script):
        """Run shell text in /payload. Its stderr is merged into its stdout."""
        exports = shlex.join(f"{name}={value}" for name, value in _ENVIRONMENT.items())
        command = [*self._ssh, f"exec 2>&1; cd /payload && export {exports} && {script}"]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    def upload(self, file, destination):
        with file.open("rb") as content:
            command = [*self._ssh, f"cat >{shlex.quote(destination)}"]
            subprocess.run(command, stdin=content, check=True)

    def reboot(self):
        """Shut down cleanly, and return when the host has booted again."""
        self._restart("systemctl reboot")

    def cut_power(self):
        """Reset the host at once, losing its memory and unwritten data, and wait for its boot."""
        self._restart("echo b >/proc/sysrq-trigger")

    def _restart(self, how):
        read_boot_id = "cat /proc/sys/kernel/random/boot_id"
        before = self.run(read_boot_id).stdout
        # The delay lets ssh disconnect first.
        self.run(f"systemd-run --no-block sh -c {shlex.quote(f'sleep 3; {how}')}")
        eventually(lambda: self.run(read_boot_id).stdout not in ("", before), 2 * _BOOT_SECONDS)


@contextmanager
def emulated_host(folder, firecracker_dir=None, blank_disks=0):
    cache = BuildCache(default_cache_dir())
    image = cache.get("test-host", [*_PACKAGES, _SETUP], "Building a host", _build_image)
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key")
    _pack_payload(folder, cache, firecracker_dir)
    make_sparse_file(folder / "data.img", 32 << 30)
    run("mkfs.btrfs", "--quiet", folder / "data.img")
    port = free_port()
    command = [
        *("qemu-system-x86_64", "-machine", "q35", "-accel", "tcg", "-cpu", "max", "-m", "6G"),
        *("-nodefaults", "-display", "none", "-serial", "file:console.log"),
        *("-kernel", image / "vmlinuz", "-initrd", image / "initrd.img"),
        *("-append", f"root=/dev/vda rw console=ttyS0 mitigations=off {clock_arguments()}"),
        *("-drive", f"file={image / 'root.ext4'},format=raw,if=virtio,snapshot=on"),
        *("-drive", "file=payload.ext4,format=raw,if=virtio,cache=unsafe"),
        *("-drive", "file=data.img,format=raw,if=none,id=data,cache=unsafe"),
        *("-device", "nvme,drive=data,serial=data", "-device", "virtio-rng-pci"),
        *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
    ]
    for number in range(blank_disks):
        make_sparse_file(folder / f"blank{number}.img", 1 << 30)
        command += ["-drive", f"file=blank{number}.img,format=raw,if=none,id=blank{number}"]
        command += ["-device", f"nvme,drive=blank{number},serial=blank{number}"]
    host = EmulatedHost(folder / "key", port)
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL) as qemu:

        def is_up():
            assert qemu.poll() is None, log_tail(folder / "console.log")
            return host.run("test -c /dev/kvm && mountpoint /data").returncode == 0

        try:
            eventually(is_up, _BOOT_SECONDS)
            yield host
        finally:
            qemu.kill()
            for disk in ("data.img", "payload.ext4"):
                (folder / disk).unlink()


def _build_image(folder):
    root = folder / "root"
    setup = f'--customize-hook=chroot "$1" sh -c {shlex.quote(_SETUP)}'
    debian.bootstrap(root, "minbase", _PACKAGES, setup)
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(next((root / "boot").glob(f"{name}-*")), folder / name)
    ext4.make_ext4(root, folder / "root.ext4", 4096)
    remove_tree(root)


def _pack_payload(folder, cache, firecracker_dir):
    payload = folder / "payload"
    for built in (guest_runtime(cache), guest_bundle(cache), base_template(cache).disk.parent):
        shutil.copytree(built, payload / "cache" / built.name, symlinks=True)
    (payload / "firecracker").mkdir()
    for program in ("firecracker", "jailer") if firecracker_dir else ():
        shutil.copy(Path(firecracker_dir, program), payload / "firecracker")
    for name in ("tests", "hostimage"):
        shutil.copytree(REPOSITORY / name, payload / name)
    shutil.copy(REPOSITORY / "pyproject.toml", payload)
    shutil.copy(folder / "key.pub", payload)
    locked = run(
        *UV,
        "export",
        "--frozen",
        "--extra",
        "server",
        "--no-hashes",
        "--no-editable",
        cwd=REPOSITORY,
    )
    run(
        *(*UV, "pip", "install", "--python", sys.executable, "--python-version", "3.11"),
        *("--target", payload / "site", "--compile-bytecode", "--reinstall-package", "fireyard"),
        *("-r", "-"),
        stdin=locked,
        cwd=REPOSITORY,
    )
    ext4.make_ext4(payload, folder / "payload.ext4", 2048)
    remove_tree(payload)
