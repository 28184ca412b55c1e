"""The sandbox state machine: the states, the operations, and how each is run and undone.

A sandbox's row has a `state`, and at most one recorded `operation`. A request records the operation
in one guarded SQL statement. Any replica can then run it, so a crash loses nothing.

- If the step succeeds, it clears the operation or records the next operation.
- If the worker returns an error, the operation is undone.
- If the worker does not answer, the operation stays recorded and is retried, because the worker may
  have done the work. A create is the exception: the sandbox has no data yet, so it is undone.

Three events interrupt any operation: a delete records `delete`, a dead VM records `stop`, and
fencing a host fails its sandboxes. The SQL is in `store/lifecycle/transitions.py`.
"""

from dataclasses import dataclass

from fireyard.control.sandboxes.steps import launch, move, pause, release, save, undo
from fireyard.control.sandboxes.steps.context import Step
from fireyard.model.sandboxes import State
from fireyard.store.lifecycle.sandbox_rows import Operation

STATES: dict[State, str] = {
    State.CREATING: "A host is starting the VM.",
    State.RUNNING: "The VM runs.",
    State.PAUSED: "The VM's CPUs are stopped. Its memory stays on the host.",
    State.SUSPENDED: "Memory and disk are in the object store. There is no VM.",
    State.FAILED: "The VM died. Its disk or its last save may be recoverable.",
    State.DELETED: "The sandbox is gone. Its row is kept for a while.",
}


@dataclass(frozen=True)
class OperationSpec:
    """One row of the state machine."""

    summary: str
    recorded_in: tuple[State, ...]
    """The states in which a sandbox can have this operation."""
    ends_in: State | None
    """The state after success. None means that the state does not change."""
    run: Step
    undo: Step | None
    """None means that the operation is retried until it succeeds."""


OPERATIONS: dict[Operation, OperationSpec] = {
    "create": OperationSpec(
        "Start a VM from a template, a checkpoint or a fork's snapshot.",
        recorded_in=(State.CREATING,),
        ends_in=State.RUNNING,
        run=launch.start_vm,
        undo=undo.delete_sandbox,
    ),
    "pause": OperationSpec(
        "Stop the VM's CPUs.",
        recorded_in=(State.RUNNING, State.PAUSED),
        ends_in=State.PAUSED,
        run=pause.pause_vm,
        undo=undo.unpause_vm,
    ),
    "unpause": OperationSpec(
        "Restart the VM's CPUs.",
        recorded_in=(State.RUNNING, State.PAUSED),
        ends_in=State.RUNNING,
        run=pause.unpause_vm,
        undo=undo.clear_operation,
    ),
    "save": OperationSpec(
        "Take a snapshot for a checkpoint, a fork or a volume save, or store a failed VM's disk.",
        recorded_in=(State.RUNNING, State.PAUSED, State.FAILED),
        ends_in=None,
        run=save.save_sandbox,
        undo=undo.clear_operation,
    ),
    "suspend": OperationSpec(
        "Pause the VM and store a snapshot. `release` follows.",
        recorded_in=(State.RUNNING, State.PAUSED),
        ends_in=State.SUSPENDED,
        run=save.save_sandbox,
        undo=undo.unpause_vm,
    ),
    "resume": OperationSpec(
        "Start a VM from the sandbox's snapshot, or boot its disk.",
        recorded_in=(State.SUSPENDED, State.FAILED),
        ends_in=State.RUNNING,
        run=launch.start_vm,
        undo=undo.release_host,
    ),
    "move": OperationSpec(
        "Store a snapshot and start a copy on another host. `unpause` or `pause` follows.",
        recorded_in=(State.RUNNING, State.PAUSED),
        ends_in=None,
        run=move.move_vm,
        undo=undo.unpause_vm,
    ),
    "release": OperationSpec(
        "Remove the VM and its disk from the host, and free the host's capacity.",
        recorded_in=(State.SUSPENDED, State.FAILED),
        ends_in=None,
        run=release.release_host,
        undo=None,
    ),
    "stop": OperationSpec(
        "Save a failed sandbox's volumes and stop its VM. The disk stays on the host.",
        recorded_in=(State.FAILED,),
        ends_in=None,
        run=release.stop_vm,
        undo=None,
    ),
    "delete": OperationSpec(
        "Save a deleted sandbox's volumes, then remove its VM and disk.",
        recorded_in=(State.DELETED,),
        ends_in=None,
        run=release.delete_vm,
        undo=None,
    ),
}
