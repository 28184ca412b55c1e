"""`fireyard fleet simulate`: replay demand through the autoscaler, offline."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

from fireyard.cli.display import progress, show
from fireyard.cli.options import AsJson

_MAX_REJECTED_PERCENT = 0.1
_MOST_MIB = 2**30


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
    host_sandboxes: Annotated[
        int | None,
        typer.Option(
            help="The most sandboxes on a host. Default: 220, or 1000 if memory is given."
        ),
    ] = None,
    instance_type: Annotated[
        str | None,
        typer.Option(help="Sets a host's memory and price: m6id.metal or m8id.2xlarge."),
    ] = None,
    host_memory_mib: Annotated[
        int | None,
        typer.Option(min=1, max=_MOST_MIB, help="The memory that a host has for sandboxes."),
    ] = None,
    sandbox_memory_mib: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=_MOST_MIB,
            help="A sandbox's memory. Default: from the trace's `memory_mib` column, or 512.",
        ),
    ] = None,
    host_price: Annotated[
        float | None, typer.Option(help="The price of a host for one hour, in any currency.")
    ] = None,
    boot_seconds: Annotated[
        float | None,
        typer.Option(help="How long a host takes to boot. Short for --set host_boot_seconds=N."),
    ] = None,
    min_hosts: Annotated[int, typer.Option(help="The host group's minimum size.")] = 1,
    max_hosts: Annotated[int, typer.Option(help="The host group's maximum size.")] = 10_000,
    pool_min: Annotated[int, typer.Option(help="The warm pool's minimum size.")] = 1,
    pool_max: Annotated[int, typer.Option(help="The warm pool's maximum size.")] = 1000,
    floor: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FROM..UNTIL=HOSTS",
            help="A timed minimum fleet size, like 11:30..14:00=12 or 2h..5h=12. Repeatable.",
        ),
    ] = None,
    pool_schedule: Annotated[
        list[str] | None,
        typer.Option(
            help="A weekly window with a higher pool minimum, like "
            "'mon-fri 08:00-18:00 Europe/Paris=50'. Repeatable."
        ),
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="When the demand starts, like 2031-05-01T09:00Z. Default: the trace's first time.",
        ),
    ] = None,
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
    compare: Annotated[
        str | None,
        typer.Option(
            metavar="NAME=VALUE,...",
            help="Add a row for each value of a setting, or of min-hosts, max-hosts, pool-min or "
            "pool-max.",
        ),
    ] = None,
    is_recommending: Annotated[
        bool, typer.Option("--recommend", help="Search for the cheapest settings that are enough.")
    ] = False,
    max_rejected_percent: Annotated[
        float | None,
        typer.Option(help="The target of --recommend, as a share of creates. Default: 0.1."),
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A column of the trace that counts sandboxes. Repeat to add up."
        ),
    ] = None,
    time_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column of the trace that has the times.")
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
    from fireyard.cli import simulate_options as options
    from fireyard.cli.simulate_output import print_report
    from fireyard.simulation.clock import Clock
    from fireyard.simulation.patterns import Pattern
    from fireyard.simulation.recommend import MOST_RUNS, recommend
    from fireyard.simulation.replay import check_size, replay
    from fireyard.simulation.report import outcome_of, summarise
    from fireyard.simulation.scenario import Scenario
    from fireyard.simulation.trace import Hints, read_trace

    policy = options.parse_policy(settings, boot_seconds)
    target = _choose_target(is_recommending, max_rejected_percent)
    shape = options.from_options(
        Pattern, pattern=pattern, sandboxes=sandboxes, hours=hours, burst_percent=burst_percent
    )
    if trace and shape.model_fields_set:
        option = options.as_option(min(shape.model_fields_set))
        raise typer.BadParameter("it shapes a pattern, not a trace", param_hint=option)
    if (column or time_column) and not trace:
        raise typer.BadParameter("--column and --time-column need a trace")
    if instance_type is not None:
        host_type = options.parse_host_type(instance_type)
        host_memory_mib = host_memory_mib or host_type.memory_mib
        host_price = host_type.price if host_price is None else host_price
    if sandbox_memory_mib and not host_memory_mib:
        raise typer.BadParameter("--sandbox-memory-mib needs --instance-type or --host-memory-mib")

    by_memory = bool(host_memory_mib and not sandbox_memory_mib)
    hints = Hints(decimal, date_order, time_column, column or (), by_memory)
    recorded = read_trace(trace, hints) if trace else None
    curve, reading = (recorded, recorded.reading) if recorded else (shape.curve(seed), None)
    clock = options.parse_start(start) if start else reading.clock if reading else Clock()
    sandbox_mib = sandbox_memory_mib or (reading.mean_memory_mib if reading else None)
    scenario = options.from_options(
        Scenario,
        seed=seed,
        host_sandboxes=options.count_slots(host_memory_mib, sandbox_mib, host_sandboxes),
        min_hosts=min_hosts,
        max_hosts=max_hosts,
        pool_min=pool_min,
        pool_max=pool_max,
        lifetime_seconds=lifetime_seconds,
        refill_seconds=refill_seconds,
        moves_per_minute=moves_per_minute,
        host_price=host_price,
        floor=[options.parse_floor(text, clock, curve[-1].seconds) for text in floor or []],
        pool_schedule=[options.parse_pool_schedule(text) for text in pool_schedule or []],
        clock=clock,
    )
    variants = [] if compare is None else options.parse_comparison(compare, scenario, policy)
    runs = len(variants) + (1 if target is None else MOST_RUNS)
    check_size(curve, scenario, runs)

    with progress(f"Running up to {runs} simulations") if runs > 1 else nullcontext():
        given = replay(curve, scenario, policy)
        report = summarise(given, scenario, policy)
        report.trace = reading
        for variant in variants:
            other = replay(curve, variant.scenario, variant.policy)
            report.compared.append(outcome_of(variant.name, other.autoscaled, given, scenario))
        if target is not None:
            report.recommendation = recommend(given, scenario, policy, target)
    if as_json:
        show(report, as_json)
    else:
        print_report(report)


def _choose_target(is_recommending: bool, percent: float | None) -> float | None:
    """Return the percentage of creates that --recommend may reject, or None if it is not asked."""
    if percent is None:
        return _MAX_REJECTED_PERCENT if is_recommending else None
    if not (is_recommending and 0 <= percent <= 100):
        raise typer.BadParameter(
            "give a number from 0 to 100, and --recommend", param_hint="--max-rejected-percent"
        )
    return percent
