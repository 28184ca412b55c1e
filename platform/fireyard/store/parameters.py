"""Named SQL parameters. asyncpg itself accepts only numbered ones.

Write `:name` in a statement, as often as needed. These are not parameters:

- a cast, as in `:count::integer`
- anything in a string, a quoted identifier or a comment
- a slice's upper bound that directly follows its lower bound, as in `items[1:last]`
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

_TOKEN = re.compile(
    r"""
      \b[eE]'(?:[^'\\]|\\.|'')*'
    | '[^']*'
    | "[^"]*"
    | \$(?P<tag>(?:[a-zA-Z_]\w*)?)\$.*?\$(?P=tag)\$
    | --[^\n]*
    | /\*.*?\*/
    | (?<![\w:)\]]):(?P<name>[a-zA-Z_]\w*)
    """,
    re.VERBOSE | re.DOTALL,
)


def bind(statement: str, parameters: Mapping[str, object]) -> tuple[str, *tuple[Any, ...]]:
    """Return the arguments for an asyncpg call: the numbered statement, and then its values.

    Raises `TypeError` if a parameter is missing or unused. The message never shows a value.
    """
    numbered, numbers = _number_parameters(statement)
    if numbers.keys() != parameters.keys():
        missing = sorted(numbers.keys() - parameters.keys())
        unused = sorted(parameters.keys() - numbers.keys())
        raise TypeError(f"SQL parameters are missing {missing} or unused {unused} in: {statement}")
    return (numbered, *[parameters[name] for name in numbers])


@lru_cache(maxsize=1024)
def _number_parameters(statement: str) -> tuple[str, dict[str, int]]:
    numbers: dict[str, int] = {}

    def replace(token: re.Match[str]) -> str:
        if name := token["name"]:
            return f"${numbers.setdefault(name, len(numbers) + 1)}"
        return token[0]

    return _TOKEN.sub(replace, statement), numbers
