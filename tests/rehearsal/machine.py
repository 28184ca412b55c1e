"""An emulated instance. QEMU's AMD-V gives it working KVM, on a machine that has none."""

import subprocess
from contextlib import suppress

from fireyard.system.files import make_sparse_file
from fireyard.system.programs import log_tail, run
from fireyard.worker.vmm.qemu import clock_arguments
from harness.waiting import eventually
from rehearsal import vpc

DISK_MODEL = "QEMU NVMe Ctrl"
_BOOT_SECONDS = 600
# Go and glibc choose AVX where they find it, and QEMU emulates it slowly.
_CPU = "max,-avx,-avx2,-fma,-f16c,-vaes"
# Without SVM, QEMU stops describing its address width, and five-level paging then breaks Linux.
_CPU_WITHOUT_KVM = f"{_CPU},-svm,-la57"


class Machine:
    def __init__(self, folder, image, number, memory_gib):
        """`image` is a folder with a kernel, its arguments, a root disk and an ssh key."""
        self.address = vpc.node_address(number)
        self.name = f"ip-{self.address.replace('.', '-')}.ec2.internal"
        self.number = number
        self.folder = folder / self.name
        self._image, self._memory_gib = image, memory_gib
        self._tap = vpc.plug_in(number)
        self._disks, self._qemu = [], None
        self.folder.mkdir()
        run("cp", "--sparse=always", image / "root.ext4", self.folder)

    def add_disk(self, serial, gib):
        self._disks.append(serial)
        make_sparse_file(self.folder / f"{serial}.img", gib << 30)
        return self.folder / f"{serial}.img"

    def boot(self, has_kvm=True):
        network = f"ip={self.address}::{vpc.router_address(self.number)}:255.255.255.0::eth0:off"
        arguments = [
            f"root=/dev/vda rw console=ttyS0 mitigations=off net.ifnames=0 {network}",
            "systemd.wants=systemd-network-generator.service",
            "systemd.wants=systemd-networkd.service",
            f"systemd.hostname={self.name} {clock_arguments()}",
            (self._image / "arguments").read_text(),
        ]
        command = [
            *("qemu-system-x86_64", "-machine", "q35", "-accel", "tcg", "-nodefaults"),
            *("-cpu", _CPU if has_kvm else _CPU_WITHOUT_KVM, "-m", f"{self._memory_gib}G"),
            *("-display", "none", "-no-reboot", "-serial", "file:console.log"),
            *("-kernel", self._image / "vmlinuz", "-initrd", self._image / "initrd.img"),
            *("-append", " ".join(arguments), "-device", "virtio-rng-pci"),
            *("-drive", "file=root.ext4,format=raw,if=virtio,cache=unsafe"),
            *("-nic", f"tap,model=virtio-net-pci,ifname={self._tap},script=no,downscript=no"),
        ]
        for serial in self._disks:
            command += ["-drive", f"file={serial}.img,format=raw,if=none,id={serial},cache=unsafe"]
            command += ["-device", f"nvme,drive={serial},serial={serial}"]
        self._qemu = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL)

        def is_up():
            assert self._qemu.poll() is None, log_tail(self.folder / "console.log")
            return self._ssh("systemctl is-system-running --wait").stdout in (
                b"running\n",
                b"degraded\n",
            )

        eventually(is_up, _BOOT_SECONDS)

    def run(self, script, stdin=b""):
        done = self._ssh(f"set -euo pipefail; {script}", stdin)
        assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
        return done.stdout.decode(errors="replace").strip()

    def shut_down(self):
        self._ssh("systemctl poweroff")
        self._qemu.wait(_BOOT_SECONDS)

    def keep_logs(self):
        if self._qemu and self._qemu.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                script = "journalctl --no-pager; tail -n 200 /var/log/pods/*/*/*.log"
                (self.folder / "logs").write_bytes(self._ssh(script, seconds=120).stdout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.keep_logs()
        if self._qemu:
            self._qemu.kill()
            self._qemu.wait()
        for disk in (*self.folder.glob("*.img"), *self.folder.glob("*.ext4")):
            disk.unlink()

    def _ssh(self, script, stdin=b"", seconds=None):
        options = ["BatchMode=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
        options += ["LogLevel=ERROR", "ConnectTimeout=60"]
        command = ["ssh", "-F", "none", "-i", self._image / "key", *(f"-o{it}" for it in options)]
        command += [f"root@{self.address}", script]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=seconds)
