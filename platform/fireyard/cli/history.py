"""The `fireyard sandbox` commands for the command log and for history."""

from typing import Annotated

import typer

import fireyard
from fireyard.cli import options
from fireyard.cli.display import aligned, cell, printable_lines, show, show_table, tell
from fireyard.cli.options import AsJson, SandboxId

_COMMAND_WIDTH = 72


def command_log(sandbox_id: SandboxId, as_json: AsJson = False) -> None:
    """List every command that was run in a sandbox.

    The log works after a rollback or a delete, and does not wake the sandbox.
    """
    columns = "started_at ended_at exit_code reason user cwd key_id command"
    show_table(_connect(sandbox_id).command_log(), columns, as_json)


def history(
    sandbox_id: SandboxId,
    step: Annotated[
        int | None, typer.Option(min=0, help="Show one step, with its output and egress.")
    ] = None,
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete all the steps so far, to free their storage.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List a sandbox's steps: its saved state after each command.

    The sandbox must have been created with --history. It may be deleted.
    """
    if delete and step is not None:
        raise typer.BadParameter("it deletes every step, so omit --step", param_hint="--delete")
    box = _connect(sandbox_id)
    if delete:
        return box.history.delete()
    steps = list(box.history.list())
    if not box.info.history:
        tell(f"Sandbox {box.id} has no history. Run `fireyard sandbox command-log {box.id}`.")
    if step is not None:
        return _show_step(steps, step, as_json)
    if as_json:
        return show_table(steps, "step", as_json)
    rows = [
        [str(it.step), cell(it.ended_at), cell(it.exit_code), _status(it), _short_command(it)]
        for it in steps
    ]
    return print(aligned([["STEP", "ENDED_AT", "EXIT_CODE", "STATUS", "COMMAND"], *rows]))


def diff(
    sandbox_id: SandboxId,
    start: Annotated[
        int | None, typer.Option("--from", min=0, help="The earlier step. Default: 0.")
    ] = None,
    end: Annotated[
        int | None, typer.Option("--to", min=0, help="The later step. Default: the current step.")
    ] = None,
    step: Annotated[
        int | None, typer.Option(min=1, help="Show what this one step changed.")
    ] = None,
    path: Annotated[str, typer.Option(help="Compare only this file or directory.")] = "/",
    patch: Annotated[
        bool, typer.Option("--patch", "-p", help="Show the changes to text files.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the files that changed between two steps."""
    steps = _connect(sandbox_id).history
    if step is not None:
        if (start, end) != (None, None):
            raise typer.BadParameter("give either --step, or --from and --to")
        start, end = next((it.previous for it in steps.list() if it.step == step), 0), step
    changes = steps.diff(start or 0, end, path=path, patch=patch)
    if as_json:
        return show_table(changes, "path", as_json)
    for change in changes:
        print(f"{change.change:9}{cell(change.path)}", *_in_brackets(change.note))
        if change.patch:
            print(printable_lines(change.patch), end="")
    return None


def bisect(
    sandbox_id: SandboxId,
    words: options.Words,
    good: Annotated[
        int | None,
        typer.Option(min=0, help="A step at which the check passes. Default: the first."),
    ] = None,
    bad: Annotated[
        int | None, typer.Option(min=0, help="A step at which the check fails. Default: the last.")
    ] = None,
    network: Annotated[
        options.Mode | None,
        typer.Option(help="The forks' network mode. Default: `allowlist` with --allow, or `none`."),
    ] = None,
    allow: options.Allow = None,
    env: options.Env = None,
    user: options.User = None,
    cwd: options.Cwd = None,
    timeout: Annotated[float, typer.Option(help="Seconds until a check counts as failed.")] = 600,
    as_json: AsJson = False,
) -> None:
    """Find the first step at which a check fails.

    Put `--` before the check: `fireyard sandbox bisect ID -- pytest`. The check runs in forks of a
    few steps, and the sandbox is not changed. The exit code is 1 if the check passes at the last
    step.
    """
    found = _connect(sandbox_id).history.bisect(
        options.parse_command(words),
        good=good,
        bad=bad,
        network=options.parse_network(network, allow, None),
        on_check=_report_check,
        **options.parse_command_options(env, user, cwd, timeout),
    )
    if as_json:
        show(found, as_json)
    else:
        print(*_verdict(sandbox_id, found), sep="\n")
    raise typer.Exit(int(found.first_failing is None))


def _connect(sandbox_id: str) -> "fireyard.Sandbox":
    return fireyard.Sandbox.connect(sandbox_id, allow_deleted=True)


def _show_step(steps: "list[fireyard.Step]", number: int, as_json: bool) -> None:
    if not (step := next((it for it in steps if it.step == number), None)):
        known = f"The steps are {steps[0].step} to {steps[-1].step}" if steps else "There are none"
        raise typer.BadParameter(f"there is no step {number}. {known}.", param_hint="--step")
    if as_json:
        return show(step, as_json)
    print(
        aligned([[name, cell(value)] for name, value in step if name not in ("output", "egress")])
    )
    if step.egress:
        print()
        show_table(step.egress, "at is_allowed protocol host method path count rule", False)
    if step.output:
        print("\n" + printable_lines(step.output).removesuffix("\n"))
    return None


def _status(step: "fireyard.Step") -> str:
    flags = {step.status: True, "abandoned": step.is_abandoned, "overlaps": step.overlaps_with}
    return ",".join(name for name, applies in flags.items() if applies)


def _short_command(step: "fireyard.Step") -> str:
    text = "(create)" if step.command is None else cell(step.command)
    return text if len(text) <= _COMMAND_WIDTH else text[: _COMMAND_WIDTH - 3] + "..."


def _in_brackets(note: str | None) -> list[str]:
    return [f"({cell(note)})"] if note else []


def _report_check(check: "fireyard.Check") -> None:
    code = check.result.exit_code
    tell(f"Step {check.step}: " + (f"fails with exit code {code}" if code else "passes"))


def _verdict(sandbox_id: str, found: "fireyard.Bisection") -> list[str]:
    failing, passing = found.first_failing, found.last_passing
    if failing is None:
        return ["The check passes at the last step."]
    lines = [
        f"Step {failing.step} is the first at which the check fails: {_short_command(failing)}"
    ]
    if passing is None:
        return [*lines, "No step passed. If the check works only from a later step, give --good."]
    if found.unchecked:
        lines.append(f"The cause may also be a step that was not kept: {cell(found.unchecked)}")
    return [
        *lines,
        f"To see its changes: fireyard sandbox diff {sandbox_id} --from {passing.step} "
        f"--to {failing.step} --patch",
        f"To continue from before: fireyard sandbox fork {sandbox_id} --step {passing.step}",
    ]
