"""What agents really do to their machines."""

import pytest

from fireyard import ConflictError, GuestError, State
from harness.platform import is_alive
from harness.waiting import eventually


@pytest.mark.slow
def test_a_command_that_takes_twice_the_memory_is_killed_and_the_next_one_works(box):
    result = box.run(["python3", "-c", f"b'x' * ({2 * box.info.memory_mib} << 20)"])

    assert (result.exit_code, result.reason) == (137, "out_of_memory")
    assert box.run("echo alive").stdout == "alive\n"


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "; sleep 9999"])
def test_the_agent_answers_under_a_fork_bomb_and_killing_the_command_clears_it(box, ending):
    bomb = box.start(
        "exec 2>/dev/null; bomb() { bomb | bomb & sleep 9999; }; bomb &\ntrue" + ending
    )
    counter = f"/sys/fs/cgroup/commands/{bomb.id}/pids.events"
    eventually(lambda: box.files.read_text(counter) != "max 0\n")

    assert box.run("echo alive").stdout == "alive\n"
    bomb.kill()

    eventually(lambda: box.run("pgrep -c -u user", user="root").stdout == "0\n")


@pytest.mark.slow
def test_when_root_kills_the_agent_open_commands_end_with_an_error_and_it_restarts(box):
    box.files.write("note", "kept")
    open_command = box.stream("sleep 9999")
    next(open_command)

    with pytest.raises(GuestError, match="agent restarted"):
        box.run("echo >>/tmp/runs; kill -9 $PPID; sleep 9999", user="root")

    with pytest.raises(GuestError, match="agent restarted"):
        next(open_command)
    assert box.run("cat note; wc -l </tmp/runs").stdout == "kept1\n"
    assert box.refresh().state == State.RUNNING


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("echo c >/proc/sysrq-trigger", "kernel panicked"),
        pytest.param(
            "echo o >/proc/sysrq-trigger; sleep 9999", "powered off|halted", marks=pytest.mark.slow
        ),
        pytest.param("kill -STOP $PPID; sleep 9999", "agent was stopped", marks=pytest.mark.slow),
    ],
)
def test_a_guest_that_ends_itself_is_failed_with_a_reason(platform, box, command, reason):
    vmm = platform.vmm_of(box.id)

    with pytest.raises(ConflictError, match=reason) as failure:
        box.run(command, user="root")

    assert failure.value.code == "sandbox_failed"
    assert box.refresh().state == State.FAILED
    assert box.info.reason in failure.value.detail
    eventually(lambda: not platform.cgroups(f"/{box.id}"))
    assert not is_alive(vmm)
    assert platform.traces_of(box.id), "its disk is kept until it is deleted"
    box.delete()
    assert not platform.traces_of(box.id)


def test_a_vm_that_is_killed_while_idle_is_noticed(platform, box):
    platform.vmm_of(box.id).kill()

    eventually(lambda: box.refresh().state == State.FAILED)
    assert "killed" in box.info.reason


@pytest.mark.slow
def test_the_agent_needs_nothing_of_the_image_and_no_network(box):
    box.run("ip link set eth0 down; ip link set lo down", user="root")
    with pytest.raises(GuestError):
        box.run("rm -rf /usr /etc; kill -9 $PPID; /.fireyard/busybox sleep 99", user="root")

    assert box.run(["/.fireyard/busybox", "echo", "alive"], user="root").stdout == "alive\n"
