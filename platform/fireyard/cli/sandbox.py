"""`fireyard run` and `fireyard sandbox`."""

import re
import signal
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Annotated, cast

import typer

import fireyard
from fireyard.cli import options, timing
from fireyard.cli.display import reporting_errors, show, show_ids, show_table, tell
from fireyard.cli.options import (
    AsJson,
    SandboxId,
    new_group,
    parse_names,
    parse_network,
    parse_pairs,
)
from fireyard.cli.signals import handling_stop_signals

if TYPE_CHECKING:
    from fireyard.client.network import NetworkOptions
    from fireyard.client.sandbox import SandboxChanges, SandboxOptions
    from fireyard.model.commands import SignalName

app = new_group("Create, use and delete sandboxes.")

CommandId = Annotated[
    str,
    typer.Argument(
        metavar="COMMAND_ID", help="The command's id, from `fireyard sandbox commands`."
    ),
]

# `run` and `exec` exit with the command's code, so Fireyard's failure needs a rarely used code.
_FIREYARD_FAILED = 125
_SHORTEST_WAIT_SECONDS = 30
_LOGIN_SHELL = 'exec "${SHELL:-/bin/sh}" -l'
_REMOTE_PATH = re.compile(r"([a-z0-9]+):(.*)", re.DOTALL)


def run(
    words: options.Words,
    template: options.Template = "base",
    image: options.Image = None,
    checkpoint: options.Checkpoint = None,
    vcpus: options.Vcpus = None,
    memory_mib: options.MemoryMib = None,
    disk_mib: options.DiskMib = None,
    volume: options.Volume = None,
    network: options.Network = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    ask: options.Ask = None,
    ask_seconds: options.AskSeconds = None,
    passthrough: options.Passthrough = None,
    credential: options.Credential = None,
    env: options.Env = None,
    user: options.User = None,
    cwd: options.Cwd = None,
    timeout: options.Timeout = None,
    tty: options.Tty = False,
    no_stdin: options.NoStdin = False,
    wait: timing.Wait = "0",
) -> None:
    """Run a command in a new sandbox, and then delete the sandbox.

    Piped input and signals are forwarded. The exit code is the command's, or 125 if Fireyard itself
    fails.
    """
    from fireyard.cli.terminal import run_attached

    run_options = options.parse_command_options(env, user, cwd, timeout)
    policy = parse_network(network, allow, deny, ask, passthrough, ask_seconds)
    wait_seconds = timing.parse_seconds("wait", wait)
    if image and not wait_seconds:  # A first pull is slow, and must not outlast an interruption.
        wait_seconds = _SHORTEST_WAIT_SECONDS
    deferred_signals: list[int] = []
    with reporting_errors(_FIREYARD_FAILED), ExitStack() as stack:
        stack.enter_context(handling_stop_signals(signal.default_int_handler))
        # Exiting during a plain create would leak the sandbox, so signals wait until it returns.
        # The platform itself undoes a create with `wait` whose caller has left.
        deferring = handling_stop_signals(lambda number, _: deferred_signals.append(number))
        with nullcontext() if wait_seconds else deferring:
            box = fireyard.Sandbox.create(
                template,
                image=image,
                wait=wait_seconds,
                checkpoint=checkpoint,
                vcpus=vcpus,
                memory_mib=memory_mib,
                disk_mib=disk_mib,
                volumes=options.parse_mounts(volume),
                network=policy,
                credentials=parse_names(credential),
            )
            stack.enter_context(box)
        if deferred_signals:
            raise typer.Exit(128 + deferred_signals[0])
        raise typer.Exit(
            run_attached(box, options.parse_command(words), run_options, tty, not no_stdin)
        )


@app.command()
def create(
    template: options.Template = "base",
    image: options.Image = None,
    checkpoint: options.Checkpoint = None,
    vcpus: options.Vcpus = None,
    memory_mib: options.MemoryMib = None,
    disk_mib: options.DiskMib = None,
    volume: options.Volume = None,
    network: options.Network = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    ask: options.Ask = None,
    ask_seconds: options.AskSeconds = None,
    passthrough: options.Passthrough = None,
    credential: options.Credential = None,
    env: options.Env = None,
    metadata: options.Metadata = None,
    pause_after: timing.PauseAfter = None,
    suspend_after: timing.SuspendAfter = None,
    delete_after: timing.DeleteAfter = None,
    wake: timing.Wake = None,
    lifetime: timing.Lifetime = None,
    checkpoint_every: timing.CheckpointEvery = None,
    history: options.History = False,
    count: Annotated[
        int | None, typer.Option(help="Create this many sandboxes: either all of them, or none.")
    ] = None,
    wait: timing.Wait = "0",
    as_json: AsJson = False,
) -> None:
    """Create a sandbox, or several, and print each id.

    The sandbox has no network unless you or your organisation allow one.
    """
    settings = timing.parse_timing(
        None,
        wake,
        pause_after=pause_after,
        suspend_after=suspend_after,
        delete_after=delete_after,
        lifetime=lifetime,
        checkpoint_every=checkpoint_every,
    )
    settings |= _changes(
        env,
        metadata,
        parse_network(network, allow, deny, ask, passthrough, ask_seconds),
        credential,
    )
    wanted: SandboxOptions = {
        **settings,
        "image": image,
        "checkpoint": checkpoint,
        "vcpus": vcpus,
        "memory_mib": memory_mib,
        "disk_mib": disk_mib,
        "volumes": options.parse_mounts(volume),
        "history": history or None,
        "wait": timing.parse_seconds("wait", wait),
    }
    if count is not None:
        show_ids(
            [box.info for box in fireyard.Sandbox.create_batch(count, template, **wanted)], as_json
        )
    elif as_json:
        show(fireyard.Sandbox.create(template, **wanted).info, as_json)
    else:
        print(fireyard.Sandbox.create(template, **wanted).id)


