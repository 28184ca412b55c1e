import sys
from collections.abc import Container
from typing import Annotated

import typer

from fireyard.cli import (
    bench,
    credentials,
    fleet,
    local,
    mcp,
    network,
    operations,
    pools,
    sandbox,
    smoke,
    state,
    templates,
    tenancy,
    volumes,
)
from fireyard.cli.display import reporting_errors
from fireyard.cli.options import new_group

for step in (
    state.pause,
    state.suspend,
    state.resume,
    state.fork,
    state.checkpoint,
    state.rollback,
):
    sandbox.app.command()(step)
for command in (network.egress, network.expose, network.unexpose, network.ports):
    sandbox.app.command()(command)
for duty in (operations.events, operations.quarantine, operations.release):
    sandbox.app.command()(duty)
fleet.app.command()(operations.sandboxes)
fleet.app.command()(operations.discard)
tenancy.organisations.command()(operations.usage)

GROUPS = {
    "sandbox": sandbox.app,
    "checkpoint": state.checkpoints,
    "template": templates.app,
    "volume": volumes.app,
    "credential": credentials.app,
    "key": tenancy.keys,
    "project": tenancy.projects,
    "org": tenancy.organisations,
    "pool": pools.app,
    "fleet": fleet.app,
}


def new_app(groups: Container[str]) -> typer.Typer:
    """Typer is slow to build a command, so groups other than these only show in the help."""
    app = new_group("A Firecracker microVM for every AI-agent task.")
    app.callback()(_options)
    for chore in (local.up, local.down, local.env, local.doctor):
        app.command()(chore)
    # Options end at the first argument, so that `fireyard run uname -r` needs no `--`.
    app.command(context_settings={"allow_interspersed_args": False})(sandbox.run)
    for command in (smoke.smoke, bench.bench, mcp.mcp, operations.audit):
        app.command()(command)
    for name, group in GROUPS.items():
        app.add_typer(group if name in groups else new_group(str(group.info.help)), name=name)
    return app


def _show_version(is_asked: bool) -> None:
    if is_asked:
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
    with reporting_errors(exit_code=1):
        new_app(groups=sys.argv[1:])(prog_name="fireyard")
