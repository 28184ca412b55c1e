"""A buffer that keeps egress decisions until the worker collects them.

Each decision is also written to a file in memory that the worker keeps open. If this process dies,
the worker gives the file to the next process, which reports what the file holds.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Literal

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.model.network import RECORDED_CHARACTERS, EgressDecision

_PER_REPORT = 4 * limits.DECISIONS_PER_HEARTBEAT
# A line is a count of fixed width, which is changed in place, and then a `_Line`.
_COUNT = b"%012d"
_COUNT_BYTES = len(_COUNT % 0)
_REPORTED_BYTES = 4 * limits.MIB


@dataclass(frozen=True, slots=True)
class Attempt:
    """What a guest tried to reach: the subject of one egress decision."""

    protocol: str
    host: str
    port: int | None = None
    method: str | None = None
    path: str | None = None


_Key = tuple[Attempt, bool, str, tuple[str, ...]]


class _Line(Model):
    format_version: Literal[1] = 1
    sandbox_id: str
    key: _Key
    at: datetime


@dataclass(slots=True)
class _Entry:
    at: datetime
    count: int = 0
    offset: int = 0
    size: int = 0


class Journal:
    """Counts identical decisions for each sandbox, and survives a crash of the process."""

    def __init__(self, count: Callable[[str, bool], None]) -> None:
        self._count = count
        self._pending: dict[str, dict[_Key, _Entry]] = {}
        self._file: int | None = None
        self._file_bytes = self._reported_bytes = 0

    def record(
        self,
        sandbox_id: str,
        attempt: Attempt,
        is_allowed: bool,
        rule: str,
        credentials: tuple[str, ...] = (),
    ) -> None:
        """Record one decision, and count it in the metrics."""
        self._count(attempt.protocol, is_allowed)
        key = (_shortened(attempt), is_allowed, rule, credentials)
        self._add(sandbox_id, key, datetime.now(UTC), 1)

    def use_file(self, file: int) -> None:
        """Take over the worker's descriptor, and the decisions that an earlier process left."""
        earlier, self._file = self._file, None
        if earlier is None or not os.path.sameopenfile(earlier, file):
            for text in os.pread(file, os.fstat(file).st_size, 0).splitlines():
                with suppress(ValueError):  # The earlier process died as it wrote this line.
                    if count := int(text[:_COUNT_BYTES]):
                        line = _Line.model_validate_json(text[_COUNT_BYTES:])
                        self._add(line.sandbox_id, line.key, line.at, count)
        if earlier is not None:
            os.close(earlier)
        self._file = file
        self._rewrite_file()

    @contextmanager
    def reporting(self) -> Iterator[dict[str, list[EgressDecision]]]:
        """Yield a bounded number of decisions, oldest first. They are kept if the block raises."""
        taken: dict[str, dict[_Key, _Entry]] = {}
        while self._pending and sum(map(len, taken.values())) < _PER_REPORT:
            sandbox_id = next(iter(self._pending))
            taken[sandbox_id] = self._pending.pop(sandbox_id)
        try:
            yield {
                name: [_decision(*pair) for pair in kept.items()] for name, kept in taken.items()
            }
        except BaseException:
            for sandbox_id, entries in taken.items():
                for key, entry in entries.items():
                    self._add(sandbox_id, key, entry.at, entry.count)
            raise
        finally:
            self._erase([entry for entries in taken.values() for entry in entries.values()])

    def _add(self, sandbox_id: str, key: _Key, at: datetime, count: int) -> None:
        pending = self._pending.setdefault(sandbox_id, {})
        if key not in pending and len(pending) >= limits.DECISIONS_PER_HEARTBEAT:
            key = (Attempt("tcp", "*"), key[1], "too many to list one by one", ())
        entry = pending.setdefault(key, _Entry(at))
        entry.count += count
        if self._file is None:
            return
        if entry.size:
            os.pwrite(self._file, _COUNT % entry.count, entry.offset)
        else:
            offset = self._file_bytes
            os.pwrite(self._file, self._place_line(sandbox_id, key, entry), offset)

    def _place_line(self, sandbox_id: str, key: _Key, entry: _Entry) -> bytes:
        """Return an entry's line, and reserve the end of the file for the line."""
        line = _Line(sandbox_id=sandbox_id, key=key, at=entry.at).model_dump_json()
        text = _COUNT % entry.count + line.encode() + b"\n"
        entry.offset, entry.size = self._file_bytes, len(text)
        self._file_bytes += len(text)
        return text

    def _erase(self, entries: list[_Entry]) -> None:
        if self._file is None or not entries:
            return
        self._reported_bytes += sum(entry.size for entry in entries)
        if not self._pending or self._reported_bytes > max(_REPORTED_BYTES, self._file_bytes / 2):
            self._rewrite_file()
        else:
            for entry in entries:
                os.pwrite(self._file, _COUNT % 0, entry.offset)

    def _rewrite_file(self) -> None:
        assert self._file is not None
        self._file_bytes = self._reported_bytes = 0
        lines = [
            self._place_line(sandbox_id, key, entry)
            for sandbox_id, entries in self._pending.items()
            for key, entry in entries.items()
        ]
        os.pwrite(self._file, b"".join(lines), 0)
        os.ftruncate(self._file, self._file_bytes)


def _decision(key: _Key, entry: _Entry) -> EgressDecision:
    attempt, is_allowed, rule, credentials = key
    return EgressDecision(
        **asdict(attempt),
        at=entry.at,
        is_allowed=is_allowed,
        rule=rule,
        credentials=list(credentials),
        count=entry.count,
    )


def _shortened(attempt: Attempt) -> Attempt:
    method, path = (text and text[:RECORDED_CHARACTERS] for text in (attempt.method, attempt.path))
    return Attempt(attempt.protocol, attempt.host[:RECORDED_CHARACTERS], attempt.port, method, path)
