import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from fireyard import ConflictError, Sandbox, State
from fireyard.system.hardware import has_virtualisation_flag
from harness.http import assert_problem
from harness.platform import VMM
from harness.waiting import eventually


def assert_nothing_is_left(platform):
    mounts = Path("/proc/mounts").read_text().replace(r"\040", " ")
    assert platform.processes() == []
    assert platform.name not in mounts
    assert str(platform.data_dir) not in mounts
    assert platform.cgroups() == []
    assert not Path("/run", platform.name).exists()
    eventually(lambda: str(platform.data_dir) not in subprocess.getoutput("losetup --list"))


def host_network():
    return subprocess.getoutput("ip -br link; ip netns; nft list ruleset")


def test_down_leaves_nothing_and_up_brings_everything_back(spare_platform, platform, box):
    network = host_network()
    second = spare_platform("a folder, with spaces " + "x" * 100)
    second.up()
    key = second.client.create_key("kept")
    other = second.create(metadata={"note": "kept"})
    counter = other.start("echo disk >note; echo memory >/dev/shm/note; cat", stdin=True)
    eventually(lambda: other.files.exists("/dev/shm/note"))

    assert second.vmm_of(other.id).uids() != platform.vmm_of(box.id).uids()
    listening = [
        connection.laddr.ip
        for process in second.processes()
        for connection in process.net_connections("inet")
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listening == ["127.0.0.1"] * 2
    assert "already up" in second.up().stdout
    assert "--restart" in second.cli("up", "-d", "--workers", 2, check=False).stderr

    second.cli("down")

    assert_nothing_is_left(second)
    assert host_network() == network
    assert box.run("echo unharmed").stdout == "unharmed\n"

    # A resume that fails loses nothing.
    second.cli("up", "-d", "--vmm", VMM, env={"FIREYARD_BOOT_SECONDS": "0.001"})
    with pytest.raises(ConflictError, match="saved, but did not resume"):
        other.run("true")
    second.cli("down")

    first_key = second.api_key
    progress = second.up("--unset", "FIREYARD_BOOT_SECONDS").stderr
    assert "Building" not in progress
    assert second.api_key == first_key
    assert key.id in [listed.id for listed in second.client.list_keys()]
    assert other.refresh().metadata == {"note": "kept"}
    assert other.run("cat note /dev/shm/note").stdout == "disk\nmemory\n"
    counter.write("still reading")
    counter.close_stdin()
    assert counter.wait().stdout == "still reading"


@pytest.mark.slow
def test_each_worker_has_its_own_disk_and_a_full_fleet_gives_503(spare_platform):
    fleet = spare_platform(host_memory_mib=600)
    fleet.up_with_workers(2)
    boxes = [fleet.create(), fleet.create()]

    assert {box.info.host for box in boxes} == {"worker-1", "worker-2"}
    for box in boxes:
        assert fleet.traces_of(box.id)[-1].is_relative_to(fleet.data_dir / "volume" / box.info.host)
        assert box.run("uname -n").stdout == f"{box.id}\n"
    with fleet.http() as api:
        refused = api.post("/v1/sandboxes")
        assert_problem(refused, 503, "no_capacity")
        assert int(refused.headers["retry-after"]) > 0
        too_large = api.post("/v1/sandboxes", json={"memory_mib": 601})
        assert_problem(too_large, 400, "invalid_request", "memory_mib")

        # The worker has the last word, even when control believes that there is room.
        fleet.sql("UPDATE hosts SET memory_mib = 9999")
        assert (
            "lacks free memory"
            in assert_problem(api.post("/v1/sandboxes"), 503, "no_capacity")["detail"]
        )
    boxes.pop(0).delete()
    assert fleet.create().run("true").exit_code == 0

    fleet.cli("down")
    refusal = fleet.cli("up", "--detach", "--workers", 1, check=False)
    assert (refusal.returncode, "Worker 2 still has sandboxes" in refusal.stderr) == (1, True)
    assert_nothing_is_left(fleet)


@pytest.mark.slow
def test_down_cleans_up_after_every_process_was_killed(spare_platform):
    crashed = spare_platform()
    crashed.up()
    box = crashed.create()
    for service in ("watchdog", "control", "worker-1", "gateway-1", "postgres"):
        crashed.kill(service)

    crashed.cli("down", "--discard")

    assert_nothing_is_left(crashed)
    crashed.up()
    eventually(lambda: box.refresh().state == State.FAILED)
    assert crashed.create().run("true").exit_code == 0


@pytest.mark.slow
def test_up_stays_in_the_foreground_until_interrupted(spare_platform):
    platform = spare_platform()
    command = [*platform.program, "up", "--port", str(platform.port), "--vmm", VMM]
    with subprocess.Popen(command, env=platform.env, stdout=subprocess.PIPE, text=True) as up:
        assert platform.url in up.stdout.readline()
        assert "worker-1" in platform.cli("fleet", "status").stdout

        up.send_signal(signal.SIGINT)

    assert up.returncode == 0
    assert_nothing_is_left(platform)


@pytest.mark.slow
def test_a_database_of_ones_own_is_used_and_migrated(spare_platform, platform):
    platform.sql("CREATE DATABASE theirs")
    url = f"postgresql://postgres@/theirs?host=/run/{platform.name}"
    guest = spare_platform(database_url=url)
    guest.up()

    with Sandbox.create(client=guest.client) as box:
        stored = subprocess.check_output(
            ["psql", url, "-AtXc", "SELECT id FROM sandboxes"], text=True
        )
        assert stored == f"{box.id}\n"
    assert not (guest.data_dir / "postgres").exists()
    rival = spare_platform("rival", database_url=url)
    refusal = rival.cli("up", "-d", "--port", rival.port, "--vmm", VMM, check=False)
    assert "Another platform uses this database" in refusal.stderr


def test_a_start_that_cannot_work_says_why_and_leaves_nothing(spare_platform):
    platform = spare_platform()

    def refusal(*options, **settings):
        done = platform.cli(
            "up", "-d", "--port", platform.port, *options, check=False, env=settings
        )
        assert done.returncode != 0
        assert "Traceback" not in done.stderr
        assert_nothing_is_left(platform)
        return done.stderr

    with socket.create_server(("127.0.0.1", platform.port)):
        assert f"Port {platform.port} is in use" in refusal()
    assert "FIREYARD_BOOT_SECONDS" in refusal(FIREYARD_BOOT_SECONDS="soon")
    assert "--workers" in refusal("--workers", 99)
    for url in ("postgresql://127.0.0.1:9/none", "mysql://127.0.0.1/none"):
        assert "Cannot connect to PostgreSQL" in refusal("--vmm", VMM, FIREYARD_DATABASE_URL=url)
    no_programs = refusal("--vmm", "firecracker", FIREYARD_FIRECRACKER_DIR="/nowhere")
    assert ("/nowhere" if has_virtualisation_flag() else "neither vmx nor svm") in no_programs


@pytest.mark.parametrize(
    ("program", "remedy"), [("mkfs.btrfs", "btrfs-progs"), ("nft", "nftables")]
)
def test_doctor_and_up_name_a_missing_tool_and_its_package(spare_platform, program, remedy):
    platform = spare_platform()
    assert platform.cli("doctor").returncode == 0

    hide = 'mount --bind /dev/null "$(command -v "$0")" && exec "$@"'
    for command in (["doctor"], ["up", "--detach"]):
        done = subprocess.run(
            ["unshare", "--mount", "sh", "-c", hide, program, *platform.program, *command],
            env=platform.env,
            capture_output=True,
            text=True,
        )

        assert done.returncode == 1
        assert f"apt-get install {remedy}" in done.stdout + done.stderr
