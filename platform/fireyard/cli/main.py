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

app = new_group("A Firecracker microVM for every AI-agent task.")
app.command()(local.up)
app.command()(local.down)
app.command()(local.env)
app.command()(local.doctor)
# Options end at the first argument, so that `fireyard run uname -r` needs no `--`.
app.command(context_settings={"allow_interspersed_args": False})(sandbox.run)
app.command()(smoke.smoke)
app.command()(bench.bench)
app.command()(mcp.mcp)
app.command()(operations.audit)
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
app.add_typer(sandbox.app, name="sandbox")
app.add_typer(state.checkpoints, name="checkpoint")
app.add_typer(templates.app, name="template")
app.add_typer(volumes.app, name="volume")
app.add_typer(credentials.app, name="credential")
app.add_typer(tenancy.keys, name="key")
app.add_typer(tenancy.projects, name="project")
app.add_typer(tenancy.organisations, name="org")
app.add_typer(pools.app, name="pool")
app.add_typer(fleet.app, name="fleet")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(version("fireyard"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    with reporting_errors(exit_code=1):
        app(prog_name="fireyard")
