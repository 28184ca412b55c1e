"""Find a trace's header, and the columns that hold its times and its demand."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fireyard.simulation.cells import Cell, is_number, is_time
from fireyard.simulation.scenario import invalid_input

SAMPLED_LINES = 200
UNIT_WORDS = {
    **dict.fromkeys(("ms", "milliseconds"), "milliseconds"),
    **dict.fromkeys(("second", "seconds"), "seconds"),
    **dict.fromkeys(("min", "minute", "minutes"), "minutes"),
    **dict.fromkeys(("h", "hour", "hours"), "hours"),
    **dict.fromkeys(("day", "days"), "days"),
}
"""The unit that each word of a header names."""

_TIME_WORDS = {"time", "timestamp", "date", "datetime"}
_QUALIFIERS = {"utc", "gmt", "local", "of", "day"}
_STATES_ON_A_HOST = ("creating", "running", "paused")


class Row(NamedTuple):
    """The cells of one line that is neither empty nor a comment."""

    line: int
    cells: list[str]

    def cell(self, index: int) -> Cell:
        """Return one cell. A cell past the end of the line is empty."""
        return Cell(self.line, self.cells[index] if index < len(self.cells) else "")

    def list_filled(self) -> list[int]:
        """Return the indexes of the cells that are not empty."""
        return [index for index, cell in enumerate(self.cells) if cell]


class Columns(NamedTuple):
    """The indexes of the columns to read."""

    times: list[int]
    """One column, or a column of dates and then a column of times of day."""
    counts: list[int]
    """The columns that add up to the number of sandboxes."""
    memory: int | None


def split_header(rows: list[Row], wanted: Sequence[str]) -> tuple[Row | None, list[Row]]:
    """Return the header, if any, and the data rows. Titles above the header are dropped."""
    above = None
    for index, row in enumerate(rows[:SAMPLED_LINES]):
        has_wanted = wanted and all(_find_named(row, name) for name in wanted)
        if has_wanted or (_find_times(row) and _find_counts(row)):
            return row, rows[index + 1 :]
        filled = row.list_filled()
        if is_time(row.cells[filled[0]]):
            if len(filled) == 1:
                raise row.cell(filled[0]).problem("needs a second cell beside it")
            if above and any(map(is_number, above.cells)):
                raise above.cell(0).problem("is not a time")
            return above, rows[index:]
        above = row if len(filled) > 1 else None
    return None, []


def choose_columns(
    header: Row | None, first_row: Row, time_name: str | None, count_names: Sequence[str]
) -> Columns:
    """Choose the columns by the user's names, by the header's words, or else by position."""
    filled = (header or first_row).list_filled()
    times, counts = (_find_times(header), _find_counts(header)) if header else ([], [])
    if time_name:
        times = [_require_named(header, time_name)]
    if count_names:
        counts = sorted({_require_named(header, name) for name in count_names})
    if len(filled) == 2 and not (len(times) == 2 and header and _is_date_and_time(header, times)):
        first, second = filled[:1], filled[1:]
        times, counts = (second, first) if counts == first or times == second else (first, second)
        return Columns(times, counts, None)
    if header is None:
        raise invalid_input(
            f"line {first_row.line}: with {len(filled)} columns, the file needs a header that "
            "names one `time` and one `sandboxes`."
        )
    if len(times) != 1 and not _is_date_and_time(header, times):
        raise _unclear(header, times, "time", "--time-column NAME")
    if not count_names and len(counts) != 1 and not _are_states(header, counts):
        raise _unclear(header, counts, "sandboxes", "--column NAME for each column to add up")
    memory = [index for index in filled if {"memory", "mib"} <= words_in(header.cells[index])]
    return Columns(times, counts, memory[0] if len(memory) == 1 and not count_names else None)


def words_in(name: str) -> set[str]:
    """Return the words of a column's name, in lower case."""
    return set(re.findall("[a-z]+", name.lower()))


def _find_times(header: Row) -> list[int]:
    counts = _find_counts(header)
    names = {i: words_in(name) for i, name in enumerate(header.cells) if i not in counts}
    dates = [index for index, words in names.items() if words - _QUALIFIERS == {"date"}]
    clocks = [i for i, words in names.items() if words - _QUALIFIERS in ({"time"}, {"hour"})]
    if len(dates) == len(clocks) == 1:
        return dates + clocks
    named = [index for index, words in names.items() if words & _TIME_WORDS]
    return named or [index for index, words in names.items() if words & UNIT_WORDS.keys()]


def _is_date_and_time(header: Row, times: list[int]) -> bool:
    names = [words_in(header.cells[index]) - _QUALIFIERS for index in times]
    return names in ([{"date"}, {"time"}], [{"date"}, {"hour"}])


def _find_counts(header: Row) -> list[int]:
    names = dict(enumerate(map(words_in, header.cells)))
    counts = [index for index, words in names.items() if "sandboxes" in words]
    states = [index for index, words in names.items() if not words.isdisjoint(_STATES_ON_A_HOST)]
    is_total = len(counts) == 1 and names[counts[0]].isdisjoint((*_STATES_ON_A_HOST, "suspended"))
    return counts if is_total or not _are_states(header, states) else states


def _are_states(header: Row, indexes: list[int]) -> bool:
    """Return whether the columns count `running` sandboxes and other states, each state once."""
    states = [words_in(header.cells[index]).intersection(_STATES_ON_A_HOST) for index in indexes]
    is_one_each = all(len(found) == 1 and states.count(found) == 1 for found in states)
    return {"running"} in states and is_one_each


def _find_named(header: Row, name: str) -> list[int]:
    wanted = " ".join(name.split()).casefold()
    return [index for index in header.list_filled() if header.cells[index].casefold() == wanted]


def _require_named(header: Row | None, name: str) -> int:
    if header is None:
        raise invalid_input(f"the file has no header, so no column is named {name!r}.")
    if len(found := _find_named(header, name)) != 1:
        raise invalid_input(
            f"line {header.line}: {'more than one' if found else 'no'} column is named {name!r}. "
            f"The columns are {_list_names(header, header.list_filled())}."
        )
    return found[0]


def _unclear(header: Row, found: list[int], subject: str, option: str) -> Exception:
    cause = (
        f"the columns {_list_names(header, found)} could each hold the {subject}"
        if found
        else f"none of the columns {_list_names(header, header.list_filled())} is named `{subject}`"
    )
    return invalid_input(f"line {header.line}: {cause}. Give {option}.")


def _list_names(header: Row, indexes: list[int]) -> str:
    names = [repr(header.cells[index][:40]) for index in indexes]
    return ", ".join(names[:20]) + (" and more" if len(names) > 20 else "")
