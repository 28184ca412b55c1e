"""`kill -9` of each program at each step of each operation.

A step is held open from outside: by stopping the workers, by holding the object store's gate, or
by a trigger that waits for a lock. A quick run takes one victim for each step.
"""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import product

import psutil
import pytest

from fireyard import FireyardError, Sandbox, State
from harness.waiting import eventually

OPERATIONS = ("create", "suspend", "resume", "fork")
STEPS = ("recorded", "transferring", "committing", "releasing")
# The steps of storing one object, and of collecting it, as the changes that control makes.
STORAGE_STEPS = {
    "granting": "INSERT ON storage_grants FOR EACH ROW WHEN (NEW.may_write)",
    "opening": "UPDATE OF parent_id ON stored_objects FOR EACH ROW WHEN (NEW.prefix IS NOT NULL)",
    "publishing": "UPDATE OF manifest ON stored_objects FOR EACH ROW",
    "marking": "UPDATE OF sha256 ON snapshots FOR EACH ROW",
}
COLLECTING_STEPS = {
    "forgetting": "DELETE ON stored_objects FOR EACH ROW",
    "deleting": "DELETE ON packs FOR EACH ROW",
}
VICTIMS = ("worker", "control", "vmm", "gateway")
QUICK_CASES = {
    ("create", "committing", "vmm"),
    ("suspend", "transferring", "vmm"),
    ("suspend", "releasing", "control"),
    ("resume", "committing", "worker"),
}
WORKERS = ("worker-1", "worker-2")


def is_possible(operation, step, victim):
    if step == "releasing":
        return operation == "suspend" and victim != "vmm"
    return victim != "vmm" or step == "committing" or operation in ("suspend", "fork")


def cases():
    for case in product(OPERATIONS, STEPS, VICTIMS):
        if is_possible(*case):
            yield pytest.param(*case, marks=[] if case in QUICK_CASES else pytest.mark.slow)


@contextmanager
def workers_stopped(platform):
    processes = [platform.process(name) for name in WORKERS]
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield lambda: platform.sql("SELECT id FROM sandboxes WHERE operation IS NOT NULL")
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)


@contextmanager
def transfers_held(bucket):
    with bucket.gate("held"):
        yield lambda: bucket.held


def commit_held(platform, operation):
    change = f"UPDATE OF operation ON sandboxes FOR EACH ROW WHEN (OLD.operation = '{operation}')"
    return change_held(platform, change)


@contextmanager
def change_held(platform, change):
    platform.sql(
        f"""DROP FUNCTION IF EXISTS wait_for_test CASCADE;
        CREATE FUNCTION wait_for_test() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN coalesce(NEW, OLD); END';
        CREATE TRIGGER held BEFORE {change} EXECUTE FUNCTION wait_for_test()"""
    )
    locks = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND granted = {}"
    with subprocess.Popen(
        platform.psql, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as holder:
        holder.stdin.write(b"SELECT pg_advisory_lock(1);\n")
        holder.stdin.flush()
        eventually(lambda: platform.sql(locks.format("true")))
        yield lambda: platform.sql(locks.format("false"))


@pytest.mark.parametrize(("operation", "step", "victim"), list(cases()))
def test_an_operation_survives_a_crash(platform, bucket, box, operation, step, victim):
    if operation == "resume":
        box.suspend()
    act = {
        "create": lambda: [platform.create(checkpoint="anchor")],
        "suspend": lambda: box.suspend() and [],
        "resume": lambda: box.resume() and [],
        "fork": lambda: box.fork(2),
    }[operation]
    held = {
        "recorded": lambda: workers_stopped(platform),
        "transferring": lambda: transfers_held(bucket),
        "committing": lambda: commit_held(platform, "create" if operation == "fork" else operation),
        "releasing": lambda: commit_held(platform, "release"),
    }[step]
    platform.forget_local_snapshots()

    # A fork goes through the object store only if its children must go to another host.
    full = [box.info.host] if (operation, step) == ("fork", "transferring") else []
    with ThreadPoolExecutor() as threads, platform.full(*full):
        with held() as has_arrived:
            outcome = threads.submit(act)
            eventually(has_arrived)
            killed = kill(
                platform,
                victim,
                box,
                is_new=step == "committing" and operation in ("create", "fork"),
            )
        refusal = outcome.exception()

    eventually(lambda: not platform.sql("SELECT id FROM sandboxes WHERE operation IS NOT NULL"))
    if refusal:
        assert (isinstance(refusal, FireyardError), killed) == (True, box.id), refusal
    made = [] if refusal else outcome.result()
    listed = {info.id for info in platform.client.list_sandboxes()}
    assert listed == {box.id, *(new.id for new in made)}, "each was made once, or not at all"
    for sandbox in (box, *made):
        is_suspended = sandbox.refresh().state == State.SUSPENDED
        assert is_suspended == (operation == "suspend" and not refusal)
        expected = "anchor" if operation == "create" and sandbox is not box else "latest"
        if sandbox.id == killed and not is_suspended:
            eventually(lambda dead=sandbox: dead.refresh().state == State.FAILED)
            if not sandbox.info.saved_at:
                assert sandbox is not box
                continue
            # It goes back to its last durable point, which is the latest if this made one.
            sandbox.resume(recover=True)
            expected = "latest" if operation == "resume" or full else "anchor"
        assert_whole(platform, sandbox, expected)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "control"])
