"""A valid example of each setting, for error messages."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

# The keys of these settings are names that the user chooses.
_NAMED = ("hostGroups", "pools", "templates")


@cache
def example_documents() -> list[dict[str, Any]]:
    """Return the documents of examples.yaml."""
    return list(yaml.safe_load_all(Path(__file__).with_name("examples.yaml").read_text()))


def find_example(target: str, path: Sequence[str]) -> str | None:
    """Return `key: value` for the setting at `path`, or None if there is no such setting."""
    documents = [it for it in example_documents() if it.get("target", target) == target]
    for value, found_at in (found for it in documents for found in _follow(it, path, [])):
        return f"{'.'.join(found_at)}: {json.dumps(value)}"
    return None


def _follow(value: Any, path: Sequence[str], seen: list[str]) -> Iterator[tuple[Any, list[str]]]:
    if not path or not isinstance(value, dict):
        yield value, seen
    elif len(seen) == 1 and seen[0] in _NAMED:
        for name, entry in value.items():
            yield from _follow(entry, path[1:], [*seen, name])
    elif path[0] in value:
        yield from _follow(value[path[0]], path[1:], [*seen, path[0]])
