import pytest

from fireyard import State
from harness.counting import counting
from harness.waiting import eventually


def serving(fleet):
    return [host.name for host in fleet.status().hosts if host.status == "in_service"]


def test_a_drain_moves_every_sandbox_with_its_processes_alive(platform, fleet):
    boxes = [platform.create(), platform.create()]
    paused = platform.create(idle={"wake": False})
    paused.run("echo kept >/dev/shm/note")
    paused.pause()
    (home,) = {box.info.host for box in (*boxes, paused)}
    platform.client.set_quota("default", max_stored_mib=0)

    with counting(platform, boxes):
        assert platform.cli("fleet", "drain", home).stdout == "cordoned\n"

    after = [box.refresh() for box in (*boxes, paused)]
    assert [info.state for info in after] == [State.RUNNING, State.RUNNING, State.PAUSED]
    assert len({info.host for info in after} - {home}) == 1, "they are packed on one other host"
    assert [bool(info.saved_at) for info in after] == [True, True, False], "copied while running"
    eventually(lambda: not list(platform.data_dir.glob(f"volume/{home}/vms/*/*")))
    paused.resume()
    assert paused.run("cat /dev/shm/note").stdout == "kept\n"


@pytest.mark.slow
def test_with_no_room_a_drain_waits_and_says_why(platform, fleet):
    box = platform.create()
    home = box.info.host
    others = [name for name in serving(fleet) if name != home]
    for name in others:
        fleet.cordon(name)

    fleet.drain(home)

    eventually(lambda: "has room for 1" in fleet.status().alerts.get("drain_stuck", ""))
    assert "has room for 1" in platform.cli("fleet", "status").stdout
    assert (box.refresh().state, box.info.host) == (State.RUNNING, home)
    fleet.uncordon(others[0])
    eventually(lambda: box.refresh().host == others[0])
    eventually(lambda: not fleet.status().alerts)


@pytest.mark.slow
def test_the_source_is_kept_until_the_copy_answers(platform, fleet):
    box = platform.create()
    home, vmm = box.info.host, platform.vmm_of(box.id)
    broken, good = [name for name in serving(fleet) if name != home]
    fleet.cordon(good)
    obstacle = platform.data_dir / f"volume/{broken}/vms/{box.info.vmm}/{box.id}"

    with counting(platform, [box]), platform.unwritable(obstacle.parent):
        fleet.drain(home)
        eventually(lambda: "failed to move" in (fleet.host(home).problem or ""))
        assert (box.refresh().host, vmm.is_running()) == (home, True)
        fleet.uncordon(good)
        eventually(lambda: box.refresh().host == good)


@pytest.mark.parametrize(
    "victim",
    [
        "control",
        pytest.param("source", marks=pytest.mark.slow),
        pytest.param("destination", marks=pytest.mark.slow),
    ],
)
def test_a_move_outlasts_the_death_of_any_program(platform, fleet, victim):
    box = platform.create()
    box.start("n=0; while :; do echo $((n+=1)) >>/dev/shm/count; sleep 0.2; done")
    home = box.info.host
    query = f"SELECT next_host FROM sandboxes WHERE id = '{box.id}' AND operation = 'move'"

    fleet.drain(home)
    destination = eventually(lambda: platform.sql(query))
    platform.kill({"source": home, "destination": destination}.get(victim, victim))

    eventually(lambda: fleet.host(home).status == "cordoned")
    numbers = box.run("sleep 1; cat /dev/shm/count").stdout.split()
    assert numbers == [str(number + 1) for number in range(len(numbers))]
    eventually(lambda: len(list(platform.data_dir.glob(f"volume/*/vms/*/{box.id}"))) == 1)


@pytest.mark.slow
def test_a_sandbox_can_be_deleted_or_changed_while_it_moves(platform, fleet):
    doomed, changed = platform.create(), platform.create(network={"mode": "internet"})
    home = doomed.info.host
    fleet.drain(home)
    eventually(
        lambda: platform.sql("SELECT count(*) FROM sandboxes WHERE operation = 'move'") == "2"
    )

    changed.update(network={"mode": "none"})
    doomed.delete()

    eventually(lambda: fleet.host(home).status == "cordoned" and not platform.traces_of(doomed.id))
    changed.run("curl -s -m 20 http://elsewhere.test/")
    assert "mode `none`" in eventually(lambda: list(changed.egress()))[0].rule
