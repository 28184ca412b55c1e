"""`fireyard fleet simulate`: replay demand through the autoscaler, offline."""

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import typer

from fireyard.cli.display import show, show_table
from fireyard.cli.options import AsJson, parse_pairs

if TYPE_CHECKING:
    from pydantic import BaseModel

    from fireyard.planning.policy import ScalingPolicy
    from fireyard.simulation.report import Report

Settings = TypeVar("Settings", bound="BaseModel")

_COLUMNS = "fleet warm_hit_percent refusals refusal_percent host_hours times_perfect peak_hosts"
_PLOT_COLUMNS = (70, 160)


def simulate(
    trace: Annotated[
        Path | None,
        typer.Argument(help="A CSV file of times and sandbox counts, instead of --pattern."),
    ] = None,
    pattern: Annotated[
        Literal["daily", "bursty", "step"] | None,
        typer.Option(help="The shape of the generated demand. Default: daily."),
    ] = None,
    sandboxes: Annotated[
        int | None, typer.Option(help="The pattern's peak, before bursts. Default: 10000.")
    ] = None,
    hours: Annotated[int | None, typer.Option(help="The pattern's length. Default: 24.")] = None,
    burst_percent: Annotated[
        float | None,
        typer.Option(help="Extra demand for a tenth of the time. Default: 20 if bursty."),
    ] = None,
    seed: Annotated[
        int, typer.Option(help="The random seed. The same seed gives the same result.")
    ] = 1,
    host_sandboxes: Annotated[int, typer.Option(help="How many sandboxes fit on a host.")] = 220,
    boot_seconds: Annotated[
        float | None,
        typer.Option(help="How long a host takes to boot. Short for --set host_boot_seconds=N."),
    ] = None,
    min_hosts: Annotated[int, typer.Option(help="The host group's minimum size.")] = 1,
    max_hosts: Annotated[int, typer.Option(help="The host group's maximum size.")] = 10_000,
    pool_min: Annotated[int, typer.Option(help="The warm pool's minimum size.")] = 1,
    pool_max: Annotated[int, typer.Option(help="The warm pool's maximum size.")] = 1000,
    lifetime_seconds: Annotated[int, typer.Option(help="A sandbox's mean time on a host.")] = 600,
    refill_seconds: Annotated[int, typer.Option(help="The time to start a pooled VM.")] = 2,
    moves_per_minute: Annotated[
        int, typer.Option(help="How many sandboxes leave a draining host each minute.")
    ] = 30,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=VALUE",
            help="An autoscaler setting. The output lists every setting. Repeatable.",
        ),
    ] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None,
        typer.Option(help="The trace's decimal separator, if that is ambiguous."),
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy"] | None,
        typer.Option(help="The order of day and month in the trace, if that is ambiguous."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Simulate the autoscaler, to choose its settings.

    Replays a trace or a generated pattern of demand, and compares the result with a perfect fleet
    and a fixed fleet. No platform is needed.
    """
    from fireyard.simulation.patterns import Pattern
    from fireyard.simulation.replay import replay
    from fireyard.simulation.report import summarise
    from fireyard.simulation.scenario import Scenario
    from fireyard.simulation.trace import read_trace

    policy = _read_policy(settings, boot_seconds)
    scenario = _from_options(
        Scenario,
        seed=seed,
        host_sandboxes=host_sandboxes,
        min_hosts=min_hosts,
        max_hosts=max_hosts,
        pool_min=pool_min,
        pool_max=pool_max,
        lifetime_seconds=lifetime_seconds,
        refill_seconds=refill_seconds,
        moves_per_minute=moves_per_minute,
    )
    shape = _from_options(
        Pattern, pattern=pattern, sandboxes=sandboxes, hours=hours, burst_percent=burst_percent
    )
    if trace and shape.model_fields_set:
        option = _option(min(shape.model_fields_set))
        raise typer.BadParameter("it shapes a pattern, not a trace", param_hint=option)
    curve = read_trace(trace, decimal, date_order) if trace else shape.curve(seed)
    report = summarise(replay(curve, scenario, policy), scenario, policy)
    if as_json:
        show(report, as_json)
    else:
        _print(report)


def _read_policy(settings: list[str] | None, boot_seconds: float | None) -> "ScalingPolicy":
    from fireyard.planning.policy import ScalingPolicy

    values: dict[str, object] = {"host_boot_seconds": boot_seconds}
    for written, value in parse_pairs(settings, "--set").items():
        name = written.lower().replace("-", "_").removeprefix("fireyard_")
        if name not in ScalingPolicy.model_fields:
            known = ", ".join(ScalingPolicy.model_fields)
            raise typer.BadParameter(f"{written!r} is not one of {known}", param_hint="--set")
        values[name] = value
    return _from_options(ScalingPolicy, **values)


def _from_options(model: type[Settings], **options: object) -> Settings:
    from pydantic import ValidationError

    from fireyard.planning.policy import ScalingPolicy

    try:
        return model(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = "".join(map(str, problem["loc"]))
        hint = name and (name if model is ScalingPolicy else _option(name))
        message = problem["msg"].removeprefix("Value error, ")
        raise typer.BadParameter(message, param_hint=hint or None) from None


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _print(report: "Report") -> None:
    from fireyard.simulation.plot import plot

    narrowest, widest = _PLOT_COLUMNS
    width = min(max(shutil.get_terminal_size().columns, narrowest), widest)
    print(plot(report, width, has_colour=sys.stdout.isatty()))
    show(report.policy, as_json=False)
    print(f"\n{report.creates:,} creates in {report.hours:g} hours, seed {report.scenario.seed}\n")
    show_table([report.autoscaled, report.perfect, report.fixed], _COLUMNS, as_json=False)
