"""Read a demand trace: a CSV file of times, and the number of sandboxes at each time."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import chardet

from fireyard.model import limits
from fireyard.model.errors import InvalidRequestError
from fireyard.simulation.cells import (
    Cell,
    DateOrder,
    DecimalMark,
    is_number,
    is_time,
    read_moments,
    read_numbers,
)
from fireyard.simulation.patterns import Curve, Point
from fireyard.simulation.scenario import invalid_input

# With more candidates, a short file in Windows-1252 is often taken for another code page.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_DELIMITERS = "\t;|,"
_SAMPLED_LINES = 200
_SHORTEST_SECONDS = 60
# Spreadsheets store a date as the days since 1900. These days are in the years 1982 to 2119.
_SERIAL_DAYS = (30_000, 80_000)
_UNITS = {
    **dict.fromkeys(("ms", "milliseconds"), 0.001),
    **dict.fromkeys(("second", "seconds"), 1),
    **dict.fromkeys(("min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("day", "days"), 86_400),
}
_TIME_WORDS = {"time", "timestamp", "date", "datetime", *_UNITS}


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Columns(NamedTuple):
    times: list[Cell]
    counts: list[Cell]
    unit_seconds: float


def read_trace(
    path: Path, decimal: DecimalMark | None = None, date_order: DateOrder | None = None
) -> Curve:
    """Return the demand curve in a CSV file.

    Raises `InvalidRequestError`, with the file and the line, if the trace is invalid or ambiguous.
    """
    with path.open("rb") as file:
        content = file.read(limits.TRACE_BYTES + 1)
    try:
        return _parse(content, decimal, date_order)
    except InvalidRequestError as error:
        raise invalid_input(f"{path}: {error}") from None


def _parse(content: bytes, decimal: DecimalMark | None, date_order: DateOrder | None) -> Curve:
    if len(content) > limits.TRACE_BYTES:
        raise invalid_input(f"a trace may have {limits.TRACE_BYTES // limits.MIB} MiB at most.")
    detected = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=limits.TRACE_BYTES)
    if detected["encoding"] is None:
        raise invalid_input("this is not a text file; save it as CSV in UTF-8.")
    # A damaged character does no harm in a title, and is reported with its line in a number.
    text = content.decode(detected["encoding"], errors="replace")
    delimiter = _find_delimiter(text)
    times, counts, unit_seconds = _find_columns(list(_rows(text, delimiter)))
    # Spreadsheets put commas between cells only where the decimal mark is a point.
    usual: DecimalMark | None = "point" if delimiter == "," else None
    if is_number(times[0].text):
        seconds = [number * unit_seconds for number in read_numbers(times, decimal, usual)]
        if unit_seconds == 1 and _are_serial_dates(seconds):
            raise times[0].problem(
                "looks like a spreadsheet's serial date. "
                "Format the column as dates and save the file again, or name the column `days`"
            )
    else:
        seconds = read_moments(times, date_order)
    sandboxes = read_numbers(counts, decimal, usual)
    for cell, count in zip(counts, sandboxes, strict=True):
        if count > limits.SIMULATED_SANDBOXES:
            raise cell.problem(f"is above the limit of {limits.SIMULATED_SANDBOXES:,} sandboxes")
    return _curve(times, seconds, sandboxes)


def _are_serial_dates(numbers: list[float]) -> bool:
    """Return whether the numbers look like dates, and are too close together to be seconds."""
    first, last = min(numbers), max(numbers)
    is_in_range = _SERIAL_DAYS[0] <= first < last <= _SERIAL_DAYS[1]
    return is_in_range and round(last - first) < _SHORTEST_SECONDS


def _find_delimiter(text: str) -> str:
    """Return the delimiter. A comma is tried last, as it also appears in numbers and dates."""
    lines = islice(filter(str.strip, io.StringIO(text, newline=None)), _SAMPLED_LINES)
    unquoted = [re.sub(r'"[^"]*"', "x", line).strip() for line in lines]
    found = {mark: sum(mark in line for line in unquoted) for mark in _DELIMITERS}
    return next(mark for mark in _DELIMITERS if 2 * found[mark] >= max(found.values()))


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if line > limits.TRACE_LINES:
                raise invalid_input(f"line {line}: a trace may have {limits.TRACE_LINES:,} lines.")
            if len(delimiter.join(cells)) > limits.TRACE_LINE_CHARACTERS:
                raise csv.Error
            cells = [" ".join(cell.split()) for cell in cells]
            if any(cells) and not _is_comment(cells):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise invalid_input(
            f"line {line}: a line may have {limits.TRACE_LINE_CHARACTERS:,} characters; "
            "is a quote left open?"
        ) from None


def _is_comment(cells: list[str]) -> bool:
    """Return whether a row is a comment, and not data with a spreadsheet error such as #REF!."""
    return cells[0].startswith("#") and not any(map(is_number, cells))


