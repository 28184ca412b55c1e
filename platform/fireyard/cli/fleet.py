"""`fireyard fleet`."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fireyard
from fireyard.cli.display import cell, show, show_table, table, tell
from fireyard.cli.fleet_status import describe, status
from fireyard.cli.options import AsJson, new_group
from fireyard.cli.simulate import simulate
from fireyard.cli.timing import parse_time

if TYPE_CHECKING:
    from fireyard.model.rotation import KeyStatus

app = new_group("The hosts that run sandboxes.")
app.command()(status)

Switch = Literal["on", "dry-run", "off"] | None
Wait = Annotated[bool, typer.Option(help="Follow it to its end. It goes on if you stop.")]

_POLL_SECONDS = 0.5


@app.command()
def scale(
    least: Annotated[
        int | None, typer.Option("--min", min=0, help="The fewest hosts. 0 removes the floor.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 6h, 3d or 2031-05-01T18:00Z.")
    ] = None,
    growing: Annotated[Switch, typer.Option(help="Whether hosts are launched.")] = None,
    retiring: Annotated[Switch, typer.Option(help="Whether hosts are ended unasked.")] = None,
    as_json: AsJson = False,
) -> None:
    """Set a floor for a while, or the autoscaler's switches."""
    if bool(least) != bool(until):
        raise typer.BadParameter("a floor needs both --min and --until")
    if least is None and not (growing or retiring):
        raise typer.BadParameter("give --min, --growing or --retiring")
    fleet = fireyard.Client().fleet
    if least and until:
        fleet.set_floor(least, until=parse_time("until", until))
    elif least == 0:
        fleet.remove_floor()
    after = fleet.switch(growing=growing, retiring=retiring)
    if as_json:
        show(after, as_json)
    else:
        print(describe(after))


@app.command()
def cordon(host: str) -> None:
    """Put no more sandboxes on a host."""
    print(fireyard.Client().fleet.cordon(host).status)


@app.command()
def uncordon(host: str) -> None:
    """Put a host back in service."""
    print(fireyard.Client().fleet.uncordon(host).status)


@app.command()
def drain(
    host: str,
    retire: Annotated[bool, typer.Option("--retire", help="Terminate it afterwards.")] = False,
    wait: Wait = True,
) -> None:
    """Move a host's sandboxes to other hosts, with their processes alive."""
    fleet = fireyard.Client().fleet
    fleet.drain(host, retire=retire)

    def look() -> tuple[str, str]:
        try:
            found = fleet.host(host)
        except fireyard.NotFoundError:
            return "ended", ""
        held_up = found.problem or ("" if found.is_ready else "It is silent.")
        return found.status, f"{found.used_sandboxes} sandbox(es) left. {held_up}".strip()

    _follow(look, "draining", ("cordoned", "ending", "ended"), wait)


@app.command()
def roll(
    batch: Annotated[int | None, typer.Option(help="Hosts at a time. At first, 1.")] = None,
    pause: Annotated[bool, typer.Option("--pause", help="Begin no further batch.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on, or try again.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Keep the hosts that are left.")] = False,
    strand: Annotated[
        bool, typer.Option("--strand", help="With --resume: go on though snapshots cannot load.")
    ] = False,
    wait: Wait = True,
) -> None:
    """Replace every host, a batch at a time, new before old."""
    if pause + resume + cancel > 1 or (strand and not resume):
        raise typer.BadParameter("give one of --pause, --resume [--strand] and --cancel")
    fleet = fireyard.Client().fleet
    if pause or cancel:
        return print((fleet.pause_roll if pause else fleet.cancel_roll)().state)
    if resume:
        fleet.resume_roll(batch=batch, may_strand=strand or None)
    else:
        fleet.roll(batch=1 if batch is None else batch)

    def look() -> tuple[str, str]:
        latest = fleet.status().roll
        assert latest is not None
        return latest.state, latest.reason

    return _follow(look, "running", ("done",), wait)


@app.command()
def fence(host: str, as_json: AsJson = False) -> None:
    """Declare a silent host dead. Make sure that it is, or its sandboxes may run twice."""
    show(fireyard.Client().fence_host(host), as_json)


@app.command()
def snapshots(as_json: AsJson = False) -> None:
    """List the kinds of host that stored snapshots need, and how many of each are ready."""
    columns = "vmm vmm_version cpu_model host_kernel snapshots stored_bytes hosts"
    show_table(fireyard.Client().list_snapshot_groups(), columns, as_json)


@app.command()
def keys(as_json: AsJson = False) -> None:
    """List the platform's own secrets, by fingerprint, and who has yet to take them up."""
    found = fireyard.Client().fleet.keys()
    if as_json:
        return show(found, as_json)
    print(table(found.keys, "name fingerprint next_fingerprint rotated_at"))
    return print(f"\n{_describe_laggards(found) or 'Every host has taken them up.'}")


@app.command()
def rotate(
    what: Literal["link-authority", "guest-authority", "token-seed", "master-key"],
    finish: Annotated[
        bool, typer.Option("--finish", help="guest-authority: use the new one, and drop the old.")
    ] = False,
    now: Annotated[
        bool, typer.Option("--now", help="guest-authority: replace it in one step, after a leak.")
    ] = False,
    wait: Wait = True,
) -> None:
    """Replace one of the platform's own secrets. runbooks/key-rotation.md says what each costs."""
    if finish + now > (what == "guest-authority"):
        raise typer.BadParameter("give at most one of --finish and --now, with guest-authority")
    fleet = fireyard.Client().fleet
    after = fleet.rotate(what, step="finish" if finish else "now" if now else None)
    is_begun = any(key.name == what and key.next_fingerprint for key in after.keys)
    if is_begun:
        tell("Guests will trust both. Later, run: fireyard fleet rotate guest-authority --finish")

    def look() -> tuple[str, str]:
        found = fleet.keys()
        behind = found.hosts_behind if what.endswith("authority") else found.sandboxes_behind
        if behind and what != "master-key":
            return "spreading", _describe_laggards(found)
        return "begun" if is_begun else "rotated", ""

    _follow(look, "spreading", ("begun", "rotated"), wait)


app.command()(simulate)


def _describe_laggards(found: "KeyStatus") -> str:
    hosts = [f"host(s) {cell(found.hosts_behind)}"] if found.hosts_behind else []
    gateways = [f"{found.sandboxes_behind} sandbox(es)"] if found.sandboxes_behind else []
    return f"Waiting for {' and '.join(hosts + gateways)}." if hosts or gateways else ""


def _follow(
    look: Callable[[], tuple[str, str]], going: str, good_ends: tuple[str, ...], wait: bool
) -> None:
    """`look` gives a state and a remark. Each new remark is told, and the last state is printed."""
    told = None
    while True:
        state, remark = look()
        if remark and remark != told:
            tell(told := remark)
        if state != going or not wait:
            print(state)
            raise typer.Exit(0 if state in (going, *good_ends) else 1)
        time.sleep(_POLL_SECONDS)
