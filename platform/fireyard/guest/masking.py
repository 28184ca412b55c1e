"""Keeping the values of environment variables out of recorded text. Control uses this too."""

from collections.abc import Mapping

# A shorter value, such as `1` or `true`, is no secret, and hiding it would garble the text.
_SHORTEST_VALUE = 6


def reach_of(variables: Mapping[str, str]) -> int:
    """Return how far past an excerpt `masked` must see to notice a value that the excerpt cuts."""
    return max((len(value.encode()) for value in variables.values()), default=0)


def masked(
    data: bytes, variables: Mapping[str, str], start: int, end: int, shortest: int = _SHORTEST_VALUE
) -> str:
    """Return `data[start:end]` as text, with `[$NAME]` for all or part of any variable's value."""
    spans: list[tuple[int, int, str]] = []
    for name, text in variables.items():
        if len(text) >= shortest:
            value = text.encode()
            position, last = max(0, start - len(value) + 1), end + len(value) - 1
            while (found := data.find(value, position, last)) >= 0:
                spans.append((found, position := found + len(value), name))
    parts, position = [], start
    for first, following, name in sorted(spans, key=lambda span: (span[0], -span[1], span[2])):
        if following > position:
            parts += [data[position : max(position, first)], f"[${name}]".encode()]
            position = following
    return b"".join([*parts, data[position:end]]).decode(errors="replace")
