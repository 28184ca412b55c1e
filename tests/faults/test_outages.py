"""What the platform stands on fails: the object store, the disk, a host, the database."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import permutations

import pytest

from fireyard import Client, ConflictError, FireyardError, Sandbox, State, UnavailableError
from fireyard.worker.vmm.vm import STATE_FILE
from harness.platform import is_alive
from harness.waiting import eventually


def note_of(box):
    return box.run("cat /dev/shm/note").stdout.strip()


def impatient(platform, box):
    return Sandbox.connect(box.id, client=Client(platform.url, platform.api_key, retry_seconds=0))


def manifest_of(platform, box):
    query = "SELECT manifest FROM stored_objects WHERE id = '{}'"
    return platform.sql(query.format(platform.last_save_of(box)))


@pytest.mark.slow
def test_a_resume_prefers_the_host_with_a_copy_and_works_on_any(platform, bucket, box):
    home = box.info.host
    with platform.full(home):
        others = [platform.create(), platform.create()]  # The other host is now the fuller.
    box.suspend()
    with bucket.gate("shut"):
        assert box.resume().host == home

    box.suspend()
    with platform.full(home):
        assert box.resume().host == others[0].info.host != home
        children = box.fork(1)
    with platform.full(box.info.host):
        children += box.fork(1)

    assert [note_of(sandbox) for sandbox in (box, *children)] == ["latest"] * 3
    assert children[1].info.host == home


@pytest.mark.slow
def test_with_the_object_store_down_a_suspend_fails_and_the_sandbox_runs_on(platform, bucket, box):
    events = box.stream("echo one; until [ -e go ]; do sleep 0.2; done; echo two")
    next(events)
    with bucket.gate("shut"):
        for save in (impatient(platform, box).suspend, impatient(platform, box).checkpoint):
            with pytest.raises(UnavailableError, match="object store failed"):
                save()
        assert box.refresh().state == State.RUNNING
        box.run("touch go")
    assert "".join(getattr(event, "text", "") for event in events) == "one\ntwo\n"

    box.suspend()
    platform.forget_local_snapshots()
    with bucket.gate("shut"), pytest.raises(UnavailableError, match="object store failed"):
        impatient(platform, box).resume()
    assert (box.refresh().state, note_of(box)) == (State.SUSPENDED, "latest")


@pytest.mark.parametrize("kind", ["pack", pytest.param("manifest", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_damaged_object_is_an_error_and_never_an_older_state(platform, bucket, box, kind):
    anchor, inherited = manifest_of(platform, box), platform.packs_of(platform.last_save_of(box))
    box.suspend()
    key = manifest_of(platform, box)
    if kind == "pack":
        key = min(platform.packs_of(platform.last_save_of(box)) - inherited - {key})
    good, middle = bucket.read(key), len(bucket.read(key)) // 2
    platform.forget_local_snapshots()

    altered = good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]
    for content in (good[:middle], good[:-1], altered, b"", bucket.read(anchor), None):
        bucket.write(key, content)
        with pytest.raises(ConflictError, match=f"{key} cannot be used"):
            box.resume()
        assert box.refresh().state == State.SUSPENDED

    report = platform.cli("storage", "verify", "--quick", check=False)
    assert (report.returncode, report.stdout.splitlines()[:2]) == (
        1,
        [f"{key}: it is missing", f"  sandboxes: {box.id}"],
    )
    bucket.write(key, good)
    assert platform.cli("storage", "verify").stdout.endswith(": 0 damaged.\n")
    assert note_of(box) == "latest"


def test_a_rollback_to_a_damaged_checkpoint_costs_nothing(platform, bucket, box):
    box.checkpoint("damaged")
    bucket.write(manifest_of(platform, box), b"nonsense")
    platform.forget_local_snapshots()
    box.run("echo present >/dev/shm/note")

    with pytest.raises(ConflictError, match="cannot be used"):
        box.rollback("damaged")

    assert note_of(box) == "present"


def test_on_a_full_disk_a_suspend_fails_and_the_sandbox_runs_on(platform, box):
    with platform.create(checkpoint="anchor") as stored:
        stored.suspend()
        filler = platform.data_dir / "volume/filler"
        try:
            with filler.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).free - (300 << 20))
            os.sync()
            with pytest.raises(UnavailableError, match="MiB free"):
                impatient(platform, box).suspend()
            with pytest.raises(UnavailableError, match="lacks free disk"):
                impatient(platform, stored).resume()
            assert (box.refresh().state, note_of(box)) == (State.RUNNING, "latest")
        finally:
            filler.unlink()
            os.sync()

        assert (box.suspend().state, note_of(stored)) == (State.SUSPENDED, "anchor")


@pytest.mark.slow
def test_a_host_that_is_cut_off_is_said_to_be_lost_and_comes_back_whole(platform, box):
    with pytest.raises(ConflictError, match="still reporting"):
        platform.client.fence_host(box.info.host)

    with ThreadPoolExecutor() as threads, platform.cut_off(box.info.host):
        suspended = threads.submit(box.suspend)
        eventually(
            lambda: "is lost" in (Sandbox.connect(box.id, client=platform.client).info.reason or "")
        )
        assert platform.create().info.host != box.info.host

    assert suspended.result().state == State.SUSPENDED
    assert (note_of(box), box.refresh().reason) == ("latest", None)


@pytest.mark.slow
def test_once_fenced_its_sandboxes_go_back_to_their_last_durable_point_if_asked(platform, box):
    host, vmm = box.info.host, platform.vmm_of(box.id)
    unsaved = platform.create()
    assert unsaved.info.host == host
    with platform.cut_off(host):
        eventually(lambda: box.refresh().reason)
        assert box.resume(recover=True).host == host, "it may still run, and must not run twice"

        fenced = platform.cli("fleet", "fence", host).stdout

        assert fenced.split()[:4] == ["recoverable", box.id, "never_saved", unsaved.id]
        with pytest.raises(ConflictError, match=r"was lost\. Run `[^`]* --recover`"):
            box.run("true")
        with pytest.raises(ConflictError, match="never saved"):
            unsaved.resume(recover=True)
        assert box.resume(recover=True).host != host
        assert note_of(box) == "anchor"

    eventually(lambda: not is_alive(vmm) and not platform.traces_of(unsaved.id))
    assert note_of(box) == "anchor"


@pytest.mark.slow
def test_a_suspend_outlasts_a_restart_of_postgresql(platform, bucket, box):
    with ThreadPoolExecutor() as threads:
        with bucket.gate("held"):
            suspended = threads.submit(box.suspend)
            eventually(lambda: bucket.held)
            platform.kill("postgres")
        assert suspended.result().state == State.SUSPENDED

    assert note_of(box) == "latest"


@pytest.mark.slow
def test_a_database_from_an_older_backup_removes_nothing_newer(platform, bucket, box):
    def back_up():
        return subprocess.check_output(["pg_dump", *platform.psql[1:5], "--clean", "--if-exists"])

    def restore(backup):
        with platform.without("control"):
            options = ["--single-transaction", "-v", "ON_ERROR_STOP=1"]
            subprocess.run(
                [*platform.psql, *options], input=backup, check=True, capture_output=True
            )

    paused = platform.create(checkpoint="anchor")
    older = back_up()
    paused.pause()
    box.suspend()
    with platform.full(paused.info.host):
        box.run("echo moved >/dev/shm/note")
    newborn, stored = platform.create(), platform.create()
    stored.suspend()
    newer, objects = back_up(), platform.packs_of(platform.last_save_of(stored))
    vmms = [platform.vmm_of(sandbox.id) for sandbox in (box, paused, newborn)]

    restore(older)

    eventually(
        lambda: (
            [vm for host in platform.client.list_hosts() for vm in host.unknown_vms] == [newborn.id]
        )
    )
    eventually(lambda: box.refresh().state == State.RUNNING and box.info.host != paused.info.host)
    assert (note_of(box), note_of(paused)) == ("moved", "anchor")
    time.sleep(4)  # Twice as long as an unused object is kept here.
    assert bucket.list() >= objects
    assert all(map(is_alive, vmms))
    restore(newer)
    assert stored.run("true").exit_code == 0


@pytest.mark.slow
def test_what_a_backup_may_refer_to_is_kept_until_that_backup_is_too_old(platform, bucket, box):
    box.suspend()
    key = manifest_of(platform, box)
    later = f"UPDATE stored_objects SET unused_since = now() + '{{}}' WHERE manifest = '{key}'"
    platform.sql(
        f"""UPDATE sandboxes SET snapshot_id = NULL, state = 'deleted' WHERE id = '{box.id}';
        {later.format("1 hour")}"""
    )

    time.sleep(4)
    assert key in bucket.list()

    platform.sql(later.format("0"))
    eventually(lambda: key not in bucket.list())


@pytest.mark.parametrize("with_delete", [pytest.param(False, marks=pytest.mark.slow), True])
def test_concurrent_requests_leave_one_sandbox_in_one_state(platform, box, with_delete):
    def perform(actions):
        for action in actions:
            getattr(Sandbox.connect(box.id, client=platform.client), action)()

    with ThreadPoolExecutor(8) as threads:
        # Some threads resume after their own suspend, so a new VM starts in any interleaving.
        orders = permutations(("suspend", "resume", "pause"))
        outcomes = [threads.submit(perform, actions) for actions in orders]
        if with_delete:
            eventually(
                lambda: platform.sql(
                    f"SELECT id FROM sandboxes WHERE id = '{box.id}' AND generation > 1"
                )
            )
            box.delete()
    errors = [error for outcome in outcomes if (error := outcome.exception())]

    if with_delete:
        assert all(
            isinstance(e, FireyardError) and e.code == "sandbox_not_found" for e in errors
        ), errors
    else:
        assert (errors, note_of(box)) == ([], "latest")
        assert len(list(platform.data_dir.glob(f"volume/*/vms/*/{box.id}"))) == 1


@pytest.mark.slow
def test_a_backups_age_is_not_taken_for_idleness(platform, box):
    box.update(idle={"delete_after": 600}, lifetime=600)
    with platform.without("control"):
        platform.sql(
            """UPDATE continuity SET ticked_at = ticked_at - interval '1 day';
            UPDATE sandboxes SET active_at = active_at - interval '1 day',
                expires_at = expires_at - interval '1 day'"""
        )
    eventually(lambda: platform.sql("SELECT 1 FROM continuity WHERE now() - ticked_at < '1 h'"))
    time.sleep(2)
    assert box.refresh().state == State.RUNNING

    platform.sql("UPDATE continuity SET gap_ended_at = now() - interval '2 h'")
    eventually(lambda: not platform.traces_of(box.id))


def test_a_resume_leaves_a_host_that_cannot_load_its_copy(platform, box):
    home = box.info.host
    box.suspend()
    (state,) = platform.data_dir.glob(
        f"volume/*/snapshots/v1/{platform.last_save_of(box)}/{STATE_FILE}"
    )
    state.write_bytes(b"nonsense")

    assert (box.resume().host != home, note_of(box)) == (True, "latest")


@pytest.mark.slow
def test_killing_a_host_loses_only_the_steps_that_were_not_stored(platform, bucket):
    def statuses():
        return [step.status for step in box.history.list()]

    box = platform.create(history=True)
    host = box.info.host
    box.run("echo one >/dev/shm/note")
    eventually(lambda: statuses() == ["stored", "stored"])
    with bucket.gate("shut"):
        box.run("echo two >/dev/shm/note")
        assert statuses() == ["stored", "stored", "uploading"]
        stopped = ExitStack()
        stopped.enter_context(platform.without(host))
    with stopped:
        platform.vmm_of(box.id).kill()
        eventually(lambda: box.refresh().reason)
        platform.client.fence_host(host)

        assert statuses() == ["stored", "stored", "lost"]
        (fork,) = box.fork(step=1, history=False)
        assert (fork.info.host != host, note_of(fork)) == (True, "one")
        assert [it.path for it in box.history.diff()] == []
    box.history.delete()
