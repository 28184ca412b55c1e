"""CSV output that is safe to open in a spreadsheet."""

import csv
import re
import sys
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import BaseModel

# A spreadsheet would turn such text into a formula, a number, a date or a truth value.
_NOT_READ_AS_TEXT = re.compile(
    r"[^a-z]|(true|false)$|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[\W_]*\d", re.I
)


def write_csv(items: Iterable["BaseModel"], columns: str) -> None:
    """Print the space-separated `columns` of the items. Nothing is printed if fetching fails."""
    names = columns.split()
    rows = [[_cell(getattr(item, name)) for name in names] for item in items]
    csv.writer(sys.stdout, lineterminator="\n").writerows([names, *rows])


def _cell(value: object) -> object:
    if isinstance(value, datetime):
        return f"{value.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"
    if isinstance(value, float):
        return f"{value:.6f}"
    return f"'{value}" if isinstance(value, str) and _NOT_READ_AS_TEXT.match(value) else value
