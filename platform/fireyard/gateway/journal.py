"""Decisions, until the worker collects them."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from fireyard.model import limits
from fireyard.model.network import EgressDecision

_TEXT_CHARACTERS = 256
_PER_REPORT = 4 * limits.DECISIONS_PER_HEARTBEAT


@dataclass(frozen=True)
class Attempt:
    protocol: str
    host: str
    port: int | None = None
    method: str | None = None
    path: str | None = None


_Key = tuple[Attempt, bool, str, tuple[str, ...]]


class Journal:
    def __init__(self, count: Callable[[str, bool], None]) -> None:
        self._count = count
        self._pending: dict[str, dict[_Key, tuple[datetime, int]]] = {}

    def note(
        self,
        sandbox_id: str,
        attempt: Attempt,
        is_allowed: bool,
        rule: str,
        credentials: tuple[str, ...] = (),
    ) -> None:
        self._count(attempt.protocol, is_allowed)
        pending = self._pending.setdefault(sandbox_id, {})
        key = (_shortened(attempt), is_allowed, rule, credentials)
        if key not in pending and len(pending) >= limits.DECISIONS_PER_HEARTBEAT:
            key = (Attempt("tcp", "*"), is_allowed, "too many to list one by one", ())
        first, count = pending.get(key) or (datetime.now(UTC), 0)
        pending[key] = first, count + 1

    def collect(self) -> dict[str, list[EgressDecision]]:
        """A bounded number. Those that have waited longest come first."""
        collected: dict[str, list[EgressDecision]] = {}
        while self._pending and sum(map(len, collected.values())) < _PER_REPORT:
            sandbox_id = next(iter(self._pending))
            collected[sandbox_id] = [
                EgressDecision(
                    **vars(attempt),
                    at=first,
                    is_allowed=is_allowed,
                    rule=rule,
                    credentials=list(credentials),
                    count=count,
                )
                for (attempt, is_allowed, rule, credentials), (first, count) in self._pending.pop(
                    sandbox_id
                ).items()
            ]
        return collected


def _shortened(attempt: Attempt) -> Attempt:
    method, path = (text and text[:_TEXT_CHARACTERS] for text in (attempt.method, attempt.path))
    return Attempt(attempt.protocol, attempt.host[:_TEXT_CHARACTERS], attempt.port, method, path)
