"""Seeded walks through the lifecycle, on real VMs and PostgreSQL, beside a model of both."""

from dataclasses import dataclass, replace

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from harness.waiting import eventually

indexes = st.integers(0, 5)


@dataclass(frozen=True)
class Expected:
    state: str
    note: str
    saved_note: str | None


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, platform):
        super().__init__()
        self.platform = platform
        self.boxes, self.checkpoints, self.writes = {}, {}, 0

    def choose(self, index, *states):
        fitting = [box for box, model in self.boxes.items() if not states or model.state in states]
        return fitting[index % len(fitting)] if fitting else None

    def expect(self, box, **changes):
        self.boxes[box] = replace(self.boxes[box], **changes)

    @initialize()
    def create(self):
        self.boxes[self.platform.create(checkpoint="anchor")] = Expected(
            "running", "anchor", "anchor"
        )

    @rule(index=indexes)
    def use(self, index):
        if box := self.choose(index, "running", "paused", "suspended"):
            self.writes += 1
            read = box.run(f"cat /dev/shm/note; echo {self.writes} >/dev/shm/note").stdout
            assert read.strip() == self.boxes[box].note
            self.expect(box, state="running", note=str(self.writes))

    @rule(index=indexes)
    def pause(self, index):
        if box := self.choose(index, "running", "paused"):
            box.pause()
            self.expect(box, state="paused")

    @rule(index=indexes, forget=st.booleans())
    def suspend(self, index, forget):
        if box := self.choose(index, "running", "paused", "suspended"):
            box.suspend()
            if forget:
                self.platform.forget_local_snapshots()
            self.expect(box, state="suspended", saved_note=self.boxes[box].note)

    @rule(index=indexes)
    def resume(self, index):
        box = self.choose(index)
        model = self.boxes[box]
        if model.state != "failed" or model.saved_note:
            box.resume(recover=True)
            note = model.saved_note if model.state == "failed" else model.note
            self.expect(box, state="running", note=note)

    @precondition(lambda self: len(self.boxes) < 3)
    @rule(index=indexes)
    def fork(self, index):
        if box := self.choose(index, "running", "paused", "suspended"):
            model = self.boxes[box]
            saved_note = model.note if model.state == "suspended" else None
            self.boxes[box.fork()[0]] = Expected("running", model.note, saved_note)

    @rule(index=indexes)
    def checkpoint(self, index):
        if box := self.choose(index, "running", "paused", "suspended"):
            self.checkpoints[box.checkpoint().id] = self.boxes[box].note
            self.expect(box, saved_note=self.boxes[box].note)

    @precondition(lambda self: self.checkpoints)
    @rule(index=indexes, which=indexes, then_delete=st.booleans())
    def roll_back(self, index, which, then_delete):
        box, checkpoint = self.choose(index), list(self.checkpoints)[which % len(self.checkpoints)]
        box.rollback(checkpoint)
        note = self.checkpoints[checkpoint]
        self.expect(box, state="running", note=note, saved_note=note)
        if then_delete:
            self.platform.client.delete_checkpoint(checkpoint)
            del self.checkpoints[checkpoint]

    @rule(index=indexes)
    def crash(self, index):
        if box := self.choose(index, "running", "paused"):
            self.platform.vmm_of(box.id).kill()
            eventually(lambda: box.refresh().state == "failed")
            self.expect(box, state="failed")

    @precondition(lambda self: len(self.boxes) > 1)
    @rule(index=indexes)
    def delete(self, index):
        (box := self.choose(index)).delete()
        del self.boxes[box]

    @invariant()
    def the_platform_agrees(self):
        listed = {s.id: (s.state, bool(s.saved_at)) for s in self.platform.client.list_sandboxes()}
        assert listed == {box.id: (m.state, bool(m.saved_note)) for box, m in self.boxes.items()}
        resident = sum(model.state in ("running", "paused") for model in self.boxes.values())
        assert self.platform.client.get_organisation("default").used_sandboxes == resident
        assert not self.platform.sql(
            """SELECT id FROM snapshots WHERE (discarded_at IS NULL) <> (holders > 0) OR holders <>
            (SELECT count(*) FROM sandboxes
                WHERE snapshots.id IN (snapshot_id, pending_snapshot_id))
            + (SELECT count(*) FROM checkpoints WHERE snapshot_id = snapshots.id)"""
        )

    def teardown(self):
        for index in range(len(self.boxes)):
            self.use(index)
        for box in self.boxes:
            box.delete()


@pytest.mark.slow
@pytest.mark.parametrize("walks", [4, 25])
def test_any_walk_through_the_lifecycle_keeps_what_it_should(platform, walks):
    run_state_machine_as_test(
        lambda: Lifecycle(platform),
        settings=settings(max_examples=walks, stateful_step_count=25, phases=[Phase.generate]),
    )


@pytest.mark.slow
def test_one_walk_takes_every_step(platform):
    """Hypothesis leaves some rules out of each walk, and may leave one out of all of a few."""
    walk = Lifecycle(platform)
    walk.create()
    for step, *arguments in [
        (walk.use, 0),
        (walk.pause, 0),
        (walk.checkpoint, 0),
        (walk.fork, 0),
        (walk.use, 1),
        (walk.suspend, 1, True),
        (walk.crash, 0),
        (walk.resume, 0),
        (walk.roll_back, 1, 0, True),
        (walk.delete, 0),
    ]:
        step(*arguments)
        walk.the_platform_agrees()
    assert list(walk.boxes.values()) == [Expected("running", "1", "1")]
    walk.teardown()