@pytest.mark.parametrize(
    ("operation", "step"),
    [
        *(("suspend", step) for step in STORAGE_STEPS),
        *(("background save", step) for step in ("transferring", "publishing")),
        *(("move", step) for step in ("transferring", "publishing")),
    ],
)
def test_a_save_survives_a_crash(platform, bucket, box, operation, step, victim):
    home, anchor = box.info.host, platform.last_save_of(box)
    act = {
        "suspend": box.suspend,
        "background save": lambda: box.update(checkpoint_every=1),
        "move": lambda: platform.client.fleet.drain(home),
    }[operation]
    held = change_held(platform, STORAGE_STEPS[step]) if step in STORAGE_STEPS else None

    with ThreadPoolExecutor() as threads:
        with held or transfers_held(bucket) as has_arrived:
            outcome = threads.submit(act)
            eventually(has_arrived)
            kill(platform, victim, box, is_new=False)
        outcome.result()

    eventually(lambda: platform.last_save_of(box) != anchor)
    box.update(checkpoint_every=None)
    if operation == "move":
        eventually(lambda: platform.client.fleet.host(home).status == "cordoned")
        platform.client.fleet.uncordon(home)
        assert_whole(platform, box, "latest")
    if operation != "suspend":
        platform.vmm_of(box.id).kill()
        eventually(lambda: box.refresh().state == State.FAILED)
    platform.forget_local_snapshots()
    box.resume(recover=True)
    assert_whole(platform, box, "latest")


@pytest.mark.slow
@pytest.mark.parametrize("step", COLLECTING_STEPS)
def test_a_collection_survives_a_crash(platform, box, step):
    first = box.checkpoint()
    box.suspend()

    with change_held(platform, COLLECTING_STEPS[step]) as has_arrived:
        platform.client.delete_checkpoint(first.id)
        eventually(has_arrived)
        platform.kill("control")

    platform.forget_local_snapshots()
    assert_whole(platform, box, "latest")
    assert platform.client.verify_storage().damage == []


def kill(platform, victim, box, is_new):
    """Returns the id of the sandbox whose VMM it was, if it was one."""
    if victim == "vmm":
        newest = next(platform.client.list_sandboxes())
        sandbox_id = newest.id if is_new else box.id
        platform.vmm_of(sandbox_id).kill()
        return sandbox_id
    for name in ["control"] if victim == "control" else [f"{victim}-1", f"{victim}-2"]:
        platform.kill(name)
    return None


def assert_whole(platform, sandbox: Sandbox, note):
    assert sandbox.run("cat /dev/shm/note; uname -n").stdout.split() == [note, sandbox.id]
    eventually(lambda: "mode `none`" in sandbox.run("curl -s http://a.invalid").stdout)
    places = list(platform.data_dir.glob(f"volume/*/vms/*/{sandbox.id}/record.json"))
    assert sum('"status":"running"' in place.read_text() for place in places) == 1
