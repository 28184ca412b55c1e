"""Read a demand trace: a CSV file of times, and the number of sandboxes at each time."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import chardet

from fireyard.model import limits
from fireyard.model.errors import InvalidRequestError
from fireyard.model.fields import Model
from fireyard.simulation.cells import Cell, DateOrder, DecimalMark, is_number, is_time, read_numbers
from fireyard.simulation.clock import Clock
from fireyard.simulation.columns import SAMPLED_LINES, Columns, Row, choose_columns, split_header
from fireyard.simulation.patterns import Curve, Point
from fireyard.simulation.scenario import invalid_input
from fireyard.simulation.times import SHORTEST_SECONDS, read_times

# With more candidates, a short file in Windows-1252 is often taken for another code page.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)
_DELIMITERS = "\t;|,"
_SUMMARY = re.compile(
    r"((grand |sub)?totals?|sum|summe|gesamt|average|avg|mean|max(imum)?|min(imum)?|peak)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Hints:
    """The user's choices for reading a trace."""

    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    time_column: str | None = None
    columns: Sequence[str] = ()
    by_memory: bool = False
    """If the trace has a column of memory, measure the demand in sandboxes of the mean size."""


class Reading(Model):
    """How a trace's file was understood."""

    rows: int
    time_columns: list[str]
    times_are: str
    sandbox_columns: list[str]
    peak_sandboxes: float
    mean_memory_mib: float | None
    """Set if the demand was taken from the column of memory."""
    clock: Clock
    seconds: int
    blank_lines: list[int]
    """Lines that were skipped, because they have a time and no number of sandboxes."""
    summary_lines: list[int]
    """Lines that were skipped, because they are totals or averages."""


class Trace(list[Point]):
    """A demand curve that was read from a file."""

    def __init__(self, curve: Curve, reading: Reading) -> None:
        super().__init__(curve)
        self.reading = reading


def read_trace(path: Path, hints: Hints | None = None) -> Trace:
    """Return the demand curve in a CSV file.

    Raises `InvalidRequestError`, with the file and the line, if the trace is invalid or ambiguous.
    """
    with path.open("rb") as file:
        content = file.read(limits.TRACE_BYTES + 1)
    try:
        return _parse(_decode(content), hints or Hints())
    except InvalidRequestError as error:
        raise invalid_input(f"{path}: {error}") from None


def _decode(content: bytes) -> str:
    if len(content) > limits.TRACE_BYTES:
        raise invalid_input(f"a trace may have {limits.TRACE_BYTES // limits.MIB} MiB at most.")
    detected = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=limits.TRACE_BYTES)
    if detected["encoding"] is None:
        raise invalid_input("this is not a text file; save it as CSV in UTF-8.")
    # A damaged character does no harm in a title, and is reported with its line in a number.
    return content.decode(detected["encoding"], errors="replace")


def _parse(text: str, hints: Hints) -> Trace:
    delimiter = _find_delimiter(text)
    header, rows = split_header(list(_rows(text, delimiter)), hints.columns)
    _require_two(rows)
    columns = choose_columns(header, rows[0], hints.time_column, hints.columns)
    _reject_extra_cells(rows, (header or rows[0]).list_filled()[-1] + 1)
    summary = {row.line for row in rows if _is_summary(row, columns)}
    blank = {row.line for row in rows if not any(row.cell(i).text for i in columns.counts)}
    timed = [row for row in rows if row.line not in summary]
    skipped = summary | blank
    rows = [row for row in rows if row.line not in skipped]
    _require_two(rows)

    def name(index: int) -> str:
        return header.cells[index] if header else f"column {index + 1}"

    # Spreadsheets put commas between cells only where the decimal mark is a point.
    usual: DecimalMark | None = "point" if delimiter == "," else None
    cells = [cell for cell in _time_cells(timed, columns.times) if cell.line not in blank]
    _require_filled(cells, name(columns.times[0]), "delete the line")
    times = read_times(cells, name(columns.times[0]), hints.decimal, usual, hints.date_order)
    demand = sandboxes = _add_up(rows, columns.counts, hints.decimal, usual)
    mean_mib = None
    if hints.by_memory and columns.memory is not None:
        memory_cells = [row.cell(columns.memory) for row in rows]
        _require_filled(memory_cells, name(columns.memory), "give --sandbox-memory-mib")
        memory = read_numbers(memory_cells, hints.decimal, usual)
        if sum(memory) and sum(sandboxes):
            mean_mib = sum(memory) / sum(sandboxes)
            demand = [mib / mean_mib for mib in memory]
    curve = _curve(cells, times.seconds, demand)
    reading = Reading(
        rows=len(rows),
        time_columns=list(map(name, columns.times)),
        times_are=times.meaning,
        sandbox_columns=list(map(name, columns.counts)),
        peak_sandboxes=max(sandboxes),
        mean_memory_mib=mean_mib,
        clock=times.clock,
        seconds=curve[-1].seconds,
        blank_lines=sorted(blank - summary),
        summary_lines=sorted(summary),
    )
    return Trace(curve, reading)


