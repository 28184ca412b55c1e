"""The entry point of `fireyard`, which assembles the commands."""

import sys
from collections.abc import Callable, Container
from typing import Annotated

import typer

from fireyard.cli import (
    approvals,
    backup,
    bench,
    config,
    credentials,
    fleet,
    forward,
    history,
    local,
    login,
    mcp,
    network,
    operations,
    pools,
    sandbox,
    service,
    smoke,
    ssh,
    state,
    storage,
    templates,
    tenancy,
    volumes,
)
from fireyard.cli.display import reporting_errors
from fireyard.cli.options import new_group

# With this, `fireyard run uname -r` needs no `--`.
_OPTIONS_END_AT_ARGUMENTS = {"allow_interspersed_args": False}


def _add(group: typer.Typer, *commands: Callable[..., None]) -> None:
    for command in commands:
        group.command()(command)


_add(sandbox.app, state.pause, state.suspend, state.resume)
_add(sandbox.app, state.fork, state.checkpoint, state.rollback)
_add(sandbox.app, history.command_log, history.history, history.diff, history.bisect)
_add(sandbox.app, network.egress, network.expose, network.unexpose, network.ports)
_add(sandbox.app, forward.forward, ssh.ssh_config, ssh.ssh_proxy)
sandbox.app.command(context_settings=_OPTIONS_END_AT_ARGUMENTS)(ssh.ssh)
_add(sandbox.app, operations.events, operations.quarantine, operations.release)
_add(fleet.app, operations.sandboxes, operations.discard)
_add(tenancy.organisations, operations.usage)

GROUPS = {
    "sandbox": sandbox.app,
    "checkpoint": state.checkpoints,
    "template": templates.app,
    "volume": volumes.app,
    "credential": credentials.app,
    "approval": approvals.app,
    "key": tenancy.keys,
    "project": tenancy.projects,
    "org": tenancy.organisations,
    "pool": pools.app,
    "fleet": fleet.app,
    "storage": storage.app,
    "service": service.app,
    "config": config.app,
    "backup": backup.app,
}


def new_app(groups: Container[str]) -> typer.Typer:
    """Build the CLI, with the subcommands of only the named `groups`.

    Typer is slow to build a command, so the other groups are placeholders for the help text.
    """
    app = new_group("A Firecracker microVM for every AI-agent task.")
    app.callback()(_options)
    _add(app, local.up, local.down, local.env, local.doctor, login.login, login.logout)
    app.command(context_settings=_OPTIONS_END_AT_ARGUMENTS)(sandbox.run)
    _add(app, smoke.smoke, bench.bench, mcp.mcp, operations.audit)
    app.command("events")(operations.follow_events)
    for name, group in GROUPS.items():
        app.add_typer(group if name in groups else new_group(str(group.info.help)), name=name)
    return app


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("fireyard"))
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line, and report an expected failure as one message."""
    with reporting_errors(exit_code=1):
        new_app(groups=sys.argv[1:])(prog_name="fireyard")
