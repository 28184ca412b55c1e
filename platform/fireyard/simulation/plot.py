"""A report's timeline, drawn for a terminal."""

import math

import plotext  # type: ignore[import-untyped]

from fireyard.simulation.report import Period, Report

_HOSTS_ROWS = 18
_CREATES_ROWS = 11
_TICK_MINUTES = (1, 2, 5, 10, 15, 30, 60, 120, 180, 240, 360, 720, 1440, 2880, 5760, 10_080, 20_160)
_COLUMNS_PER_TICK = 14
_MOST_STEPS_UP = 4


def plot(report: Report, width: int, has_colour: bool) -> str:
    """Draw two charts over time: the hosts, and the share of slow or failed creates."""
    timeline = report.timeline
    # Each line has a marker of its own, so that the plot can be read without colour.
    hosts = {
        "- fixed at peak": [float(report.fixed.peak_hosts)] * len(timeline),
        ". perfect forecast": [float(period.perfect_hosts) for period in timeline],
        "# autoscaled": [float(period.hosts) for period in timeline],
    }
    creates = {
        "o not warm": [_percent(period.creates - period.warm_hits, period) for period in timeline],
        "x rejected": [_percent(period.refusals, period) for period in timeline],
    }
    hours = [period.hour for period in timeline]
    text = "\n".join(
        _chart(title, hours, _time_ticks(report, width), lines, (width, rows))
        for title, lines, rows in (
            ("Hosts", hosts, _HOSTS_ROWS),
            ("Percent of creates", creates, _CREATES_ROWS),
        )
    )
    return text if has_colour else str(plotext.uncolorize(text))


def _chart(
    title: str,
    hours: list[float],
    ticks: dict[float, str],
    lines: dict[str, list[float]],
    size: tuple[int, int],
) -> str:
    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(*size)
    figure.theme("simple")
    figure.title(f"{title}:  {'   '.join(lines)}")
    figure.label("UTC", axis="x")
    figure.ruler("x").ticks(list(ticks), list(ticks.values()))
    steps = _whole_steps(max(max(values) for values in lines.values()))
    figure.ruler("y").lim(0, steps[-1])
    figure.ruler("y").ticks(steps, list(map(str, steps)))
    for label, values in lines.items():
        figure.draw(figure.signal(hours, values, marker=label[0]))
    return str(figure.build().string())


def _time_ticks(report: Report, width: int) -> dict[float, str]:
    """Return labels at round times of the simulation's clock, by hours from the start."""
    clock, last = report.scenario.clock, round(report.timeline[-1].hour * 3600)
    most = width // _COLUMNS_PER_TICK
    step = next(60 * minutes for minutes in _TICK_MINUTES if last <= 60 * minutes * most)
    day = "%b %d" if clock.has_dates else "%a"
    layout = day if step >= 86_400 else f"{day} %H:%M" if last > 86_400 else "%H:%M"
    first = clock.round_down(min(step, 86_400) - 1, min(step, 86_400))
    return {at / 3600: f"{clock.at(at):{layout}}" for at in range(first, last + 1, step)}


def _whole_steps(highest: float) -> list[int]:
    """Return round whole numbers from 0 to at least `highest`."""
    steps = (digits * 10**power // 10 for power in range(10) for digits in (10, 20, 25, 50))
    step = next(step for step in steps if highest <= step * _MOST_STEPS_UP)
    return [step * number for number in range(max(math.ceil(highest / step), 1) + 1)]


def _percent(count: int, period: Period) -> float:
    return 100 * count / period.creates if period.creates else 0.0
