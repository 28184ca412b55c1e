"""What hostimage/ puts on a host and in the container image."""

import hashlib
import importlib.util
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.container_images import container_image
from harness.emulated_host import emulated_host
from harness.platform import REPOSITORY


def load(name):
    path = REPOSITORY / f"hostimage/ami/root/usr/local/lib/fireyard/{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


volume, kvm = load("make_volume"), load("check_kvm")
models = st.sampled_from([volume.INSTANCE_MODEL, volume.EBS_MODEL, "Somebody's USB stick"])
contents = st.sampled_from(["blank", "blank", "foreign", "ours"])


@given(st.lists(st.tuples(models, contents), max_size=6))
def test_only_blank_disks_of_the_best_kind_are_formatted(machine):
    disks = [
        volume.Disk(f"/dev/disk{number}", model, content == "ours", content == "blank")
        for number, (model, content) in enumerate(machine)
    ]
    best = volume.INSTANCE_MODEL if volume.INSTANCE_MODEL in dict(machine) else volume.EBS_MODEL
    expected = [f"/dev/disk{n}" for n, disk in enumerate(machine) if disk == (best, "blank")]

    if any(content == "ours" for _, content in machine):
        assert volume.choose_disks_to_format(disks) == []
    elif expected:
        assert volume.choose_disks_to_format(disks) == expected
    else:
        with pytest.raises(SystemExit, match="No disk was changed"):
            volume.choose_disks_to_format(disks)


def test_a_cpu_with_no_virtualisation_flag_is_refused():
    assert kvm.find_module("flags\t: fpu vmx ept") == "kvm_intel"
    with pytest.raises(SystemExit, match="neither vmx nor svm"):
        kvm.find_module("flags\t: fpu svm_lock hypervisor")


class FakeHost:
    """A copy of the image's files under a folder, and scripts in place of the system's programs."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(REPOSITORY / "hostimage/ami", folder, dirs_exist_ok=True)
        self.units = folder / "root/etc/systemd/system"
        for path in [*folder.rglob("*.sh"), *folder.rglob("*.py"), *self.units.glob("*.service")]:
            text = re.sub(
                r"/(etc/systemd|usr/local|var/lib)/", rf"{folder}/root\g<0>", path.read_text()
            )
            path.write_text(text.replace("/usr/bin/python3", sys.executable))
        (folder / "bin").mkdir()
        self.add_program("sleep")

    def add_program(self, name, script="", failures=0):
        """The program fails its first `failures` calls."""
        path = self.folder / "bin" / name
        path.write_text(
            f'#!/bin/sh\necho "$*" >>"$0.calls"\n'
            f'[ "$(wc -l <"$0.calls")" -gt {failures} ] || exit 1\n{script}\n'
        )
        path.chmod(0o755)
        return path

    def calls(self, name):
        path = self.folder / "bin" / f"{name}.calls"
        return path.read_text().splitlines() if path.exists() else []

    def succeeds(self, *command):
        env = os.environ | {"PATH": f"{self.folder}/bin:{os.environ['PATH']}"}
        return subprocess.run(command, cwd=self.folder, env=env).returncode == 0

    def starts(self, unit_file):
        """Run a unit's command once. Its dependants start only if that one run succeeds."""
        (command,) = re.findall(r"^ExecStart=(.+)", (self.units / unit_file).read_text(), re.M)
        return self.succeeds(*command.split())


@pytest.mark.parametrize(("failures", "is_mounted"), [(2, True), (1000, False)])
def test_a_busy_disk_is_tried_again_but_not_for_ever(tmp_path, failures, is_mounted):
    host = FakeHost(tmp_path)
    disk = {"name": "blank", "type": "disk", "model": volume.INSTANCE_MODEL, "mountpoint": None}
    host.add_program("lsblk", f"echo '{json.dumps({'blockdevices': [disk]})}'")
    host.add_program("mkfs.btrfs", failures=failures)
    for program in ("wipefs", "mount"):
        host.add_program(program)

    assert host.starts("fireyard-volume.service") == is_mounted

    assert len(host.calls("mount")) == is_mounted
    assert len(host.calls("wipefs")) == len(host.calls("mkfs.btrfs")) == min(failures + 1, 6)


@pytest.fixture
def amazon_linux(tmp_path):
    """A host after the distribution's step. Its nodeadm fails once."""
    host = FakeHost(tmp_path)
    nodeadm = host.add_program("nodeadm", failures=1)
    unit = f"[Service]\\nType=oneshot\\nExecStart={nodeadm} init --for %s\\n"
    host.add_program("systemctl", f'[ "$1" != cat ] || printf "{unit}" "$2"')
    for program in ("dnf", "modinfo", "grubby"):
        host.add_program(program)
    assert host.succeeds("bash", "-euo", "pipefail", "steps/10-distribution.sh")
    return host


