"""The CLI's output. Control characters in text from users and guests are escaped."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import BaseModel

    from fireyard.model.sandboxes import SandboxInfo


def show(item: "BaseModel", as_json: bool) -> None:
    """Print one item, as JSON or as a line for each field."""
    if as_json:
        print(json.dumps(item.model_dump(mode="json"), indent=2))
    else:
        print(aligned([[name, cell(value)] for name, value in item]))


def show_table(items: Iterable["BaseModel"], columns: str, as_json: bool) -> None:
    """Print items as a table of the space-separated `columns`, or as JSON with every field."""
    if as_json:
        print(json.dumps([item.model_dump(mode="json") for item in items], indent=2))
        return
    print(table(items, columns))


def show_ids(sandboxes: Iterable["SandboxInfo"], as_json: bool) -> None:
    """Print each new sandbox's id on a line, or else print JSON with every field."""
    if as_json:
        show_table(sandboxes, "id", as_json)
    else:
        print(*(sandbox.id for sandbox in sandboxes), sep="\n")


def table(items: Iterable["BaseModel"], columns: str) -> str:
    """Format items as a table. `columns` is a space-separated list of attribute names."""
    rows = [[cell(getattr(item, column)) for column in columns.split()] for item in items]
    return aligned([columns.upper().split(), *rows])


def tell(message: str) -> None:
    """Print a message for people on stderr, which leaves stdout for results."""
    print("\n".join(map(_printable, message.splitlines())), file=sys.stderr)


@contextmanager
def progress(activity: str) -> Iterator[None]:
    """Show a spinner on stderr while the block runs, and then how long the block took."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    started = time.monotonic()
    columns = (SpinnerColumn(), TextColumn(activity), TimeElapsedColumn())
    spinner = Progress(*columns, console=Console(stderr=True), transient=True)
    spinner.add_task(activity)
    if not sys.stderr.isatty():
        tell(f"{activity} ...")
    with spinner if sys.stderr.isatty() else nullcontext():
        yield
    tell(f"{activity}: done in {time.monotonic() - started:.1f} s")


@contextmanager
def reporting_errors(exit_code: int) -> Iterator[None]:
    """Turn an expected failure into one message and an exit code."""
    try:
        yield
    except Exception as error:
        from fireyard.model.errors import Code, FireyardError
        from fireyard.system.programs import HostError

        if not isinstance(error, FireyardError | HostError | OSError):
            raise
        tell(f"fireyard: {error}")
        # The exit codes that a shell uses for the same failures.
        codes = {Code.PROGRAM_NOT_RUNNABLE.value: 126, Code.PROGRAM_NOT_FOUND.value: 127}
        raise SystemExit(codes.get(getattr(error, "code", ""), exit_code)) from error


def cell(value: object) -> str:
    """Format a value for one cell of a table. Times are local, and None is `-`."""
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    if isinstance(value, float):
        return str(round(value, 3))
    if hasattr(value, "model_fields_set"):
        shown = [(name, item) for name, item in vars(value).items() if item or name == "exit_code"]
        return " ".join(f"{name}={cell(item)}" for name, item in shown)
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list):
        value = ",".join(map(cell, value)) or None
    return "-" if value is None else _printable(str(value))


def printable_lines(text: str) -> str:
    """Escape control characters, apart from newlines and tabs."""
    return "".join(char if char in "\n\t" else _printable(char) for char in text)


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def aligned(rows: list[list[str]]) -> str:
    """Join rows into lines whose columns line up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
