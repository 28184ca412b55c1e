"""Quotes and variables in a Dockerfile's arguments. The parser library leaves these as written."""

import fnmatch
import re
from collections.abc import Mapping

from fireyard.model import limits

_NAME = re.compile(r"[A-Za-z_]\w*|\d+")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?")
_MAX_DEPTH = 20
_TRIMMED_CHARACTERS = 1024


class WordError(Exception):
    """An argument's quotes or variables are invalid."""


def expand(text: str, variables: Mapping[str, str], escape: str, has_quotes: bool = True) -> str:
    """Expand variables, escapes and quotes. Pass `has_quotes=False` for a here-document."""
    return _Reader(text, variables, escape, has_quotes).read_until(None, depth=0)


class _Reader:
    def __init__(
        self, text: str, variables: Mapping[str, str], escape: str, has_quotes: bool
    ) -> None:
        self._text = text
        self._variables = variables
        self._escape = escape
        self._has_quotes = has_quotes
        self._at = 0

    def read_until(self, end: str | None, depth: int) -> str:
        if depth > _MAX_DEPTH:
            raise WordError("The variables are nested too deeply.")
        is_quoted = end == '"' or not self._has_quotes
        parts, length = [], 0
        while char := self._take():
            if char == end:
                break
            if char == self._escape:
                char = self._escaped(is_quoted)
            elif char == "$":
                char = self._variable(depth)
            elif char == '"' and not is_quoted:
                char = self.read_until('"', depth + 1)
            elif char == "'" and not is_quoted:
                char = self._single_quoted()
            parts.append(char)
            if (length := length + len(char)) > limits.DOCKERFILE_BYTES:
                raise WordError("The argument is too long once its variables are expanded.")
        else:
            if end:
                raise WordError(f"A closing {end} is missing.")
        return "".join(parts)

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]

    def _match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found[0] if found else ""

    def _escaped(self, is_quoted: bool) -> str:
        following = self._take()
        special = ("$", self._escape, '"') if self._has_quotes else ("$", self._escape)
        return self._escape + following if is_quoted and following not in special else following

    def _single_quoted(self) -> str:
        start, end = self._at, self._text.find("'", self._at)
        if end < 0:
            raise WordError("A closing ' is missing.")
        self._at = end + 1
        return self._text[start:end]

    def _variable(self, depth: int) -> str:
        if not self._text.startswith("{", self._at):
            name = self._match(_NAME)
            return self._variables.get(name, "") if name else "$"
        self._take()
        name, operator = self._match(_NAME), self._match(_OPERATOR)
        word = self.read_until("}", depth + 1)
        if not name or (word and not operator):
            raise WordError(f"${{{name}{word[:50]}}} is not a supported substitution.")
        return _substitute(name, self._variables.get(name), operator, word)


def _substitute(name: str, value: str | None, operator: str, word: str) -> str:
    is_missing = value is None or (operator.startswith(":") and not value)
    value = value or ""
    match operator.removeprefix(":"):
        case "-":
            return word if is_missing else value
        case "+":
            return "" if is_missing else word
        case "?" if is_missing:
            raise WordError(f"{name}: {word or 'it must be set'}")
        case "#" | "##" | "%" | "%%":
            return _trim(value, operator, word)
    return value


def _trim(value: str, operator: str, pattern: str) -> str:
    if max(len(value), len(pattern)) > _TRIMMED_CHARACTERS:
        raise WordError(f"Only values of up to {_TRIMMED_CHARACTERS} characters can be trimmed.")
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(operator) == 2 else lengths:
        cut = length if operator[0] == "#" else len(value) - length
        trimmed, kept = (value[:cut], value[cut:])[:: 1 if operator[0] == "#" else -1]
        if fnmatch.fnmatchcase(trimmed, pattern):
            return kept
    return value