@pytest.mark.parametrize("unit", ["nodeadm-config.service", "nodeadm-run.service"])
def test_one_failure_of_nodeadm_does_not_fail_its_unit(amazon_linux, unit):
    assert amazon_linux.starts(f"{unit}.d/retry.conf")

    assert amazon_linux.calls("nodeadm") == [f"init --for {unit}"] * 2


def test_ssh_and_instance_connect_are_masked(amazon_linux):
    (masking,) = [call for call in amazon_linux.calls("systemctl") if call.startswith("mask ")]

    assert {"sshd.service", "sshd.socket", "ec2-instance-connect.service"} <= set(masking.split())


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_units_make_the_data_disk_skip_foreign_disks_and_hold_back_kubelet(tmp_path):
    with emulated_host(tmp_path, blank_disks=3) as host:

        def sh(script):
            done = host.run(
                f"set -euo pipefail; disk=/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_; {script}"
            )
            assert done.returncode == 0, done.stdout + host.run("journalctl -n 30").stdout
            return done.stdout.strip()

        sh(
            """cd hostimage/ami; bash -euo pipefail steps/30-files.sh
            echo 'FIREYARD_INSTANCE_DISK_MODEL=QEMU NVMe Ctrl' >/etc/default/fireyard
            printf '[Service]\\nExecStart=sleep infinity\\n' >/etc/systemd/system/kubelet.service
            mkfs.ext4 -q ${disk}blank2; systemctl daemon-reload
            systemd-analyze verify /etc/systemd/system/fireyard-*.service"""
        )
        foreign = sh("head -c 16M ${disk}blank2 | md5sum")

        sh("systemctl start kubelet; echo kept >/var/lib/fireyard/note")

        assert "KVM works, with kvm_amd" in sh("journalctl -u fireyard-kvm")
        assert "Total devices 2 " in sh("btrfs filesystem show /var/lib/fireyard")
        assert "RAID0" in sh("btrfs filesystem df /var/lib/fireyard")
        assert sh("head -c 16M ${disk}blank2 | md5sum") == foreign
        assert sh("findmnt -no FSTYPE /data") == "btrfs"

        stop = "systemctl stop kubelet fireyard-kvm fireyard-volume; umount /var/lib/fireyard"
        again = f"{stop}; btrfs device scan --forget; systemctl start kubelet"
        assert sh(f"{again}; cat /var/lib/fireyard/note") == "kept"

        without_kvm = "rmmod kvm_amd; echo 'install kvm_amd false' >/etc/modprobe.d/off.conf"
        sh(f"{stop}; {without_kvm}; ! systemctl start kubelet")
        assert "KVM does not work" in sh("journalctl -u fireyard-kvm")
        assert sh("systemctl is-active kubelet || true") == "inactive"


@pytest.mark.parametrize("is_altered", [False, True])
def test_firecracker_is_installed_only_from_the_archive_that_is_pinned(tmp_path, is_altered):
    with tarfile.open(tmp_path / "release.tgz", "w:gz") as archive:
        for name in ("firecracker", "jailer"):
            archive.addfile(tarfile.TarInfo(f"release-v9-x86_64/{name}-v9-x86_64"), io.BytesIO())
    content = (tmp_path / "release.tgz").read_bytes() + b"x" * is_altered
    pins = {
        "FIRECRACKER_VERSION": "v9",
        "FIRECRACKER_URL": (tmp_path / "release.tgz").as_uri(),
        "FIRECRACKER_SHA256": hashlib.sha256(content).hexdigest(),
    }
    step = (REPOSITORY / "hostimage/ami/steps/20-firecracker.sh").read_text()
    script = step.replace("/opt/firecracker", f"{tmp_path}/opt")

    done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], env=os.environ | pins)

    installed = sorted(path.name for path in tmp_path.glob("opt/*") if os.access(path, os.X_OK))
    assert (done.returncode == 0, installed) == (
        not is_altered,
        ["firecracker", "jailer"] * (not is_altered),
    )


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_container_recipe_builds_an_image_that_runs_unprivileged():
    inspect = ["skopeo", "inspect", "--config", f"oci:{container_image()}:latest"]

    config = json.loads(subprocess.check_output(inspect))["config"]

    assert (config["User"], config["Cmd"]) == ("10001:10001", ["fireyard", "--help"])
