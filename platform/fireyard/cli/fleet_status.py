"""`fireyard fleet status`."""

import json
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import aligned, cell, table
from fireyard.cli.options import AsJson
from fireyard.cli.pools import POOL_COLUMNS

_HOST_COLUMNS = (
    "name is_ready has_gateway vmm vmm_version used_sandboxes used_memory_mib memory_mib lost_at "
    "unknown_vms status cause pooled_vms pressure"
)
_WATCH_SECONDS = 2
_EVENTS_SHOWN = 5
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
    """Show hosts, pools, free memory, autoscaling and alerts."""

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
    """Format the fleet's status as tables of hosts, groups and pools, and then a summary."""
    sections = [table(fleet.hosts, _HOST_COLUMNS)]
    if fleet.groups:
        sections.append(table(fleet.groups, "name min_size max_size desired booting outdated"))
    if fleet.pools:
        sections.append(table(fleet.pools, POOL_COLUMNS))
    sections.append(aligned([[name, cell(text)] for name, text in _summarise(fleet)]))
    return "\n\n".join(sections)


def _summarise(fleet: "fireyard.FleetStatus") -> list[tuple[str, str]]:
    room = fleet.headroom
    headroom = (
        f"{room.free_mib} of {room.capacity_mib} MiB free, "
        f"including {room.pooled_mib} MiB that warm pools use"
    )
    if room.refused_mib:
        headroom += f"; {room.refused_mib} MiB of unmet demand in the last minute"
    lines = [
        ("headroom", headroom),
        ("switches", f"growing {fleet.growing}, retiring {fleet.retiring}"),
    ]
    if fleet.floor:
        until = cell(fleet.floor.until)
        lines.append(("floor", f"at least {fleet.floor.hosts} host(s) until {until}"))
    if fleet.decision:
        lines.append(("decision", f"{cell(fleet.decision.at)}  {fleet.decision.reason}"))
    if fleet.roll:
        lines.append(("roll", f"{fleet.roll.state}: {fleet.roll.reason}"))
    lines += [("problem", f"{host.name}: {host.problem}") for host in fleet.hosts if host.problem]
    lines += [("ALERT", f"{name}: {detail}") for name, detail in fleet.alerts.items()]
    return lines + [
        ("dry run" if event.is_dry_run else "event", f"{cell(event.at)}  {event.detail}")
        for event in fleet.events[:_EVENTS_SHOWN]
    ]