def _find_delimiter(text: str) -> str:
    """Return the delimiter. A comma is tried last, as it also appears in numbers and dates."""
    lines = islice(filter(str.strip, io.StringIO(text, newline=None)), SAMPLED_LINES)
    unquoted = [re.sub(r'"[^"]*"', "x", line).strip() for line in lines]
    found = {mark: sum(mark in line for line in unquoted) for mark in _DELIMITERS}
    return next(mark for mark in _DELIMITERS if 2 * found[mark] >= max(found.values()))


def _rows(text: str, delimiter: str) -> Iterator[Row]:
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
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error:
        raise invalid_input(
            f"line {line}: a line may have {limits.TRACE_LINE_CHARACTERS:,} characters; "
            "is a quote left open?"
        ) from None


def _is_comment(cells: list[str]) -> bool:
    """Return whether a row is a comment, and not data with a spreadsheet error such as #REF!."""
    return cells[0].startswith("#") and not any(map(is_number, cells))


def _require_two(rows: list[Row]) -> None:
    if len(rows) < 2:
        raise invalid_input(
            "a trace needs two rows or more, each with a time and a number of sandboxes."
        )


def _require_filled(cells: list[Cell], column: str, alternative: str) -> None:
    if empty := next((cell for cell in cells if not cell.text), None):
        raise invalid_input(
            f"line {empty.line}: `{column[:40]}` is empty. Fill in the cell, or {alternative}."
        )


def _reject_extra_cells(rows: list[Row], width: int) -> None:
    for row in rows:
        if extra := next(filter(None, row.cells[width:]), None):
            raise Cell(row.line, extra).problem("is a cell too many; quote a number with a comma")


def _is_summary(row: Row, columns: Columns) -> bool:
    is_labelled = any(map(_SUMMARY.match, row.cells))
    return is_labelled and not any(is_time(row.cell(index).text) for index in columns.times)


def _time_cells(rows: list[Row], indexes: list[int]) -> list[Cell]:
    """Return each row's time. With two columns, an empty date repeats the date above it."""
    if len(indexes) == 1:
        return [row.cell(indexes[0]) for row in rows]
    cells, date = [], ""
    for row in rows:
        date, time = row.cell(indexes[0]).text or date, row.cell(indexes[1]).text
        cells.append(Cell(row.line, f"{date} {time}{':00' if time.isdecimal() else ''}".strip()))
    return cells


def _add_up(
    rows: list[Row], indexes: list[int], decimal: DecimalMark | None, usual: DecimalMark | None
) -> list[float]:
    """Return each row's number of sandboxes. An empty cell beside a number counts as zero."""
    totals = {row.line: 0.0 for row in rows}
    for index in indexes:
        cells = [cell for row in rows if (cell := row.cell(index)).text]
        for cell, count in zip(cells, read_numbers(cells, decimal, usual), strict=True):
            totals[cell.line] += count
            if totals[cell.line] > limits.SIMULATED_SANDBOXES:
                limit = limits.SIMULATED_SANDBOXES
                raise cell.problem(f"is above the limit of {limit:,} sandboxes")
    return list(totals.values())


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
    if curve[-1].seconds < SHORTEST_SECONDS:
        raise rows[-1][0].problem("ends the trace within a minute; times are seconds or dates")
    return curve
