"""The commands that pause, suspend, resume, fork and roll back, and `fireyard checkpoint`."""

from typing import Annotated

import typer

import fireyard
from fireyard.cli import options, timing
from fireyard.cli.display import show, show_ids, show_table
from fireyard.cli.options import AsJson, LargerDiskMib, SandboxId, new_group, parse_pairs
from fireyard.model import limits

checkpoints = new_group("Manage checkpoints: saved states of sandboxes.")

Checkpoint = Annotated[str, typer.Argument(metavar="NAME|ID", help="The checkpoint's name or id.")]


def pause(sandbox_id: SandboxId, as_json: AsJson = False) -> None:
    """Stop a sandbox's processors.

    A paused sandbox stays on its host, counts against the quota, and is lost if that host is lost.
    """
    _report(fireyard.Sandbox.connect(sandbox_id).pause(), as_json)


def suspend(sandbox_id: SandboxId, as_json: AsJson = False) -> None:
    """Save a sandbox's memory and disk, and free its host.

    Processes continue after a resume, but connections to the outside do not. By default, the next
    command resumes the sandbox.
    """
    _report(fireyard.Sandbox.connect(sandbox_id).suspend(), as_json)


def resume(
    sandbox_id: SandboxId,
    recover: Annotated[
        bool,
        typer.Option(
            "--recover", help="Restore a failed sandbox to its last save. Later changes are lost."
        ),
    ] = False,
    from_disk: Annotated[
        bool,
        typer.Option(
            "--from-disk",
            help="Boot from the sandbox's disk, which keeps files but not processes. A "
            "failed sandbox boots the disk as it was left or, with --recover, the disk "
            "of its last save.",
        ),
    ] = False,
    vcpus: Annotated[
        int | None, typer.Option(help="A new number of vCPUs. Needs --from-disk.")
    ] = None,
    memory_mib: Annotated[
        int | None, typer.Option(help="A new memory size in MiB. Needs --from-disk.")
    ] = None,
    disk_mib: LargerDiskMib = None,
    as_json: AsJson = False,
) -> None:
    """Run a paused, suspended or failed sandbox again."""
    box = fireyard.Sandbox.connect(sandbox_id)
    info = box.resume(
        recover=recover, from_disk=from_disk, vcpus=vcpus, memory_mib=memory_mib, disk_mib=disk_mib
    )
    _report(info, as_json)


def fork(
    sandbox_id: SandboxId,
    count: Annotated[int, typer.Option("--count", "-n", help="How many copies to create.")] = 1,
    metadata: Annotated[
        list[str] | None,
        typer.Option(
            "--metadata",
            "-m",
            metavar="NAME=VALUE",
            help="A label to add to each copy. `{n}` in VALUE is the copy's number, from 1. "
            "Repeatable.",
        ),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(help="Copy this step of the history. The original may be deleted."),
    ] = None,
    network: Annotated[
        options.Mode | None,
        typer.Option(help="The copies' network mode. Default: `allowlist` with --allow."),
    ] = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    ask: options.Ask = None,
    ask_seconds: options.AskSeconds = None,
    passthrough: options.Passthrough = None,
    history: Annotated[bool | None, typer.Option(help="Whether the copies have history.")] = None,
    lifetime: Annotated[
        str | None, typer.Option(metavar="TIME", help="Delete the copies after this time.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Copy a running sandbox, and print the copies' ids.

    Each copy has the original's memory, processes and files, and by default its settings. A paused
    or suspended sandbox can be forked too.
    """
    pairs = parse_pairs(metadata, "--metadata").items()
    labels = [
        {name: value.replace("{n}", str(number)) for name, value in pairs}
        for number in range(1, min(count, limits.FORK_CHILDREN) + 1)
    ]
    children = fireyard.Sandbox.connect(sandbox_id, allow_deleted=step is not None).fork(
        count,
        metadata=labels if pairs else None,
        step=step,
        network=options.parse_network(network, allow, deny, ask, passthrough, ask_seconds),
        history=history,
        lifetime=timing.parse_seconds("lifetime", lifetime) if lifetime else None,
    )
    show_ids([child.info for child in children], as_json)


def checkpoint(
    sandbox_id: SandboxId,
    name: Annotated[
        str | None, typer.Argument(help="A name for the checkpoint. Default: its id.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Save a sandbox's state, and print the checkpoint's id.

    The sandbox keeps running. The checkpoint outlives the sandbox, until `fireyard checkpoint
    delete`.
    """
    made = fireyard.Sandbox.connect(sandbox_id).checkpoint(name)
    if as_json:
        show(made, as_json)
    else:
        print(made.id)


def rollback(
    sandbox_id: SandboxId,
    checkpoint: Annotated[
        str | None, typer.Argument(metavar="[NAME|ID]", help="The checkpoint's name or id.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(help="A step of the history, instead of a checkpoint.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Return a sandbox to a checkpoint or a step.

    Later changes are lost, but later steps stay in the history. Writable volumes are rolled back
    too, after their newer data is backed up.
    """
    _report(fireyard.Sandbox.connect(sandbox_id).rollback(checkpoint, step=step), as_json)


@checkpoints.command("list")
def list_checkpoints(
    sandbox: Annotated[
        str | None, typer.Option(help="List only the checkpoints of the sandbox with this id.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List checkpoints, newest first."""
    found = fireyard.Client().list_checkpoints(sandbox=sandbox)
    show_table(found, "id name sandbox template stored_bytes created_at", as_json)


@checkpoints.command("show")
def show_checkpoint(checkpoint: Checkpoint, as_json: AsJson = False) -> None:
    """Show a checkpoint."""
    show(fireyard.Client().get_checkpoint(checkpoint), as_json)


@checkpoints.command("delete")
def delete_checkpoint(checkpoint: Checkpoint) -> None:
    """Delete a checkpoint.

    Sandboxes that were created from the checkpoint are not affected.
    """
    fireyard.Client().delete_checkpoint(checkpoint)


def _report(info: "fireyard.SandboxInfo", as_json: bool) -> None:
    if as_json:
        show(info, as_json)
    else:
        print(info.state)
