"""Logs: one JSON object a line, with the ids of the request and the sandbox concerned."""

import json
import logging
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType

from fireyard.model.ids import redact_api_keys

# A task inherits these from its parent task, so work that outlives a request keeps its id.
_FIELDS: ContextVar[Mapping[str, str]] = ContextVar("log_fields", default=MappingProxyType({}))


def log_as_json() -> None:
    """Send all logs, warnings and uncaught exceptions to stderr as JSON lines."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)
    sys.excepthook = lambda *error: logging.critical("the program crashed", exc_info=error)


def begin(**fields: str) -> None:
    """Replace the fields that are added to this task's log lines."""
    _FIELDS.set(fields)


def bind(**fields: str) -> None:
    """Add fields to the log lines of the rest of this task."""
    _FIELDS.set({**_FIELDS.get(), **fields})


def about(sandbox_id: str) -> dict[str, object]:
    """Return the `extra` argument that tags one log line with a sandbox's id."""
    return {"fields": {"sandbox_id": sandbox_id}}


def request_id() -> str:
    """Return the id of the request that this task serves, or an empty string."""
    return _FIELDS.get().get("request_id", "")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "at": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_FIELDS.get(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["error"] = self.formatException(record.exc_info)
        return redact_api_keys(json.dumps(entry, default=str))
