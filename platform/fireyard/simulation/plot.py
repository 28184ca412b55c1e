"""A report's timeline, drawn for a terminal."""

import plotext  # type: ignore[import-untyped]

from fireyard.simulation.report import Period, Report

_HOSTS_ROWS = 18
_CREATES_ROWS = 11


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
        "x refused": [_percent(period.refusals, period) for period in timeline],
    }
    hours = [period.hour for period in timeline]
    text = "\n".join(
        _chart(title, hours, lines, width, rows)
        for title, lines, rows in (
            ("Hosts", hosts, _HOSTS_ROWS),
            ("Percent of creates", creates, _CREATES_ROWS),
        )
    )
    return text if has_colour else str(plotext.uncolorize(text))


def _chart(
    title: str, hours: list[float], lines: dict[str, list[float]], width: int, rows: int
) -> str:
    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, rows)
    figure.theme("simple")
    figure.title(f"{title}:  {'   '.join(lines)}")
    figure.label("hours", axis="x")
    figure.ruler("y").lim(0, max(1, *(max(values) for values in lines.values())))
    for label, values in lines.items():
        figure.draw(figure.signal(hours, values, marker=label[0]))
    return str(figure.build().string())


def _percent(count: int, period: Period) -> float:
    return 100 * count / period.creates if period.creates else 0.0
