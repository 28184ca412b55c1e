import signal
import subprocess
import sys

import pytest

from fireyard import ConflictError, State
from harness.counting import counting
from harness.waiting import eventually

START_WATCHDOG = """
import sys, pathlib
from fireyard.local import layout, programs
programs.watchdog(layout.DataDir(pathlib.Path(sys.argv[1]))).start()
"""


def serving(fleet):
    return {host.name for host in fleet.status().hosts if host.status == "in_service"}


def launch_hosts_under(platform, *wrapper):
    """`setarch --uname-2.6` gives the workers that start from now on another kernel release."""
    platform.kill("watchdog", signal.SIGTERM)
    command = [*wrapper, sys.executable, "-c", START_WATCHDOG, platform.data_dir]
    subprocess.run(command, env=platform.env, check=True)


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_a_roll_to_another_kernel_replaces_every_host_and_loses_nothing(platform, fleet):
    old = serving(fleet)
    asleep = platform.create()
    asleep.run("echo kept >/dev/shm/note")
    asleep.suspend()
    boxes = []
    for name in old:  # One on each.
        with platform.full(*old - {name}):
            boxes.append(platform.create())
    launch_hosts_under(platform, "setarch", "--uname-2.6")
    fleet.switch(growing="on")

    with counting(platform, boxes):
        fleet.roll()
        eventually(lambda: serving(fleet) - old)
        fleet.pause_roll()
        with pytest.raises(ConflictError, match="unfinished"):
            fleet.roll()
        assert len(serving(fleet) & old) >= 2
        assert platform.cli("fleet", "roll", "--resume", "--batch", 2).stdout == "done\n"

    status = fleet.status()
    new = [host for host in status.hosts if host.status != "ending"]
    assert (len(new), old & {host.name for host in new}) == (3, set())
    assert {box.refresh().host for box in boxes} <= serving(fleet)
    assert new[0].loads.host_kernel.startswith("2.6.")
    assert len(new[0].proven_kernels) == 1
    assert asleep.run("cat /dev/shm/note").stdout == "kept\n"
    assert len(list(platform.client.list_sandboxes())) == 4, "the trials leave none behind"
    eventually(lambda: not any((platform.data_dir / "volume" / name).exists() for name in old))
    steps = [event.kind for event in reversed(status.events) if event.kind in ("launch", "drain")]
    assert steps[-5:] == ["launch", "drain", "launch", "drain", "drain"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_roll_stops_if_the_new_host_cannot_load_old_snapshots(platform, fleet):
    old = serving(fleet)
    asleep, running = platform.create(), platform.create()
    asleep.suspend()
    running.checkpoint("kept")
    # Each host that joins from now on has another CPU.
    platform.sql(
        """CREATE FUNCTION other_cpu() RETURNS trigger LANGUAGE plpgsql AS $$
            BEGIN NEW.loads = NEW.loads || '{"cpu_model": "other"}'; RETURN NEW; END $$;
        CREATE TRIGGER other_cpu BEFORE INSERT ON hosts FOR EACH ROW EXECUTE FUNCTION other_cpu()"""
    )
    fleet.switch(growing="on")

    rolled = platform.cli("fleet", "roll", check=False)

    platform.sql("DROP FUNCTION other_cpu CASCADE")
    status = fleet.status()
    assert (rolled.returncode, rolled.stdout) == (1, "failed\n")
    assert "another CPU" in rolled.stderr
    assert (status.roll.stranded.sandboxes, status.roll.stranded.checkpoints) == (1, 1)
    assert (serving(fleet), running.refresh().state) == (old, State.RUNNING)
    eventually(lambda: "make 1 suspended" in fleet.status().alerts.get("roll_failed", ""))

    platform.cli("fleet", "roll", "--cancel")
    eventually(lambda: {h.name for h in fleet.status().hosts if h.status != "ending"} == old)
    assert asleep.run("true").exit_code == 0
