"""`fireyard fleet top`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fireyard
from fireyard.cli.display import aligned, cell, show, tell
from fireyard.cli.options import AsJson
from fireyard.cli.timing import Over, parse_seconds

if TYPE_CHECKING:
    from fireyard.model.load import Load, TopEntry

_FIGURES = ["CPU%", "MEM_MIB", "DISK_MIB", "DISK_MB/S", "NET_MB/S", "DENIED/S"]


def top(
    by: Annotated[
        Literal["host", "tenant", "sandbox"], typer.Option(help="What each row stands for.")
    ] = "sandbox",
    sort: Annotated[
        Literal["cpu", "memory", "disk", "network", "denied"],
        typer.Option(help="The figure to sort by. `disk` and `network` sort by traffic."),
    ] = "cpu",
    host: Annotated[str | None, typer.Option(help="Show only this host's sandboxes.")] = None,
    organisation: Annotated[
        str | None, typer.Option("--org", help="Show only this organisation's sandboxes.")
    ] = None,
    over: Over = "30s",
    limit: Annotated[int, typer.Option("--limit", "-n", help="How many rows to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show who is using CPU, memory, disk and network now.

    CPU% is 100 for each busy core. Exits 1 if no host could be measured.
    """
    found = fireyard.Client().fleet.top(
        by,
        sort=sort,
        host=host,
        organisation=organisation,
        seconds=parse_seconds("over", over) or 0,
        limit=limit,
    )
    if as_json:
        show(found, as_json)
    else:
        print(_table(found.items, by))
    if found.unmeasured_hosts:
        tell(f"These hosts did not answer, and are left out: {cell(found.unmeasured_hosts)}")
        raise typer.Exit(0 if found.items else 1)


def _table(entries: Iterable["TopEntry"], by: str) -> str:
    context = ["organisation", "host"] if by == "sandbox" else ["sandboxes"]
    rows = [
        [entry.name, *_figures(entry), *(cell(getattr(entry, name)) for name in context)]
        for entry in entries
    ]
    return aligned([[by.upper(), *_FIGURES, *map(str.upper, context)], *rows])


def _figures(load: "Load") -> list[str]:
    return [
        f"{load.cpu_percent:.0f}",
        str(load.memory_mib),
        str(load.disk_mib),
        f"{load.rank('disk') / 1e6:.2f}",
        f"{load.rank('network') / 1e6:.2f}",
        f"{load.denied_per_second:.1f}",
    ]
