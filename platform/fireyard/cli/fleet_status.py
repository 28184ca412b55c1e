"""`fireyard fleet status`."""

import json
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import starmap
from typing import TYPE_CHECKING, Annotated

import typer

import fireyard
from fireyard.cli.display import aligned, cell
from fireyard.cli.options import AsJson
from fireyard.model.plurals import counted

if TYPE_CHECKING:
    from pydantic import BaseModel

_WIDTH = 100
_LABEL = 10
_WATCH_SECONDS = 2
_EVENTS_SHOWN = 5
_NO_ALERTS = "No alerts. Alerts on rates, such as ApiErrors, appear only in Prometheus."
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Refresh every 2 seconds, until Ctrl-C.")
    ] = False,
    as_json: AsJson = False,
    full: Annotated[
        bool,
        typer.Option("--full", help="With --json: print the whole status, not only the hosts."),
    ] = False,
) -> None:
    """Show alerts, hosts, pools, free memory and autoscaling."""

    def render(fleet: "fireyard.FleetStatus") -> str:
        if not as_json:
            return describe(fleet)
        document = fleet.model_dump(mode="json")
        return json.dumps(document if full else document["hosts"], indent=None if watch else 2)

    if not watch:
        return print(render(fireyard.Client().fleet.status()))
    client = fireyard.Client(retry_seconds=0)
    clear = _CLEAR_SCREEN if sys.stdout.isatty() and not as_json else ""
    with suppress(KeyboardInterrupt):
        while True:
            try:
                print(clear + render(client.fleet.status()), flush=True)
            except fireyard.UnavailableError as error:  # Keep watching through an outage.
                print(clear + cell(error.detail), file=sys.stderr, flush=True)
            time.sleep(_WATCH_SECONDS)
    return None


def describe(fleet: "fireyard.FleetStatus") -> str:
    """Format the alerts, tables of hosts, groups and pools, and a summary, within 100 columns."""
    alerts = [
        _labelled("ALERT", f"{alert.name}: {alert.detail}") + f"\n{'':{_LABEL}}{alert.runbook}"
        for alert in fleet.active_alerts
    ]
    hosts = [
        [host.name, host.health, str(host.used_sandboxes), f"{_share_reserved(host):.0%}"]
        for host in sorted(fleet.hosts, key=lambda host: host.health == "ok")
    ]
    sections = [
        "\n".join(alerts) or _NO_ALERTS,
        aligned([["HOST", "HEALTH", "SANDBOXES", "MEMORY"], *hosts]),
        fleet.groups
        and _table("GROUP", fleet.groups, "min_size max_size desired booting outdated"),
        fleet.pools and _table("POOL", fleet.pools, "target ready starting"),
        "\n".join(starmap(_labelled, _summarise(fleet))),
    ]
    return "\n\n".join(section for section in sections if section)


def _table(title: str, items: Iterable["BaseModel"], columns: str) -> str:
    rows = [[cell(getattr(item, name)) for name in f"name {columns}".split()] for item in items]
    return aligned([[title, *columns.upper().split()], *rows])


def _share_reserved(host: "fireyard.HostInfo") -> float:
    return host.demand_mib / max(host.memory_mib, 1)


def _labelled(label: str, text: str) -> str:
    return textwrap.fill(
        cell(text),
        _WIDTH,
        initial_indent=label.ljust(_LABEL),
        subsequent_indent=" " * _LABEL,
        break_on_hyphens=False,
    )


def _summarise(fleet: "fireyard.FleetStatus") -> list[tuple[str, str]]:
    room = fleet.headroom
    headroom = (
        f"{room.free_mib} of {room.capacity_mib} MiB free, "
        f"including {room.pooled_mib} MiB that warm pools use"
    )
    vmms = Counter(f"{host.vmm} {host.vmm_version}" for host in fleet.hosts)
    lines = [
        ("headroom", headroom),
        *(("vmm", f"{vmm} on {counted(count, 'host')}") for vmm, count in vmms.items()),
        ("switches", f"growing {fleet.growing}, retiring {fleet.retiring}"),
    ]
    if fleet.floor:
        until = cell(fleet.floor.until)
        lines.append(("floor", f"at least {counted(fleet.floor.hosts, 'host')} until {until}"))
    if fleet.decision:
        lines.append(("decision", f"{cell(fleet.decision.at)}  {fleet.decision.reason}"))
    if fleet.roll:
        lines.append(("roll", f"{fleet.roll.state}: {fleet.roll.reason}"))
    lines += [("cause", f"{it.name} is {it.status}: {it.cause}") for it in fleet.hosts if it.cause]
    lines += [("problem", f"{host.name}: {host.problem}") for host in fleet.hosts if host.problem]
    lines += [("problem", f"pool {it.name}: {it.problem}") for it in fleet.pools if it.problem]
    return lines + [
        ("dry run" if event.is_dry_run else "event", f"{cell(event.at)}  {event.detail}")
        for event in fleet.events[:_EVENTS_SHOWN]
    ]
