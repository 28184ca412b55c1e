"""Real Firecracker under its jailer, on an emulated host, so that no KVM is needed here."""

import re

import pytest

from harness.emulated_host import emulated_host, require_firecracker

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with emulated_host(tmp_path_factory.mktemp("host"), require_firecracker()) as host:
        yield host


def run_tests(host, paths):
    done = host.run(f"python3 -m pytest {paths} -v --basetemp /data/tests --timeout 1800")
    print(done.stdout)
    return done


def test_firecracker_keeps_the_driver_contract(host):
    done = run_tests(host, "tests/vmm")

    assert done.returncode == 0
    assert not re.search(r"\d+ skipped", done.stdout)


def test_firecracker_suspends_forks_and_rolls_back(host):
    assert run_tests(host, "tests/api/test_suspend.py tests/api/test_forks.py").returncode == 0


def test_firecracker_restores_and_compares_steps(host):
    assert run_tests(host, "tests/api/test_history.py").returncode == 0


def test_firecracker_moves_sandboxes_with_their_processes_alive(host):
    done = host.run(
        """set -ex
        export FIREYARD_DATA_DIR=/data/moving FIREYARD_POOLS={} FIREYARD_FLEET_SECONDS=30
        fireyard() { python3 -m fireyard "$@"; }
        fireyard up --detach --workers 2 --vmm firecracker
        python3 - <<'EOF'
import time
from fireyard import Client, Sandbox
box, fleet = Sandbox.create(), Client().fleet
counter = box.start("n=0; until [ -e stop ]; do echo $((n+=1)); sleep 2; done")
home = fleet.drain(box.info.host).name
while fleet.host(home).status == "draining":
    time.sleep(10)
box.run("touch stop")
numbers = counter.wait().stdout.split()
print("counted", numbers == [str(n + 1) for n in range(len(numbers))], box.refresh().host != home)
EOF
        fireyard down --discard"""
    )

    print(done.stdout)
    assert (done.returncode, "counted True True" in done.stdout.splitlines()) == (0, True)


def test_up_chooses_firecracker_and_its_sandboxes_survive_down(host):
    done = host.run(
        """set -ex
        export FIREYARD_DATA_DIR=/data/platform
        fireyard() { python3 -m fireyard "$@"; }
        fireyard up --detach
        fireyard run -- 'echo guest=$(uname -r)'
        box=$(fireyard sandbox create)
        fireyard sandbox exec $box -- 'echo memory=kept >/dev/shm/note'
        fireyard fleet status
        stored=$(fireyard sandbox create)
        fireyard sandbox exec $stored -- 'echo snapshot=loaded >/dev/shm/note'
        fireyard sandbox suspend $stored
        fireyard down
        echo left=$(pgrep -c 'firecracker|postgres')/$(ls /sys/fs/cgroup | grep -c fireyard)
        # The same programs under another version number, as if it had been upgraded.
        version=$(firecracker/firecracker --version | awk 'NR == 1 {print substr($2, 2)}')
        mkdir /data/next
        for program in firecracker jailer; do
            sed "s/$version/9${version#?}/g" firecracker/$program >/data/next/$program
            chmod +x /data/next/$program
        done
        FIREYARD_FIRECRACKER_DIR=/data/next fireyard up --detach --vmm firecracker
        fireyard sandbox exec $box -- cat /dev/shm/note
        fireyard sandbox exec $stored -- cat /dev/shm/note
        echo upgraded=$(fireyard fleet status | grep -c ' v9')
        cmp firecracker/firecracker /data/platform/volume/*/vms/*/$stored/root/firecracker
        fireyard down --discard
        echo loop=$(ls /data/platform | grep -c btrfs)"""
    )

    print(done.stdout)
    assert done.returncode == 0
    lines = done.stdout.splitlines()
    assert "Fireyard is up at http://127.0.0.1:7720, with firecracker." in lines
    assert any(re.fullmatch(r"guest=6\.1\..*-cloud-amd64", line) for line in lines)
    assert {"left=0/0", "memory=kept", "snapshot=loaded", "upgraded=1", "loop=0"} <= set(lines)
