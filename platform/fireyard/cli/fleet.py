"""`fireyard fleet`: the operator's commands for hosts, the autoscaler and key rotation."""

import json
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fireyard
from fireyard.cli.display import cell, show, show_table, table, tell
from fireyard.cli.fleet_reports import demand, objectives
from fireyard.cli.fleet_status import describe, status
from fireyard.cli.host_changes import DryRun, recover, show_drain_plan, show_roll_plan
from fireyard.cli.options import AsJson, Host, new_group
from fireyard.cli.simulate import simulate
from fireyard.cli.timing import parse_time
from fireyard.cli.top import top
from fireyard.model.plurals import counted

if TYPE_CHECKING:
    from fireyard.model.rotation import KeyStatus

app = new_group("Manage hosts, autoscaling and platform keys. For operators.")
app.command()(status)
app.command()(top)
app.command()(objectives)

Switch = Literal["on", "dry-run", "off"] | None
Wait = Annotated[
    bool, typer.Option(help="Wait until it finishes. Interrupting the wait does not stop it.")
]

_POLL_SECONDS = 0.5


@app.command()
def scale(
    min_hosts: Annotated[
        int | None,
        typer.Option(
            "--min",
            min=0,
            help="Keep at least this many hosts; needs --until. 0 removes the minimum.",
        ),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="When the minimum expires, such as 6h, 3d or 2031-05-01T18:00Z."
        ),
    ] = None,
    growing: Annotated[
        Switch, typer.Option(help="Whether the autoscaler launches hosts (scale-out).")
    ] = None,
    retiring: Annotated[
        Switch,
        typer.Option(
            help="Whether hosts are terminated automatically (scale-in, rolls, failed hosts)."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Set a temporary minimum fleet size, or switch autoscaling.

    A switch that is `dry-run` only reports, in `fireyard fleet status`, what the autoscaler would
    do.
    """
    if bool(min_hosts) != bool(until):
        raise typer.BadParameter("a minimum fleet size needs both --min and --until")
    if min_hosts is None and not (growing or retiring):
        raise typer.BadParameter("give --min, --growing or --retiring")
    fleet = fireyard.Client().fleet
    if min_hosts and until:
        fleet.set_floor(min_hosts, until=parse_time("until", until))
    elif min_hosts == 0:
        fleet.remove_floor()
    after = fleet.switch(growing=growing, retiring=retiring)
    if as_json:
        show(after, as_json)
    else:
        print(describe(after))


@app.command()
def cordon(host: Host) -> None:
    """Stop placing sandboxes on a host.

    The sandboxes that are already there keep running.
    """
    print(fireyard.Client().fleet.cordon(host).status)


@app.command()
def uncordon(host: Host) -> None:
    """Put a cordoned or draining host back in service."""
    print(fireyard.Client().fleet.uncordon(host).status)


@app.command()
def drain(
    host: Host,
    retire: Annotated[
        bool, typer.Option("--retire", help="Terminate the host once it is empty.")
    ] = False,
    wait: Wait = True,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Move a host's sandboxes to other hosts.

    Their processes keep running, but their connections to the outside are lost. Afterwards the host
    is cordoned. Exits 1 if the drain is stopped before the host is empty, or if a dry run finds
    that the drain would not finish.
    """
    fleet = fireyard.Client().fleet
    if dry_run:
        return show_drain_plan(fleet.plan_drain(host), as_json)
    fleet.drain(host, retire=retire)

    def poll() -> tuple[str, str]:
        try:
            found = fleet.host(host)
        except fireyard.NotFoundError:
            return "ended", ""
        blocker = found.problem or ("" if found.is_ready else "The host is not sending heartbeats.")
        return found.status, f"{counted(found.used_sandboxes, 'sandbox')} left. {blocker}".strip()

    return _follow(poll, "draining", ("cordoned", "ending", "ended"), wait, as_json)


@app.command()
def roll(
    batch: Annotated[
        int | None,
        typer.Option(help="How many hosts to replace at a time. Default for a new roll: 1."),
    ] = None,
    pause: Annotated[
        bool, typer.Option("--pause", help="Pause the roll, so that no further batch starts.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume a paused roll, or retry a failed roll.")
    ] = False,
    cancel: Annotated[
        bool,
        typer.Option(
            "--cancel", help="End the roll, and keep the hosts that have not been replaced."
        ),
    ] = False,
    strand: Annotated[
        bool,
        typer.Option(
            "--strand",
            help="With --resume: continue even if existing snapshots become unrestorable.",
        ),
    ] = False,
    wait: Wait = True,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Replace every host, one batch at a time.

    New hosts are launched, and must pass a canary, before old hosts are drained. Exits 1 if the
    roll fails, or is paused or cancelled while you wait.
    """
    if pause + resume + cancel + dry_run > 1 or (strand and not resume):
        raise typer.BadParameter("give one of --pause, --resume [--strand], --cancel and --dry-run")
    fleet, size = fireyard.Client().fleet, 1 if batch is None else batch
    if dry_run:
        return show_roll_plan(fleet.plan_roll(batch=size), as_json)
    if pause or cancel:
        return _print_state((fleet.pause_roll if pause else fleet.cancel_roll)().state, as_json)
    if resume:
        fleet.resume_roll(batch=batch, may_strand=strand or None)
    else:
        fleet.roll(batch=size)

    def poll() -> tuple[str, str]:
        latest = fleet.status().roll
        assert latest is not None
        return latest.state, latest.reason

    return _follow(poll, "running", ("done",), wait, as_json)


@app.command()
def fence(host: Host, as_json: AsJson = False) -> None:
    """Declare an unresponsive host dead.

    The host's sandboxes become `failed`, so that they can be recovered on other hosts. Confirm that
    the host is off first, or two copies of a sandbox may run.
    """
    show(fireyard.Client().fence_host(host), as_json)
    tell(f"Next, run `fireyard fleet recover {host}`.")


app.command()(recover)


@app.command()
def snapshots(as_json: AsJson = False) -> None:
    """List the kinds of host that stored snapshots need.

    HOSTS is the number of ready hosts that can restore those snapshots.
    """
    columns = "vmm vmm_version cpu_model host_kernel snapshots stored_bytes hosts"
    show_table(fireyard.Client().list_snapshot_groups(), columns, as_json)


@app.command()
def keys(as_json: AsJson = False) -> None:
    """List the platform's keys and CAs, by fingerprint.

    Also shows which hosts and sandboxes a rotation has not reached yet.
    """
    found = fireyard.Client().fleet.keys()
    if as_json:
        return show(found, as_json)
    print(table(found.keys, "name fingerprint next_fingerprint rotated_at"))
    return print(f"\n{_describe_pending(found) or 'Every host uses the current keys.'}")


@app.command()
def rotate(
    what: Annotated[
        Literal["link-authority", "guest-authority", "token-seed", "master-key"],
        typer.Argument(
            help="The worker CA (link-authority), the egress CA (guest-authority), the seed "
            "that tokens are derived from, or the key that encrypts stored secrets."
        ),
    ],
    finish: Annotated[
        bool,
        typer.Option(
            "--finish", help="For guest-authority: switch to the new CA, and drop the old CA."
        ),
    ] = False,
    now: Annotated[
        bool,
        typer.Option(
            "--now", help="For guest-authority: replace the CA in one step, after a leak."
        ),
    ] = False,
    wait: Wait = True,
) -> None:
    """Rotate one of the platform's keys or CAs.

    Read runbooks/key-rotation.md first: it describes the effect of each rotation.
    """
    if finish + now > (what == "guest-authority"):
        raise typer.BadParameter(
            "give at most one of --finish and --now, and only with guest-authority"
        )
    fleet = fireyard.Client().fleet
    after = fleet.rotate(what, step="finish" if finish else "now" if now else None)
    is_begun = any(key.name == what and key.next_fingerprint for key in after.keys)
    if is_begun:
        tell(
            "Guests will trust both the old and the new egress CA. "
            "Later, run: fireyard fleet rotate guest-authority --finish"
        )

    def poll() -> tuple[str, str]:
        found = fleet.keys()
        behind = found.hosts_behind if what.endswith("authority") else found.sandboxes_behind
        if behind and what != "master-key":
            return "spreading", _describe_pending(found)
        return "begun" if is_begun else "rotated", ""

    _follow(poll, "spreading", ("begun", "rotated"), wait)


app.command()(demand)
app.command()(simulate)


def _describe_pending(found: "KeyStatus") -> str:
    hosts = [f"hosts {cell(found.hosts_behind)}"] if found.hosts_behind else []
    gateways = [f"{counted(found.sandboxes_behind, 'sandbox')}"] if found.sandboxes_behind else []
    return f"Waiting for {' and '.join(hosts + gateways)}." if hosts or gateways else ""


def _print_state(state: str, as_json: bool) -> None:
    print(json.dumps({"state": state}) if as_json else state)


def _follow(
    poll: Callable[[], tuple[str, str]],
    in_progress: str,
    success_states: tuple[str, ...],
    wait: bool,
    as_json: bool = False,
) -> None:
    """Poll until the state is not `in_progress`, then print the state and exit.

    `poll` returns a state and a progress message. Each new message goes to stderr.
    """
    last_message = None
    while True:
        state, message = poll()
        if message and message != last_message:
            tell(last_message := message)
        if state != in_progress or not wait:
            _print_state(state, as_json)
            raise typer.Exit(0 if state in (in_progress, *success_states) else 1)
        time.sleep(_POLL_SECONDS)
