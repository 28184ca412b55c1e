import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from fireyard import (
    ConflictError,
    GuestError,
    InvalidRequestError,
    NotFoundError,
    Output,
    RateLimitError,
    Sandbox,
    State,
)
from harness.http import assert_problem
from harness.waiting import eventually

IDENTITY = "uname -n; cat /etc/machine-id /proc/sys/kernel/random/uuid"


def test_children_have_the_parents_state_share_its_pages_and_are_each_their_own(platform):
    settings = {"env": {"A": "1"}, "metadata": {"b": "2"}, "network": {"allow": ["a.invalid"]}}
    with platform.create(**settings) as parent, ExitStack() as stack:
        parent.run("echo disk >note; echo memory >/dev/shm/note")
        reader = parent.start("read -r word; echo $word", stdin=True)

        children = [stack.enter_context(child) for child in parent.fork(2)]

        family = [parent, *children]
        for member in family:
            member.command(reader.id).write(f"{member.id}\n")
            assert member.command(reader.id).wait().stdout == f"{member.id}\n"
            assert member.run("cat note /dev/shm/note; echo $A").stdout.split() == [
                "disk",
                "memory",
                "1",
            ]
            member.run("echo changed | tee note /dev/shm/note; sync")
        assert len({word for member in family for word in member.run(IDENTITY).stdout.split()}) == 9
        assert [child.info.parent for child in children] == [parent.id] * 2
        assert {(str(m.info.network), str(m.info.metadata)) for m in family} == {
            (str(parent.info.network), "{'b': '2'}")
        }

        vmms = [platform.vmm_of(member.id).pid for member in family]
        assert len({Path(f"/proc/{pid}/ns/net").stat().st_ino for pid in vmms}) == 3
        first, second = (platform.traces_of(child.id)[-1] / "root/memory" for child in children)
        assert first.samefile(second)
        children[0].update(network={"mode": "none"})
        said = [child.run("curl -s http://b.invalid").stdout for child in children]
        assert ["mode `none`" in text for text in said] == [True, False]
        assert "no entry" in said[1]

        parent.delete()
        children[1].suspend()
        platform.forget_local_snapshots()
        assert children[1].run("cat /dev/shm/note").stdout == "changed\n"


def test_a_reader_gets_each_line_once_through_a_fork_and_a_checkpoint(platform, box):
    lines = 300_000
    events = box.stream(f"seq {lines}")
    command_id = next(events).id
    text = next(events).text

    with box.fork()[0] as child:
        platform.client.delete_checkpoint(box.checkpoint().id)

        # With its parent's reader it would be held back, as the parent's own copy still is.
        eventually(lambda: child.command(command_id).info().exit)
    text += "".join(event.text for event in events if isinstance(event, Output))
    assert text.split() == [str(number) for number in range(1, lines + 1)]


def test_a_fork_makes_all_its_children_or_none_and_only_once(platform):
    tenant = platform.new_tenant("forking", max_sandboxes=3)
    with Sandbox.create(client=tenant) as parent, platform.http(tenant.key) as api:
        with pytest.raises(RateLimitError, match="3 sandboxes"):
            parent.fork(3)
        assert [info.id for info in tenant.list_sandboxes()] == [parent.id]
        parent.pause()

        def fork(count):
            key = {"Idempotency-Key": "once"}
            return api.post(f"/v1/sandboxes/{parent.id}/fork", json={"count": count}, headers=key)

        with ThreadPoolExecutor() as threads:
            replies = list(threads.map(fork, [2] * 4))

        made = {tuple((c["id"], c["state"]) for c in reply.json()["items"]) for reply in replies}
        assert [[state for _, state in children] for children in made] == [["running"] * 2]
        assert_problem(fork(1), 409, "idempotency_key_reused")
        assert_problem(fork(101), 400, "invalid_request", "count")
        assert parent.refresh().state == State.PAUSED
        for child_id, _ in made.pop():
            api.delete(f"/v1/sandboxes/{child_id}")


@pytest.mark.slow
def test_a_checkpoint_outlives_its_sandbox_and_starts_others(platform):
    with platform.create(env={"A": "kept"}) as box:
        box.run("echo disk >note; echo memory >/dev/shm/note")
        made = platform.cli("sandbox", "checkpoint", box.id, "prepared").stdout.strip()
        with pytest.raises(ConflictError, match="already has a checkpoint"):
            box.checkpoint("prepared")
    platform.forget_local_snapshots()

    (listed,) = json.loads(platform.cli("checkpoint", "list", "--sandbox", box.id, "--json").stdout)
    assert (listed["id"], listed["name"], listed["stored_bytes"] > 0) == (made, "prepared", True)
    with pytest.raises(InvalidRequestError, match="memory_mib: the checkpoint has 512"):
        platform.create(checkpoint="prepared", memory_mib=1024)
    with pytest.raises(NotFoundError):
        Sandbox.create(checkpoint=made, client=platform.new_tenant("prying"))
    with platform.create(checkpoint="prepared") as new:
        platform.cli("checkpoint", "delete", "prepared")
        new.suspend()
        platform.forget_local_snapshots()

        assert new.run("cat note /dev/shm/note; echo $A; uname -n").stdout.split() == [
            "disk",
            "memory",
            "kept",
            new.id,
        ]
    assert list(platform.client.list_checkpoints(sandbox=box.id)) == []


def test_a_rollback_keeps_the_sandboxs_identity_and_happens_once(platform, api, box):
    identity = box.run(IDENTITY).stdout.split()[:2]
    box.run("echo first | tee note >/dev/shm/note")
    first = box.checkpoint("first")
    box.run("echo second | tee note >/dev/shm/note")
    box.suspend()
    second = box.checkpoint()
    events = box.stream("sleep 9999")
    next(events)

    def roll_back():
        path, key = f"/v1/sandboxes/{box.id}/rollback", {"Idempotency-Key": "once"}
        return api.post(path, json={"checkpoint": "first"}, headers=key).json()["state"]

    assert roll_back() == "running"

    with pytest.raises(GuestError, match="went back to an earlier state"):
        list(events)
    assert box.run("cat note /dev/shm/note; echo new >note; pgrep sleep").stdout == "first\n" * 2
    assert box.run(IDENTITY).stdout.split()[:2] == identity
    assert (roll_back(), box.run("cat note").stdout) == ("running", "new\n")
    platform.cli("sandbox", "rollback", box.id, second.id)
    assert box.run("cat note /dev/shm/note").stdout == "second\n" * 2
    for checkpoint in (first, second):
        platform.client.delete_checkpoint(checkpoint.id)
