"""A demand trace: a CSV file of times, and the sandboxes that existed at each."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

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
from fireyard.simulation.scenario import refusal

_DELIMITERS = "\t;|,"
_SAMPLED_LINES = 200
_SHORTEST_SECONDS = 60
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
    with path.open("rb") as file:
        content = file.read(limits.TRACE_BYTES + 1)
    try:
        return _parse(content, decimal, date_order)
    except InvalidRequestError as error:
        raise refusal(f"{path}: {error}") from None


def _parse(content: bytes, decimal: DecimalMark | None, date_order: DateOrder | None) -> Curve:
    if len(content) > limits.TRACE_BYTES:
        raise refusal(f"a trace may have {limits.TRACE_BYTES // limits.MIB} MiB at most.")
    text = content.decode(json.detect_encoding(content), errors="replace")
    if "\0" in text:
        raise refusal("this is not a text file; save it as CSV.")
    delimiter = _find_delimiter(text)
    times, counts, unit_seconds = _find_columns(list(_rows(text, delimiter)))
    # Spreadsheets put commas between cells only where the decimal mark is a point.
    usual: DecimalMark | None = "point" if delimiter == "," else None
    if is_number(times[0].text):
        seconds = [number * unit_seconds for number in read_numbers(times, decimal, usual)]
    else:
        seconds = read_moments(times, date_order)
    sandboxes = read_numbers(counts, decimal, usual)
    for cell, count in zip(counts, sandboxes, strict=True):
        if count > limits.SIMULATED_SANDBOXES:
            raise cell.problem(f"is above the limit of {limits.SIMULATED_SANDBOXES:,} sandboxes")
    return _curve(times, seconds, sandboxes)


def _find_delimiter(text: str) -> str:
    """A comma comes last, since it also appears within numbers and dates."""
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
                raise refusal(f"line {line}: a trace may have {limits.TRACE_LINES:,} lines.")
            if max(map(len, cells), default=0) > limits.TRACE_CELL_CHARACTERS:
                raise csv.Error
            cells = [" ".join(cell.split()) for cell in cells]
            if any(cells) and not cells[0].startswith("#"):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise refusal(
            f"line {line}: a cell may have {limits.TRACE_CELL_CHARACTERS} characters; "
            "is a quote left open?"
        ) from None


def _find_columns(rows: list[_Row]) -> _Columns:
    start = next((index for index, row in enumerate(rows[:_SAMPLED_LINES]) if _is_data(row)), None)
    if start is None or len(rows) - start < 2:
        raise refusal("a trace needs two rows or more, each with a time and a number of sandboxes.")
    above = rows[start - 1] if start else None
    header = above if above and len(_filled(above)) > 1 else None
    if above and (odd := next(filter(is_number, above.cells), None)):
        raise Cell(above.line, odd).problem("needs a time and a number of sandboxes on its line")
    filled = _filled(header or rows[start])
    names = {index: _words(header.cells[index]) if header else set() for index in filled}
    time_columns = [index for index in filled if names[index] & _TIME_WORDS]
    count_columns = [index for index in filled if names[index] & {"sandboxes"}]
    if len(filled) == 2:
        is_swapped = count_columns == filled[:1] or time_columns == filled[1:]
        time_columns, count_columns = (
            (filled[1:], filled[:1]) if is_swapped else ([filled[0]], [filled[1]])
        )
    if len(count_columns) != 1 or len(time_columns) != 1 or count_columns == time_columns:
        raise refusal(
            f"line {(header or rows[start]).line}: with {len(filled)} columns, a header must name "
            "one `time` and one `sandboxes`."
        )
    for row in rows[start:]:
        if extra := next(filter(None, row.cells[filled[-1] + 1 :]), None):
            raise Cell(row.line, extra).problem("is a cell too many; quote a number with a comma")
    unit = next((_UNITS[word] for word in _UNITS if word in names[time_columns[0]]), 1)
    data = rows[start:]
    return _Columns(_column(data, time_columns[0]), _column(data, count_columns[0]), unit)


def _is_data(row: _Row) -> bool:
    """Titles and a header may come before the first row that holds a time and a number."""
    return any(map(is_number, row.cells)) and sum(map(is_time, filter(None, row.cells))) >= 2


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
