"""The idle policy. Time passes by moving a sandbox's last activity into the past."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from fireyard import ConflictError, NotFoundError, State
from harness.waiting import PATIENCE_SECONDS, eventually

HOUR = 3600


def idle_for(platform, box, seconds):
    platform.sql(
        f"UPDATE sandboxes SET active_at = now() - interval '{seconds} s' WHERE id = '{box.id}'"
    )


def becomes(box, state):
    eventually(lambda: box.refresh().state == state)


def stays_running(box, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert box.refresh().state == State.RUNNING
        time.sleep(0.2)


@pytest.mark.slow
def test_after_six_hours_a_sandbox_is_suspended_unless_it_is_computing(platform, box):
    with platform.create() as busy:
        box.start("sleep 99999")
        busy.start("while :; do :; done")
        idle_for(platform, box, 6 * HOUR)
        idle_for(platform, busy, 6 * HOUR)
        long_ago = busy.refresh().active_at

        becomes(box, State.SUSPENDED)
        eventually(lambda: busy.refresh().active_at > long_ago)

        assert busy.info.state == State.RUNNING
    platform.cli("sandbox", "list")
    list(box.egress()), list(box.ports.list()), box.update(metadata={"a": "b"})
    assert box.refresh().state == State.SUSPENDED
    assert box.run("pgrep -x sleep").exit_code == 0


@pytest.mark.slow
def test_the_stages_follow_each_other(platform):
    stages = ("--pause-after", "1h", "--suspend-after", "never", "--delete-after", "3d")
    with platform.create() as box:
        platform.cli("sandbox", "update", box.id, *stages)
        idle_for(platform, box, 24 * HOUR)
        becomes(box, State.PAUSED)

        platform.cli("sandbox", "update", box.id, "--suspend-after", "120m")
        becomes(box, State.SUSPENDED)
        assert box.info.idle.pause_after == HOUR

        idle_for(platform, box, 72 * HOUR)
        eventually(
            lambda: platform.sql(f"SELECT state FROM sandboxes WHERE id = '{box.id}'") == "deleted"
        )


def test_file_calls_and_port_traffic_wake_it_unless_it_is_told_not_to(platform, box):
    box.start("/.fireyard/busybox httpd -f -p 8000")
    headers = box.ports.expose(8000).headers

    def fetch():
        return httpx.get(platform.url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False)

    eventually(lambda: fetch().status_code == 404)
    for fall_asleep, use in ((box.pause, lambda: box.files.stat("/")), (box.suspend, fetch)):
        fall_asleep()
        use()
        assert box.refresh().state == State.RUNNING

    box.update(idle={"wake": False})
    box.pause()
    with pytest.raises(ConflictError, match="is paused, and is set not to wake"):
        box.run("true")
    assert (fetch().json()["code"], box.refresh().state) == ("sandbox_asleep", State.PAUSED)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["attached", "keep_awake"])
def test_it_is_not_idle_while_a_client_is_attached_or_a_command_keeps_it_awake(platform, box, how):
    command = (
        box.start("sleep 9999 & exit", keep_awake=True)
        if how == "keep_awake"
        else box.start("sleep 9999")
    )
    events = command.events()
    next(events) if how == "attached" else command.wait()
    # It takes this long to be seen as idle, and activity is noted five times as often.
    box.update(idle={"pause_after": 4})

    stays_running(box, 6)

    command.kill()
    events.close()
    becomes(box, State.PAUSED)


def test_a_lifetime_ends_even_a_busy_sandbox(platform):
    box = platform.create(lifetime=HOUR)
    assert (box.info.expires_at - box.info.created_at).total_seconds() == HOUR
    assert box.update(lifetime=None).expires_at is None
    events = box.stream("sleep 9999")
    next(events)

    box.update(lifetime=1)

    with pytest.raises(NotFoundError, match="was deleted"):
        list(events)
    eventually(lambda: not platform.traces_of(box.id))


@pytest.mark.slow
def test_periodic_checkpoints_bound_what_a_dead_vm_loses(platform):
    with platform.create(checkpoint_every=1) as box:
        written_at = float(box.run("echo saved >/dev/shm/note; date +%s.%N").stdout)
        eventually(lambda: (saved := box.refresh().saved_at) and saved.timestamp() > written_at + 1)
        box.update(checkpoint_every=None)
        assert [found.name for found in platform.client.list_checkpoints(sandbox=box.id)] == [
            "periodic"
        ]

        platform.vmm_of(box.id).kill()

        becomes(box, State.FAILED)
        for unasked in (box.resume, lambda: box.run("true")):
            with pytest.raises(ConflictError, match="--recover` to go back to"):
                unasked()
        box.resume(recover=True)
        assert box.run("cat /dev/shm/note").stdout == "saved\n"
    assert list(platform.client.list_checkpoints(sandbox=box.id)) == []


def test_a_call_that_races_a_delete_is_told_so(platform):
    box = platform.create()
    box.suspend()
    idle_for(platform, box, HOUR)  # So that the call must note its activity, and wait for the row.
    deletion = f"""BEGIN; UPDATE sandboxes SET state = 'deleted', snapshot_id = NULL
        WHERE id = '{box.id}'; SELECT pg_sleep(2); COMMIT"""
    with ThreadPoolExecutor() as threads:
        threads.submit(platform.sql, deletion)
        time.sleep(0.7)
        with pytest.raises(NotFoundError, match="was deleted"):
            box.run("true")


@pytest.mark.slow
def test_a_background_save_uploads_nothing_until_a_process_has_run(platform):
    with platform.create(checkpoint_every=1) as box:
        box.start("sleep 9999 & mkfifo fifo; read line <fifo; echo $line >/dev/shm/note")
        box.start("sleep 25; echo woken >fifo")

        def is_saved_and_unchanged():
            query = "SELECT id FROM snapshots WHERE current_at > created_at + '2 s' AND id = '{}'"
            return platform.sql(query.format(platform.last_save_of(box)))

        first = eventually(is_saved_and_unchanged)
        eventually(lambda: is_saved_and_unchanged() not in ("", first))
        platform.vmm_of(box.id).kill()
        becomes(box, State.FAILED)

        box.resume(recover=True)
        assert box.run("cat /dev/shm/note").stdout == "woken\n"
