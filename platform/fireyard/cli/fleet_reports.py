"""`fireyard fleet objectives` and `fireyard fleet demand`."""

from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import aligned, cell, show, show_table
from fireyard.cli.options import AsJson
from fireyard.cli.spreadsheet import write_csv
from fireyard.cli.timing import Time, parse_time

_GOOD_EVENTS = {"requests": "requests succeed", "creates": "creates take under 1 s"}


def objectives(as_json: AsJson = False) -> None:
    """Show the service level objectives and their error budgets.

    BURN_RATE is how fast the last hour spent the budget. At 1, the budget lasts 30 days.
    """
    found = fireyard.Client().fleet.objectives()
    if as_json:
        return show(found, as_json)
    rows = [
        [
            f"{100 * objective.target:g}% of {_GOOD_EVENTS.get(objective.name, objective.name)}",
            "-" if objective.attained is None else f"{objective.attained:.3%}",
            str(objective.events),
            str(objective.bad_events),
            f"{objective.budget_left:.0%}",
            f"{objective.burn_rate:.1f}",
        ]
        for objective in found.items
    ]
    print(aligned([["OBJECTIVE", "ATTAINED", "EVENTS", "BAD", "BUDGET_LEFT", "BURN_RATE"], *rows]))
    return print(
        f"\nCounted since {cell(found.since)}." if found.since else "\nNothing counted yet."
    )


def demand(
    since: Annotated[
        str, typer.Option(metavar="TIME", help="The start, such as 7d or 2031-05-01.")
    ] = "7d",
    until: Time = None,
    as_json: AsJson = False,
) -> None:
    """Export each minute's demand, as a trace for the simulator."""
    minutes = fireyard.Client().fleet.demand(
        since=parse_time("since", since, ago=True),
        until=parse_time("until", until, ago=True) if until else None,
    )
    if as_json:
        show_table(minutes, "", as_json)
    else:
        write_csv(minutes, "time sandboxes memory_mib")
