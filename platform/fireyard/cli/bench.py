"""`fireyard bench`: measure a platform's performance."""

import signal
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fireyard.cli.display import aligned, progress, show, tell
from fireyard.cli.options import AsJson

if TYPE_CHECKING:
    from fireyard.bench.results import Row

_LONGEST_SOAK_MINUTES = 24 * 60


class Suite(StrEnum):
    """The benchmark suites, by their names on the command line."""

    WARM_CREATE = "warm-create"
    RESTORE = "restore"
    SUSPEND = "suspend"
    STORAGE = "storage"
    HISTORY = "history"
    TRANSFER = "transfer"
    BULK_LOAD = "bulk-load"
    TREES = "trees"
    COMPOSE = "compose"
    FOOTPRINT = "footprint"
    NEIGHBOURS = "neighbours"
    GATEWAY = "gateway"
    SCALE = "scale"
    BURSTS = "bursts"
    IMAGES = "images"
    NOISY_TENANTS = "noisy-tenants"
    NOISY_GUESTS = "noisy-guests"
    SOAK = "soak"


def bench(
    suites: Annotated[
        list[Suite] | None,
        typer.Argument(
            metavar="[SUITE]...", help=f"Any of {', '.join(Suite)}. Default: all but soak."
        ),
    ] = None,
    quick: Annotated[
        bool,
        typer.Option(
            "--quick", help="Take few samples, with little data, only to check that it runs."
        ),
    ] = False,
    soak_minutes: Annotated[float, typer.Option(help="How long the soak suite runs.")] = 20,
    first_release: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="A checkout of release 0.1.0, which is the baseline of the bursts suite.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a platform's performance against baselines.

    Exits 1 if a suite fails or a target is missed.
    """
    if not 0 < soak_minutes <= _LONGEST_SOAK_MINUTES:
        limit = f"it must be above 0, and at most {_LONGEST_SOAK_MINUTES}"
        raise typer.BadParameter(limit, param_hint="--soak-minutes")
    from fireyard.bench.run import run_suites
    from fireyard.bench.target import Effort

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    chosen = dict.fromkeys(suites or [suite for suite in Suite if suite != Suite.SOAK])
    report = run_suites(chosen, Effort(quick, soak_minutes, first_release), progress)
    if as_json:
        show(report, as_json)
    else:
        heading = ["MEASURE", "FIREYARD", "BASELINE", "RATIO", "TARGET", ""]
        print(aligned([heading, *map(_cells, report.rows)]))
        print(f"\nOn {report.machine}.")
        if any(row.is_emulated for row in report.rows):
            print("* Measured in software emulation, which does not predict the time on hardware.")
        if quick:
            print("A quick run has too few samples to quote.")
    for name, reason in report.not_measured.items():
        tell(f"Not measured: {name}. {reason}")
    for name, reason in report.failed.items():
        tell(f"FAILED: {name}. {reason}")
    for row in report.missed:
        cause = f" {row.failures} of its requests failed." if row.failures else ""
        tell(f"MISSED: {row.measure}.{cause}")
    raise typer.Exit(1 if report.failed or report.missed else 0)


def _cells(row: "Row") -> list[str]:
    sign, bound = ("<=", row.at_most) if row.at_most else (">=", row.at_least)
    return [
        row.measure,
        f"{_number(row.value)} {row.unit}{' *' if row.is_emulated else ''}",
        f"{_number(row.baseline.value)} {row.baseline.name}" if row.baseline else "-",
        "-" if row.ratio is None else f"{row.ratio:.2f}",
        f"{sign} {bound:g}" if bound else "-",
        {True: "met", False: "MISSED", None: ""}[row.is_met],
    ]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