@app.command("list")
def list_sandboxes(
    state: Annotated[
        list[str] | None,
        typer.Option(
            help="List only sandboxes in this state: creating, running, paused, suspended, "
            "failed or deleted. Repeatable. Default: all but deleted."
        ),
    ] = None,
    metadata: options.Metadata = None,
    as_json: AsJson = False,
) -> None:
    """List sandboxes, newest first.

    With --metadata, list only the sandboxes that have those labels.
    """
    wanted = parse_pairs(metadata, "--metadata")
    found = fireyard.Client().list_sandboxes(states=state or (), metadata=wanted)
    show_table(found, "id state template vcpus memory_mib host created_at metadata", as_json)


@app.command("show")
def show_sandbox(sandbox_id: SandboxId, as_json: AsJson = False) -> None:
    """Show a sandbox's settings and state."""
    show(fireyard.Sandbox.connect(sandbox_id).info, as_json)


@app.command()
def metrics(sandbox_id: SandboxId, over: timing.Over = "30s", as_json: AsJson = False) -> None:
    """Show a sandbox's current CPU, memory, disk and network use."""
    seconds = timing.parse_seconds("over", over) or 0
    show(fireyard.Client().get_metrics(sandbox_id, seconds=seconds), as_json)


@app.command()
def update(
    sandbox_id: SandboxId,
    disk_mib: options.LargerDiskMib = None,
    env: options.Env = None,
    metadata: options.Metadata = None,
    network: options.Network = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    ask: options.Ask = None,
    ask_seconds: options.AskSeconds = None,
    passthrough: options.Passthrough = None,
    credential: options.Credential = None,
    pause_after: timing.PauseAfter = None,
    suspend_after: timing.SuspendAfter = None,
    delete_after: timing.DeleteAfter = None,
    wake: timing.Wake = None,
    lifetime: timing.Lifetime = None,
    checkpoint_every: timing.CheckpointEvery = None,
    as_json: AsJson = False,
) -> None:
    """Change a sandbox's settings.

    Settings that you do not give are kept. The environment, the metadata, the network policy and
    the list of credentials are each replaced whole.
    """
    changes = _changes(
        env,
        metadata,
        parse_network(network, allow, deny, ask, passthrough, ask_seconds),
        credential,
    )
    box = fireyard.Sandbox.connect(sandbox_id)
    changes |= timing.parse_timing(
        box.info.idle,
        wake,
        pause_after=pause_after,
        suspend_after=suspend_after,
        delete_after=delete_after,
        lifetime=lifetime,
        checkpoint_every=checkpoint_every,
    )
    if disk_mib is not None:
        changes["disk_mib"] = disk_mib
    show(box.update(**changes), as_json)


@app.command()
def delete(
    sandbox_ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="The sandboxes' ids.")
    ] = None,
    metadata: options.Metadata = None,
) -> None:
    """Delete sandboxes and their files.

    Volumes are saved first, and checkpoints are kept. With --metadata, delete every sandbox of
    your project that has those labels, and print each id.
    """
    if bool(sandbox_ids) == bool(metadata):
        raise typer.BadParameter("give either ids or --metadata")
    has_failed = False
    if metadata:
        wanted = parse_pairs(metadata, "--metadata")
        for deletion in fireyard.Client().delete_sandboxes(metadata=wanted):
            if deletion.error:
                tell(f"fireyard: {deletion.error}")
                has_failed = True
            else:
                print(deletion.id)
    for sandbox_id in sandbox_ids or ():
        try:
            fireyard.Sandbox.connect(sandbox_id).delete()
        except (fireyard.NotFoundError, fireyard.ConflictError) as error:
            tell(f"fireyard: {error}")
            has_failed = True
    raise typer.Exit(int(has_failed))


