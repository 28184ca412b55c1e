"""The lines of an execution's reply."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

Event = dict[str, Any]
Send = Callable[[Event], Awaitable[None]]

FIELDS_TYPE = "application/vnd.fireyard.fields+json"
"""Holds fields of a result that no standard type does."""

_FIELD_OF_TYPE = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


def output(stream: str, text: str) -> Event:
    """Return the event for text on stdout or stderr."""
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def result(by_type: dict[str, Any], is_main: bool) -> Event:
    """Return the event for a value, given its representation in each MIME type."""
    extra = dict(by_type)
    fields = {field: extra.pop(kind) for kind, field in _FIELD_OF_TYPE.items() if kind in extra}
    fields |= extra.pop(FIELDS_TYPE, {})
    return fields | {"type": "result", "is_main_result": is_main, "extra": extra}


def error(name: str, value: str, traceback: str = "") -> Event:
    """Return the event for a cell that failed."""
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def count(executions: int) -> Event:
    """Return the event that gives a cell's execution number."""
    return {"type": "number_of_executions", "execution_count": executions}
