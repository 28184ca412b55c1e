import shutil
import time

import psutil
import pytest

from fireyard import ConflictError, Exit, Output, RateLimitError, Sandbox, State
from fireyard.model import limits
from harness.waiting import eventually


def stored_bytes(platform, box):
    """The size of the files that the last save needs, apart from the platform's own."""
    free = platform.sql("SELECT key FROM packs WHERE payer_id IS NULL").split()
    keys = platform.packs_of(platform.last_save_of(box)) - set(free)
    return sum((platform.data_dir / "objects" / key).stat().st_size for key in keys)


@pytest.mark.slow
def test_a_paused_sandbox_stays_on_its_host_and_does_nothing(platform, box):
    box.start("while :; do :; done")
    vmm = platform.vmm_of(box.id)

    assert box.pause().state == box.pause().state == State.PAUSED
    platform.kill("worker-1")
    eventually(lambda: platform.process("worker-1").net_connections("tcp")[1:])
    before = sum(vmm.cpu_times()[:2])
    time.sleep(2)

    assert sum(vmm.cpu_times()[:2]) - before < 0.5
    assert (box.refresh().state, box.info.host) == (State.PAUSED, "worker-1")
    assert box.resume().state == State.RUNNING
    assert box.run("pgrep -fc 'while :'").exit_code == 0
    assert platform.vmm_of(box.id) == vmm


@pytest.mark.slow
def test_five_rounds_of_append_suspend_and_resume_give_five_lines(platform, box):
    for round_number in range(5):
        box.run(f"echo {round_number} | tee -a on-disk >>/dev/shm/in-memory")

        suspended = box.suspend()

        assert (suspended.state, suspended.host) == (State.SUSPENDED, None)
        assert platform.traces_of(box.id) == []
        if round_number % 2:
            platform.forget_local_snapshots()
        assert box.resume().state == State.RUNNING
    assert box.run("cat on-disk /dev/shm/in-memory").stdout.split() == list("01234") * 2


def test_processes_open_files_and_terminals_carry_on_and_clients_reattach(platform, box):
    shell = box.start(
        "exec 3>open; rm open; echo kept >&3; cat; cat /proc/self/fd/3", pty={}, stdin=True
    )
    shell.write("before\n")
    events = shell.events()
    seen = next(event for event in events if isinstance(event, Output)).text

    box.suspend()
    platform.forget_local_snapshots()
    time.sleep(2)  # Long enough for the attached client to wake it, if it would.
    assert box.refresh().state == State.SUSPENDED

    shell.write("after\n")
    shell.close_stdin()

    *output, ending = events
    seen += "".join(event.text for event in output)
    assert sorted(seen.split()) == ["after", "after", "before", "before", "kept"]
    assert ending == Exit(exit_code=0, reason="exited")


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [5, 40])
def test_the_first_command_after_a_long_sleep_has_the_hosts_time(box, seconds):
    for fall_asleep in (box.suspend, box.pause):
        fall_asleep()
        time.sleep(seconds)
        box.resume()

        before = time.time()
        guest_time = float(box.run("date +%s.%N").stdout)

        assert before - 1 <= guest_time <= time.time() + 1


@pytest.mark.slow
def test_only_what_changed_is_stored_whatever_the_size(platform):
    with platform.create(memory_mib=2048, disk_mib=32_768) as box:
        digest = box.run("head -c 10M /dev/urandom | tee data | sha256sum").stdout
        worker = platform.process("worker-1")
        box.suspend()

        assert 10 * limits.MIB < stored_bytes(platform, box) < 40 * limits.MIB
        # The host that takes it has neither the snapshot nor its base.
        platform.forget_local_snapshots()
        for base in platform.data_dir.glob("volume/*/base-snapshots/*/*"):
            if (base / "memory").stat().st_size == 2048 * limits.MIB:
                shutil.rmtree(base)
        assert (
            box.run("sha256sum <data; sudo sysctl -q vm.drop_caches=3; sha256sum <data").stdout
            == digest * 2
        )
        assert peak_memory(worker) < 400 * limits.MIB


def peak_memory(process: psutil.Process):
    with open(f"/proc/{process.pid}/status") as status:
        return (
            next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * limits.KIB
        )


@pytest.mark.slow
def test_a_guest_whose_disk_is_full_is_suspended_and_forked_and_can_remove_files(platform):
    with platform.create() as box:
        box.run("fallocate -l $(df -B1 --output=avail . | tail -1) big; cat /dev/zero >rest; sync")
        assert "No space left" in box.run("head -c 1M /dev/zero >more").stderr

        box.suspend()

        with box.fork()[0] as child:
            assert child.run("cat /etc/hostname").stdout == f"{child.id}\n"
        assert box.run("rm big && head -c 1M /dev/zero >more").exit_code == 0


@pytest.mark.slow
def test_with_no_host_that_can_load_it_the_error_says_so_and_the_disk_alone_boots(platform, box):
    box.run("echo unsynced >note; echo lost >/dev/shm/note")
    box.suspend()
    platform.sql(
        f"""UPDATE snapshots SET traits = traits || '{{"host_kernel": "2.6.older"}}'
        WHERE sandbox_id = '{box.id}'"""
    )
    assert "2.6.older" in platform.cli("fleet", "snapshots").stdout

    with pytest.raises(ConflictError, match=r"needs .* Linux 2\.6\.older.*from_disk") as refusal:
        box.run("true")
    assert (refusal.value.code, box.refresh().state) == ("no_compatible_host", State.SUSPENDED)

    assert platform.cli("sandbox", "resume", box.id, "--from-disk").stdout == "running\n"
    expected = f"unsynced\n{box.id}\n"
    assert box.run("cat note; ls /dev/shm; uname -n").stdout == expected
    box.suspend()
    platform.forget_local_snapshots()
    assert box.run("cat note; uname -n").stdout == expected


@pytest.mark.slow
def test_stored_bytes_count_against_the_quota_and_a_suspended_sandbox_against_no_other(platform):
    tenant = platform.new_tenant("thrifty", max_sandboxes=1, max_stored_mib=1)

    def usage():
        found = tenant.get_organisation("thrifty")
        return found.used_sandboxes, found.used_stored_bytes

    with Sandbox.create(client=tenant) as first:
        first.run("head -c 2M /dev/urandom >data")
        first.suspend()
        assert usage() == (0, stored_bytes(platform, first))
        with Sandbox.create(client=tenant) as second:
            with pytest.raises(RateLimitError, match="1 MiB of storage"):
                second.suspend()
            with pytest.raises(RateLimitError, match="1 sandboxes"):
                first.resume()
            assert (first.refresh().state, second.refresh().state) == ("suspended", "running")
        first.resume()
        first.suspend()  # What it replaces does not count.
    assert usage() == (0, 0)
