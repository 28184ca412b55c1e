"""The commands that pause, suspend, fork and roll back; and `fireyard checkpoint`."""

from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import show, show_table
from fireyard.cli.options import AsJson, SandboxId, new_group

checkpoints = new_group("Saved states, which outlive their sandboxes.")

Checkpoint = Annotated[str, typer.Argument(metavar="NAME|ID")]


def pause(sandbox_id: SandboxId, as_json: AsJson = False) -> None:
    """Stop a sandbox's processors. It stays on its host."""
    _report(fireyard.Sandbox.connect(sandbox_id).pause(), as_json)


def suspend(sandbox_id: SandboxId, as_json: AsJson = False) -> None:
    """Store a sandbox's memory and disk, and free its host."""
    _report(fireyard.Sandbox.connect(sandbox_id).suspend(), as_json)


def resume(
    sandbox_id: SandboxId,
    recover: Annotated[
        bool, typer.Option("--recover", help="If it has failed, go back to its last save.")
    ] = False,
    from_disk: Annotated[
        bool,
        typer.Option(
            "--from-disk",
            help="Boot from its disk, and give up its memory. If it has failed, boot the disk "
            "as it was left; with --recover, boot the disk of its last save.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Run a paused, suspended or failed sandbox again."""
    box = fireyard.Sandbox.connect(sandbox_id)
    _report(box.resume(recover=recover, from_disk=from_disk), as_json)


def fork(
    sandbox_id: SandboxId,
    count: Annotated[int, typer.Option("--count", "-n")] = 1,
    as_json: AsJson = False,
) -> None:
    """Copy a sandbox with its memory and processes, and print the copies' ids."""
    children = [child.info for child in fireyard.Sandbox.connect(sandbox_id).fork(count)]
    if as_json:
        show_table(children, "id", as_json)
    else:
        print(*(child.id for child in children), sep="\n")


def checkpoint(
    sandbox_id: SandboxId,
    name: Annotated[str | None, typer.Argument()] = None,
    as_json: AsJson = False,
) -> None:
    """Save a sandbox as it is now, and print the checkpoint's id."""
    made = fireyard.Sandbox.connect(sandbox_id).checkpoint(name)
    if as_json:
        show(made, as_json)
    else:
        print(made.id)


def rollback(sandbox_id: SandboxId, checkpoint: Checkpoint, as_json: AsJson = False) -> None:
    """Take a sandbox back to a checkpoint. Later changes are lost; its volumes are backed up."""
    _report(fireyard.Sandbox.connect(sandbox_id).rollback(checkpoint), as_json)


@checkpoints.command("list")
def list_checkpoints(sandbox: str | None = None, as_json: AsJson = False) -> None:
    """List checkpoints, newest first."""
    found = fireyard.Client().list_checkpoints(sandbox=sandbox)
    show_table(found, "id name sandbox template stored_bytes created_at", as_json)


@checkpoints.command("show")
def show_checkpoint(checkpoint: Checkpoint, as_json: AsJson = False) -> None:
    """Show one checkpoint."""
    show(fireyard.Client().get_checkpoint(checkpoint), as_json)


@checkpoints.command("delete")
def delete_checkpoint(checkpoint: Checkpoint) -> None:
    """Delete a checkpoint. Sandboxes that came from it are not affected."""
    fireyard.Client().delete_checkpoint(checkpoint)


def _report(info: "fireyard.SandboxInfo", as_json: bool) -> None:
    if as_json:
        show(info, as_json)
    else:
        print(info.state)
