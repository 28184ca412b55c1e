"""docs/guides/server.md on an emulated host: the wheel, systemd, Firecracker, TLS and reboots."""

import json
import shlex

import pytest

from fireyard.system.programs import run
from harness.emulated_host import UV, emulated_host, require_firecracker
from harness.platform import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

DATA_DIR = "/data/fire yard"
URL = "https://fireyard.test"

# On ext4 the platform mounts a loop file, which must outlast the saves at shutdown.
# The host has no network, so the wheel's dependencies come from the payload.
INSTALL = """
umount /data && mkfs.ext4 -qF /dev/nvme0n1 && sed -i s/btrfs/ext4/ /etc/fstab
systemctl daemon-reload && mount /data
rm -r /payload/site/fireyard /payload/site/fireyard-*
for release in /opt/release-1 /opt/release-2; do
    python3 -m venv --without-pip $release
    site/bin/uv pip install --python $release --offline --no-deps /srv/*.whl
    echo /payload/site >"$(echo $release/lib/python3*/site-packages)/dependencies.pth"
done
python3 -m compileall -q /opt/release-1/lib
ln -s /opt/release-1/bin/fireyard /usr/local/bin/fireyard
echo '10.0.2.15 fireyard.test' >>/etc/hosts
useradd --create-home developer
"""
LIST_UNITS = "systemctl list-unit-files --no-legend 'fireyard*'"
COUNTER = "cd /dev/shm; n=0; while echo $$ $((n+=1)) >next; do mv next count; sleep 2; done"


class Server:
    def __init__(self, host):
        self.host = host

    def root(self, script, check=True):
        """Run shell text, and return its output."""
        prefix = f"set -e; unset PYTHONPATH; export FIREYARD_DATA_DIR={shlex.quote(DATA_DIR)}"
        done = self.host.run(f"{prefix}\n{script}")
        print(f"$ {script}\n{done.stdout}")
        assert done.returncode == 0 or not check, self.host.run("journalctl -u fireyard").stdout
        return done.stdout.strip()

    def developer(self, script):
        """Run shell text as a user who has only a login."""
        return self.root(f"su --login developer -c {shlex.quote(script)}")

    def in_sandbox(self, box, command):
        return self.developer(f"fireyard sandbox exec {box} -- {shlex.quote(command)}")

    def wait_for_service(self):
        self.root(
            "timeout 900 sh -c 'until systemctl is-active -q fireyard; do sleep 5; done'\n"
            "test $(systemctl show --value -p NRestarts fireyard) = 0"
        )


@pytest.fixture
def server(tmp_path):
    run(*UV, "build", "--wheel", "--out-dir", tmp_path / "dist", cwd=REPOSITORY)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with emulated_host(tmp_path, require_firecracker()) as host:
        host.upload(wheel, f"/srv/{wheel.name}")
        server = Server(host)
        server.root(INSTALL)
        yield server


def test_the_service_keeps_a_sandbox_through_a_reboot_and_a_power_cut(server):
    server.root(f"fireyard config set listen=0.0.0.0:22 public_url={URL} pools={{}}")
    refusal = server.root("fireyard service install", check=False)
    assert "Port 22 is in use" in refusal
    assert server.root(LIST_UNITS, check=False) == ""

    server.root("fireyard config set listen=0.0.0.0 fleet_seconds=30")
    assert "with firecracker." in server.root("fireyard service install")
    server.root('install -m 644 "$FIREYARD_DATA_DIR/tls/generated/ca.crt" /srv/ca.crt')
    key = json.loads(server.root("fireyard key create developer --json 2>/dev/null"))["key"]
    server.developer(f"echo {key} | fireyard login {URL} --ca-file /srv/ca.crt")
    box = server.developer("fireyard sandbox create")
    server.developer(f"fireyard sandbox exec {box} --background -- {shlex.quote(COUNTER)}")

    def read_counter():
        """The counter's process id and count, which exist only in the guest's memory."""
        return [int(word) for word in server.in_sandbox(box, "sleep 5; cat /dev/shm/count").split()]

    pid, before = read_counter()

    server.host.reboot()
    server.wait_for_service()

    (same_pid, first), (_, second) = read_counter(), read_counter()
    assert same_pid == pid
    assert before < first < second
    server.root("fireyard doctor")

    # An upgrade and its rollback keep the VM's process.
    vmm = server.root("pgrep -x firecracker")
    for release in ("/opt/release-2", "/opt/release-1"):
        server.root(f"{release}/bin/fireyard service install")
        control = server.root('ps -o args= -p "$(cat "$FIREYARD_DATA_DIR/run/control.pid")"')
        assert control.startswith(f"{release}/")
        assert server.root("pgrep -x firecracker") == vmm

    # A start by hand also starts the service, which must be active to save anything.
    server.root("systemctl stop fireyard; fireyard up --detach; systemctl is-active fireyard")
    assert read_counter()[0] == pid

    server.developer(f"fireyard sandbox checkpoint {box} saved")
    server.in_sandbox(box, "echo after the save >note; sync")
    server.root("sync")  # The kernel would write the guest's disk within 30 seconds.

    server.host.cut_power()
    server.wait_for_service()

    show = f"fireyard sandbox show {box} --json"
    server.developer(f"for _ in $(seq 60); do {show} | grep -q '\"failed\"' && break; done")
    failed = json.loads(server.developer(show))
    assert (failed["state"], "host restarted" in failed["reason"]) == ("failed", True)
    server.developer(f"fireyard sandbox resume {box} --from-disk")
    assert server.in_sandbox(box, "cat note") == "after the save"
    server.developer(f"fireyard sandbox rollback {box} saved")
    assert read_counter()[0] == pid

    server.root("fireyard service uninstall")
    assert server.root(LIST_UNITS, check=False) == ""
    assert server.root("ps -o comm= -C firecracker,postgres", check=False) == ""