@app.command("exec")
def execute(
    sandbox_id: SandboxId,
    words: options.Words,
    env: options.Env = None,
    user: options.User = None,
    cwd: options.Cwd = None,
    timeout: options.Timeout = None,
    tty: options.Tty = False,
    no_stdin: options.NoStdin = False,
    background: Annotated[
        bool,
        typer.Option(
            "--background", "-b", help="Print the command's id, and leave the command running."
        ),
    ] = False,
    keep_awake: Annotated[
        bool,
        typer.Option("--keep-awake", help="Count the sandbox as active while the command runs."),
    ] = False,
) -> None:
    """Run a command in a sandbox.

    Put `--` before the command: `fireyard sandbox exec ID -- ls -l`. Piped input and signals are
    forwarded. The exit code is the command's, or 125 if Fireyard itself fails.
    """
    from fireyard.cli.terminal import run_attached

    run_options = options.parse_command_options(env, user, cwd, timeout)
    run_options["keep_awake"] = keep_awake
    with reporting_errors(_FIREYARD_FAILED):
        box = fireyard.Sandbox.connect(sandbox_id)
        if not background:
            raise typer.Exit(
                run_attached(box, options.parse_command(words), run_options, tty, not no_stdin)
            )
        run_options["pty"] = {} if tty else None
        print(box.start(options.parse_command(words), **run_options).id)


@app.command()
def shell(sandbox_id: SandboxId, user: options.User = None, cwd: options.Cwd = None) -> None:
    """Open a login shell in a sandbox."""
    execute(sandbox_id, [_LOGIN_SHELL], user=user, cwd=cwd, tty=True)


@app.command()
def commands(sandbox_id: SandboxId, as_json: AsJson = False) -> None:
    """List a sandbox's running and recent commands.

    This asks the guest, and so wakes the sandbox. `fireyard sandbox command-log` does not.
    """
    found = fireyard.Sandbox.connect(sandbox_id).list_commands()
    show_table(found, "id pid user started_at exit command", as_json)


@app.command()
def attach(sandbox_id: SandboxId, command_id: CommandId) -> None:
    """Print a command's output until the command ends.

    Interrupting `attach` does not stop the command.
    """
    from fireyard.cli.terminal import relay

    with reporting_errors(_FIREYARD_FAILED):
        box = fireyard.Sandbox.connect(sandbox_id)
        events = box.command(command_id).events()
        raise typer.Exit(relay(box, events, has_input=False, owns_command=False))


@app.command()
def kill(
    sandbox_id: SandboxId,
    command_id: CommandId,
    signal_name: Annotated[
        str, typer.Option("--signal", "-s", help="The signal to send, such as TERM.")
    ] = "KILL",
    wake: Annotated[bool, typer.Option(help="Wake the sandbox if it is asleep.")] = True,
) -> None:
    """Signal a command and every process that it started."""
    name = cast("SignalName", "SIG" + signal_name.upper().removeprefix("SIG"))
    fireyard.Sandbox.connect(sandbox_id).command(command_id).kill(name, wake=wake)


@app.command()
def cp(
    source: Annotated[str, typer.Argument(help="A local path, or ID:PATH.")],
    destination: Annotated[str, typer.Argument(help="A local path, or ID:PATH.")],
    exclude: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Leave out names like `.git` or `*.pyc`, or paths like `docs/build`. Repeatable.",
        ),
    ] = None,
    user: options.User = None,
) -> None:
    """Copy a file or a directory into or out of a sandbox.

    Write the sandbox's side as ID:PATH. The copy behaves like `cp -r`, and keeps permissions,
    modification times and symbolic links. To copy only the contents of `dir`, write `dir/.`.
    """
    outward, inward = _REMOTE_PATH.fullmatch(source), _REMOTE_PATH.fullmatch(destination)
    if outward and not inward:
        files = fireyard.Sandbox.connect(outward[1]).files
        copied = files.download(outward[2] or ".", destination, exclude=exclude or (), user=user)
    elif inward and not outward:
        files = fireyard.Sandbox.connect(inward[1]).files
        copied = files.upload(source, inward[2] or ".", exclude=exclude or (), user=user)
    else:
        raise typer.BadParameter("write exactly one side as ID:PATH, and a local a:b as ./a:b")
    for path in copied.skipped:
        tell(f"fireyard: skipped {path}: it is a device, pipe or socket.")


def _changes(
    env: list[str] | None,
    metadata: list[str] | None,
    network: "NetworkOptions | None",
    credentials: list[str] | None,
) -> "SandboxChanges":
    changes: SandboxChanges = {
        "env": parse_pairs(env, "--env") or None,
        "metadata": parse_pairs(metadata, "--metadata") or None,
        "network": network,
    }
    if credentials:
        changes["credentials"] = parse_names(credentials)
    return changes
