"""Parse numbers and times as spreadsheets write them.

`1,200` and `03/04/2026` each have two readings. The rest of the column or a command-line option
selects the reading. If neither does, parsing stops with an error.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from fireyard.model import limits
from fireyard.model.errors import InvalidRequestError
from fireyard.simulation.scenario import invalid_input

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["dmy", "mdy"]

# Thousands separators, besides the point and the comma. The last three are the no-break space and
# apostrophe of Excel's MS-DOS and Macintosh formats, which are read as Windows-1252.
_GROUPING = " '\u2019\xff\xca\xd5"
_NUMBERS = {
    mark: re.compile(
        rf"\+?(?P<whole>\d{{0,20}}|[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{2,3}}){{0,6}}[{other}{_GROUPING}]\d{{3}})"
        rf"(?:[{own}](?P<fraction>\d*))?(?:[eE](?P<exponent>[-+]?\d{{1,2}}))?",
        re.ASCII,
    )
    for mark, own, other in (("point", ".", ","), ("comma", ",", "."))
}
_CLOCK = re.compile(
    r"(?<![\d:+])(\d{1,4}):([0-5]\d)(?::([0-5]\d)(?:[.,]\d+)?)?(?: ?([ap])\.?m\.?)?"
    r"(?: ?(?:z|utc|gmt))?(?: ?([-+])(\d\d):?(\d\d)?)?$",
    re.IGNORECASE | re.ASCII,
)
_NUMERIC_DATES = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y")}
_PLAIN_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")


class Cell(NamedTuple):
    """The text of one CSV cell, and its line number."""

    line: int
    text: str

    def problem(self, what: str) -> InvalidRequestError:
        """Return an error that names the line and quotes the cell."""
        return invalid_input(f"line {self.line}: {self.text[:40]!r} {what}.")


def is_number(text: str) -> bool:
    """Return whether the text is a number of zero or more, with either decimal mark."""
    return any(_number(text, mark) is not None for mark in _NUMBERS)


def is_time(text: str) -> bool:
    """Return whether the text is a number, a date or a time of day."""
    return is_number(text) or any(_moment(text, order, {}) is not None for order in _NUMERIC_DATES)


def read_numbers(
    cells: list[Cell], mark: DecimalMark | None, usual_mark: DecimalMark | None
) -> list[float]:
    """Parse a column of numbers.

    `mark` is the user's choice of decimal mark. `usual_mark` is the mark that the file's delimiter
    implies, if any.
    """
    readings = {name: [_number(cell.text, name) for cell in cells] for name in _NUMBERS}
    whole = _complete(readings, mark, cells, "is not a number of zero or more, like the others")
    if (differing := _first_difference(whole, cells)) is None:
        return next(iter(whole.values()))
    # Next to 950, 1.200 means 1200, unless another cell has four digits with no separator.
    plain = [int(cell.text) for cell in cells if cell.text.isdecimal()]
    if plain and 100 <= max(plain) < 1000:
        return max(whole.values(), key=sum)
    if usual_mark:
        return whole[usual_mark]
    raise differing.problem("has two readings; give --decimal point or --decimal comma")


def read_moments(cells: list[Cell], order: DateOrder | None) -> list[list[float]]:
    """Parse a column of dates as Unix times, or of times of day as seconds since midnight.

    Returns each possible reading. The readings differ only in the date of the first cell.
    """
    readings = {name: _moments(cells, name) for name in _NUMERIC_DATES}
    whole = _complete(
        readings, order, cells, "is not a time like the first, or like 2026-03-14 09:30"
    )
    elapsed = {name: [at - moments[0] for at in moments] for name, moments in whole.items()}
    if differing := _first_difference(elapsed, cells):
        raise differing.problem("has two readings; give --date-order dmy or --date-order mdy")
    return list(whole.values())


def _complete(
    readings: dict[str, list[float | None]], chosen: str | None, cells: list[Cell], otherwise: str
) -> dict[str, list[float]]:
    """Return the readings that fit every cell, or raise for the cell that stops the best one."""
    if chosen:
        readings = {chosen: readings[chosen]}
    complete = {
        name: [value for value in values if value is not None]
        for name, values in readings.items()
        if None not in values
    }
    if not complete:
        raise cells[max(values.index(None) for values in readings.values())].problem(otherwise)
    return complete


def _first_difference(readings: dict[str, list[float]], cells: list[Cell]) -> Cell | None:
    rows = zip(cells, *readings.values(), strict=True)
    return next((cell for cell, *values in rows if len(set(values)) > 1), None)


def _number(text: str, mark: str) -> float | None:
    match = _NUMBERS[mark].fullmatch(text)
    if not match or not (match["whole"] or match["fraction"]):
        return None
    whole = "".join(filter(str.isdigit, match["whole"]))
    return float(f"0{whole}.{match['fraction'] or 0}e{match['exponent'] or 0}")


def _moments(cells: list[Cell], order: str) -> list[float | None]:
    """Parse cells as timestamps. The list ends with None at the first unreadable cell."""
    has_date = not _CLOCK.match(cells[0].text)
    days: dict[str, float | None] = {}
    moments: list[float | None] = []
    for cell in cells:
        is_alike = has_date != bool(_CLOCK.match(cell.text))
        moments.append(_moment(cell.text, order, days) if is_alike else None)
        if moments[-1] is None:
            break
        if len(days) > limits.SIMULATED_HOURS:
            raise cell.problem(f"is past the limit of {limits.SIMULATED_HOURS} hours")
    return moments


def _moment(text: str, order: str, days: dict[str, float | None]) -> float | None:
    """Parse one timestamp. `days` caches parsed dates, which a trace repeats many times."""
    clock = _CLOCK.search(text)
    date = text[: clock.start()].rstrip("T") if clock else text
    if date not in days:
        days[date] = 0 if clock and not date else _midnight(date, order)
    midnight = days[date]
    if midnight is None or not clock:
        return midnight
    hours, minutes, seconds, half, sign, zone_hours, zone_minutes = clock.groups(default="")
    hour = int(hours)
    if (half and hour > 12) or (date and hour > 24):
        return None
    if half:
        hour = hour % 12 + (12 if half.lower() == "p" else 0)
    zone = int(f"{sign}1") * (int(zone_hours or 0) * 60 + int(zone_minutes or 0))
    return midnight + (hour * 60 + int(minutes) - zone) * 60 + int(seconds or 0)


def _midnight(date: str, order: str) -> float | None:
    words = " ".join(re.findall(r"[^-/., ]+", date))
    for layout in (*_NUMERIC_DATES[order], *_PLAIN_DATES):
        with suppress(ValueError):
            return datetime.strptime(words, layout).replace(tzinfo=UTC).timestamp()
    return None