def _find_columns(rows: list[_Row]) -> _Columns:
    header, data = _split_header(rows)
    if len(data) < 2:
        raise invalid_input(
            "a trace needs two rows or more, each with a time and a number of sandboxes."
        )
    filled = _filled(header or data[0])
    times, counts = _named_columns(header) if header else ([], [])
    if len(filled) == 2:
        first, second = filled[:1], filled[1:]
        times, counts = (second, first) if counts == first or times == second else (first, second)
    if len(times) != 1 or len(counts) != 1:
        raise invalid_input(
            f"line {(header or data[0]).line}: with {len(filled)} columns, a header must name "
            "one `time` and one `sandboxes`."
        )
    for row in data:
        if extra := next(filter(None, row.cells[filled[-1] + 1 :]), None):
            raise Cell(row.line, extra).problem("is a cell too many; quote a number with a comma")
    words = _words(header.cells[times[0]]) if header else set()
    unit = next((seconds for word, seconds in _UNITS.items() if word in words), 1)
    return _Columns(_column(data, times[0]), _column(data, counts[0]), unit)


def _split_header(rows: list[_Row]) -> tuple[_Row | None, list[_Row]]:
    """Return the header, if any, and the data rows. Titles above the header are dropped."""
    above = None
    for index, row in enumerate(rows[:_SAMPLED_LINES]):
        if all(_named_columns(row)):
            return row, rows[index + 1 :]
        filled = _filled(row)
        if is_time(row.cells[filled[0]]):
            if len(filled) == 1:
                raise Cell(row.line, row.cells[filled[0]]).problem("needs a second cell beside it")
            if above and any(map(is_number, above.cells)):
                raise Cell(above.line, above.cells[0]).problem("is not a time")
            return above, rows[index:]
        above = row if len(filled) > 1 else None
    return None, []


def _named_columns(header: _Row) -> tuple[list[int], list[int]]:
    """Return the indexes of the columns that are named as times, and as sandboxes."""
    names = dict(enumerate(map(_words, header.cells)))
    counts = [index for index, words in names.items() if "sandboxes" in words]
    times = [index for index, words in names.items() if words & _TIME_WORDS]
    return [index for index in times if index not in counts], counts


def _filled(row: _Row) -> list[int]:
    return [index for index, cell in enumerate(row.cells) if cell]


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _column(rows: list[_Row], index: int) -> list[Cell]:
    return [Cell(row.line, row.cells[index] if index < len(row.cells) else "") for row in rows]


def _curve(times: list[Cell], seconds: list[float], sandboxes: list[float]) -> Curve:
    rows = list(zip(times, seconds, sandboxes, strict=True))
    if seconds == sorted(seconds, reverse=True):
        rows.reverse()
    curve: Curve = []
    for cell, at, count in rows:
        elapsed = round(at - rows[0][1])
        if curve and elapsed <= curve[-1].seconds:
            raise cell.problem(
                "is not a second or more after the time before it; "
                "give times in order, as seconds or as dates in UTC"
            )
        if elapsed > limits.SIMULATED_HOURS * 3600:
            raise cell.problem(f"is past the limit of {limits.SIMULATED_HOURS} hours")
        curve.append(Point(elapsed, count))
    if curve[-1].seconds < _SHORTEST_SECONDS:
        raise rows[-1][0].problem("ends the trace within a minute; times are seconds or dates")
    return curve
