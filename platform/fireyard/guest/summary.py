"""The start and the end of a command's output, for its step in the history."""

from .masking import masked, reach_of


class Summary:
    """Keeps both ends of the output, however much `OutputLog` drops."""

    def __init__(self, size: int, env: dict[str, str]) -> None:
        self._half = size // 2
        self._env = env
        self._kept = max(1, size + reach_of(env))
        self._head = self._tail = b""
        self._total = 0

    def append(self, data: bytes) -> None:
        """Add output."""
        self._head += data[: self._kept - len(self._head)]
        self._tail = (self._tail + data[-self._kept :])[-self._kept :]
        self._total += len(data)

    def text(self, hidden_names: list[str]) -> str:
        """Return the summary, without the values of these environment variables."""
        hidden = {name: self._env[name] for name in hidden_names if name in self._env}
        if (cut := self._total - 2 * self._half) <= 0:
            return masked(self._head, hidden, 0, self._total)
        start = masked(self._head, hidden, 0, self._half)
        end = masked(self._tail, hidden, len(self._tail) - self._half, len(self._tail))
        return f"{start}\n[{cut} bytes cut]\n{end}"
