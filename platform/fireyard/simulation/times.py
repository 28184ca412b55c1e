"""Interpret a trace's time column: dates, times of day, Unix times, serial dates or durations."""

import re
from typing import NamedTuple

from fireyard.simulation.cells import (
    Cell,
    DateOrder,
    DecimalMark,
    is_number,
    read_moments,
    read_numbers,
)
from fireyard.simulation.clock import Clock
from fireyard.simulation.columns import UNIT_WORDS, words_in

SHORTEST_SECONDS = 60

_DAY_SECONDS = 86_400
_UNITS = {"milliseconds": 1e-3, "seconds": 1, "minutes": 60, "hours": 3600, "days": _DAY_SECONDS}
# Spreadsheets store a date as the days since 1900. These days are in the years 1982 to 2119.
_SERIAL_DAYS = (30_000, 80_000)
_SERIAL_DAY_OF_1970 = 25_569
# The years 2001 to 2096. No number is in this range in two of the units.
_UNIX_SECONDS = (1e9, 4e9)
_UNIX_UNITS = {"seconds": 1, "milliseconds": 1e-3, "microseconds": 1e-6, "nanoseconds": 1e-9}
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?[eE]\+?\d+")


class Times(NamedTuple):
    """A time column, as seconds from any origin."""

    seconds: list[float]
    clock: Clock
    """Starts at the earliest row."""
    meaning: str


def read_times(
    cells: list[Cell],
    name: str,
    decimal: DecimalMark | None,
    usual_decimal: DecimalMark | None,
    date_order: DateOrder | None,
) -> Times:
    """Parse the column. Its `name` may give the unit of times that are numbers."""
    if is_number(cells[0].text):
        unit = next((unit for word, unit in UNIT_WORDS.items() if word in words_in(name)), None)
        return _from_numbers(cells, read_numbers(cells, decimal, usual_decimal), unit)
    first, *others = read_moments(cells, date_order)
    if any(other != first for other in others):
        meaning = "times of day (--date-order would tell the date)"
        return Times(first, Clock.at_time_of_day(min(first)), meaning)
    if not _UNIX_SECONDS[0] <= min(first) <= _UNIX_SECONDS[1]:
        return Times(first, Clock.at_time_of_day(min(first)), "times of day")
    return Times(first, Clock.at_unix_time(min(first)), "dates and times")


def _from_numbers(cells: list[Cell], numbers: list[float], unit: str | None) -> Times:
    first, last = min(numbers), max(numbers)
    for name, scale in _UNIX_UNITS.items():
        if _UNIX_SECONDS[0] <= first * scale <= _UNIX_SECONDS[1]:
            _require_all_digits(cells)
            seconds = [number * scale for number in numbers]
            return Times(seconds, Clock.at_unix_time(first * scale), f"Unix times in {name}")
    is_too_short = round(last - first) < SHORTEST_SECONDS
    could_be_days = unit == "days" if unit else is_too_short
    if could_be_days and _SERIAL_DAYS[0] <= first <= last <= _SERIAL_DAYS[1]:
        seconds = [(number - _SERIAL_DAY_OF_1970) * _DAY_SECONDS for number in numbers]
        return Times(seconds, Clock.at_unix_time(min(seconds)), "a spreadsheet's serial dates")
    if unit is None and first > _UNIX_SECONDS[1]:
        raise cells[0].problem("is not a Unix time; write dates like 2026-03-14 09:30")
    if unit is None and first < last <= 1:
        raise cells[1].problem(
            "looks like a spreadsheet's fraction of a day. Format the column as times and save "
            "the file again, or name the column `days`"
        )
    seconds = [number * _UNITS[unit or "seconds"] for number in numbers]
    clock = Clock.at_time_of_day(min(seconds)) if min(seconds) < _DAY_SECONDS else Clock()
    return Times(seconds, clock, f"elapsed {unit or 'seconds'}")


def _require_all_digits(cells: list[Cell]) -> None:
    """Reject a column of numbers such as 1.79721E+12, which are only accurate to hours."""
    if all(_ROUNDED.fullmatch(cell.text) for cell in cells):
        raise cells[0].problem(
            "is a Unix time that a spreadsheet has rounded. Export the data again, or format "
            "the column as whole numbers before you save the file"
        )
