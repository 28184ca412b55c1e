"""Egress decisions that a worker has collected from its gateway, and not yet sent to control."""

from collections import deque

from fireyard.model import limits
from fireyard.model.network import EgressDecision

Decisions = dict[str, list[EgressDecision]]

_MAX_DECISIONS = 100_000


class DecisionQueue:
    """A queue for each sandbox. Over the limit, the longest queue drops its oldest decisions."""

    def __init__(self, limit: int = _MAX_DECISIONS) -> None:
        self._limit = limit
        self._queues: dict[str, deque[EgressDecision]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def add(self, decisions: Decisions) -> None:
        """Append new decisions, given by sandbox id."""
        for sandbox_id, new in decisions.items():
            self._queue_of(sandbox_id).extend(new)
        self._trim()

    def put_back(self, decisions: Decisions) -> None:
        """Return decisions from `take` to the front of their queues, as far as there is room."""
        for sandbox_id, older in decisions.items():
            queue = self._queue_of(sandbox_id)
            room = limits.KEPT_DECISIONS - len(queue)
            queue.extendleft(older[::-1][:room])
        self._trim()

    def take(self, count: int) -> Decisions:
        """Remove and return up to `count` decisions, round-robin across sandboxes."""
        taken: Decisions = {}
        while self._queues and count:
            sandbox_id = next(iter(self._queues))
            if queue := self._queues.pop(sandbox_id):
                taken.setdefault(sandbox_id, []).append(queue.popleft())
                count -= 1
            if queue:
                self._queues[sandbox_id] = queue
        return taken

    def _queue_of(self, sandbox_id: str) -> deque[EgressDecision]:
        return self._queues.setdefault(sandbox_id, deque(maxlen=limits.KEPT_DECISIONS))

    def _trim(self) -> None:
        excess = len(self) - self._limit
        while excess > 0:
            sandbox_id = max(self._queues, key=lambda name: len(self._queues[name]))
            queue = self._queues[sandbox_id]
            for _ in range(dropped := min(excess, 1 + len(queue) // 16)):
                queue.popleft()
            excess -= dropped
            if not queue:
                del self._queues[sandbox_id]
