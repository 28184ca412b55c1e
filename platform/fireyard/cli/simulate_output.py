"""The text that `fireyard fleet simulate` prints. Import this module only when the command runs."""

import shlex
import shutil
import sys

from fireyard.cli.display import cell, show, table
from fireyard.simulation.plot import plot
from fireyard.simulation.report import Recommendation, Report
from fireyard.simulation.trace import Reading

_COLUMNS = "fleet warm_hit_percent refusals refusal_percent host_hours{} times_perfect peak_hosts"
_PLOT_COLUMNS = (70, 160)
_LISTED_LINES = 10


def print_report(report: Report) -> None:
    """Print how the inputs were read, the plot, the settings, and a row for each fleet."""
    narrowest, widest = _PLOT_COLUMNS
    width = min(max(shutil.get_terminal_size().columns, narrowest), widest)
    print(plot(report, width, has_colour=sys.stdout.isatty()))
    show(report.policy, as_json=False)
    print()
    for line in [*(_describe_trace(report.trace) if report.trace else []), *_describe_run(report)]:
        print(cell(line))
    advice = report.recommendation
    choices = [choice.outcome for choice in advice.choices if choice.options] if advice else []
    fleets = [report.autoscaled, *report.compared, *choices, report.perfect, report.fixed]
    print()
    print(table(fleets, _COLUMNS.format("" if report.scenario.host_price is None else " cost")))
    if advice:
        print()
        print("\n".join(_describe_advice(advice)))


def _describe_trace(reading: Reading) -> list[str]:
    times, counts = " and ".join(reading.time_columns), " + ".join(reading.sandbox_columns)
    lines = [
        f"Read {reading.rows:,} rows, with `{times}` as {reading.times_are}.",
        f"The demand is `{counts}`, which peaks at {reading.peak_sandboxes:,.0f}.",
    ]
    if mib := reading.mean_memory_mib:
        lines.append(
            f"Hosts are filled by the column of memory. A sandbox averages {mib:,.0f} MiB."
        )
    for cause, skipped in (
        ("have no number of sandboxes", reading.blank_lines),
        ("are totals", reading.summary_lines),
    ):
        if skipped:
            more = f" and {len(skipped) - _LISTED_LINES:,} more" if skipped[_LISTED_LINES:] else ""
            listed = ", ".join(map(str, skipped[:_LISTED_LINES]))
            lines.append(f"Skipped the lines that {cause}: {listed}{more}.")
    return lines


def _describe_run(report: Report) -> list[str]:
    scenario = report.scenario
    clock, price = scenario.clock, scenario.host_price
    pricing = ". Add --host-price to see costs" if price is None else f", at {price:g} an hour"
    return [
        f"{report.creates:,} creates in {report.hours:g} hours from {clock.label(0)} UTC, "
        f"seed {scenario.seed}.",
        f"A host fits {scenario.host_sandboxes:,} sandboxes{pricing}.",
        *(
            f"The minimum is {floor.hosts:,} hosts from {clock.label(floor.from_seconds)} "
            f"for {(floor.until_seconds - floor.from_seconds) / 3600:.3g} hours."
            for floor in scenario.floor
        ),
    ]


def _describe_advice(advice: Recommendation) -> list[str]:
    target = f"at most {advice.max_rejected_percent:g}% of creates"
    if advice.problem:
        return [f"No settings were found that reject {target}. {advice.problem}"]
    lines = [f"To reject {target}, cheapest first:"]
    for number, choice in enumerate(advice.choices, start=1):
        options = f" ({shlex.join(choice.options)})" if choice.options else ""
        label = "Recommended: " if number == 1 else ""
        lines += [f"{number}. {label}{choice.outcome.fleet}{options}"]
        lines += [f"   {step}" for step in choice.steps]
    return lines
