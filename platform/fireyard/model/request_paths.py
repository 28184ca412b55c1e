"""Matching a request's path against a prefix, for network rules and for credentials.

Servers disagree about what a path means. So there are two questions. A rule that grants something
asks whether the path is under the prefix for every server. A rule that withholds something asks
whether the path is under the prefix for any server.
"""

import re
import unicodedata
from functools import cached_property, lru_cache
from urllib.parse import quote, unquote

from fireyard.model import limits

Segments = tuple[str, ...]
ANY_SEGMENT = "*"

_DECODINGS = 4
_LONGEST_PATH = 4 * limits.KIB
_MOST_SEGMENTS = 128
_SLASH = re.compile(r"[/\\]")
_ENCODED_ALPHANUMERIC = re.compile(r"%(3\d|[46][1-9a-f]|[57][\da])", re.IGNORECASE)
_END_OF_NAME = re.compile(r"[;?#\x00]")
_DELIMITER = re.compile(r"[/\\;?#\x00]")
# `..` in any spelling, and encodings that only some servers understand.
_UNCERTAIN = re.compile(
    rf"(?:^|{_DELIMITER.pattern})\s*+\.\s*+\.[.\s]*+(?:$|{_DELIMITER.pattern})|%[uU]\w{{4}}|\ufffd"
)


class RequestPath:
    """A path as a client sent it, without the query."""

    def __init__(self, raw: str) -> None:
        self._raw = raw

    def is_under(self, prefix: Segments) -> bool:
        """Return whether every server would read the path as the prefix, or as below the prefix."""
        if not prefix:
            return True
        first, *segments = self._raw.split("/", len(prefix) + 1)[: len(prefix) + 1]
        if first or len(segments) < len(prefix) or self.readings is None:
            return False
        return all(
            _is_plain(segment) if wanted == ANY_SEGMENT else _spells(segment, wanted)
            for segment, wanted in zip(segments, prefix, strict=True)
        )

    def may_be_under(self, prefix: Segments) -> bool:
        """Return whether any server could read the path as the prefix, or as below the prefix."""
        if not prefix or self.readings is None:
            return True
        return any(
            _may_start_with(reading, wanted)
            for wanted in loose_forms(prefix)
            for reading in self.readings
        )

    @cached_property
    def readings(self) -> set[Segments] | None:
        """The segments, as lenient servers read them. None if the path may lead anywhere.

        A blank segment stands for one such as `.`, which some servers drop and others count.
        """
        forms = _decodings(self._raw)
        if forms is None or len(_SLASH.findall(forms[-1])) > _MOST_SEGMENTS:
            return None
        # A server may split the path before or after each round of decoding.
        return {tuple(map(_loose_name, _SLASH.split(form)[1:])) for form in forms}


def parse_prefix(text: str) -> Segments:
    """Parse a prefix such as `/v1/*/files`. A ValueError says how to fix the prefix."""
    if not re.fullmatch(r"/[!-~]*", text):
        raise ValueError("write a path like /v1/files, percent-encoded and with no spaces")
    if (path := re.split(r"[?#]", text)[0]) != text:
        raise ValueError(f"a rule cannot match a query. Write the path as {path!r}")
    segments = text.rstrip("/").split("/")[1:]
    if segments[-1:] in (["*"], ["**"]):
        parent = "/" + "/".join(segments[:-1])
        raise ValueError(f"a path covers everything below it. Write the path as {parent!r}")
    if any(ANY_SEGMENT in unquote(it) and it != ANY_SEGMENT for it in segments):
        raise ValueError("`*` stands for one whole segment, as in /repos/*/issues")
    if _decodings(text) is None or not all(map(_loose_name, segments)) or ";" in unquote(text):
        raise ValueError("write the path without `.`, `..`, `;` or repeated slashes")
    if len(segments) > limits.RULE_PATH_SEGMENTS:
        raise ValueError(f"a path may have at most {limits.RULE_PATH_SEGMENTS} segments")
    return split_prefix(text)


def split_prefix(text: str) -> Segments:
    """Return the decoded segments of a prefix that has already been checked."""
    return tuple(map(unquote, text.rstrip("/").split("/")[1:]))


@lru_cache(4096)
def loose_forms(prefix: Segments) -> set[Segments]:
    """Return a prefix as `RequestPath.readings` would have it. A segment may hold a slash."""
    encoded = "".join(f"/{quote(segment, safe=ANY_SEGMENT)}" for segment in prefix)
    return {tuple(filter(None, reading)) for reading in RequestPath(encoded).readings or [()]}


def covers(wide: Segments, narrow: Segments) -> bool:
    """Return whether every path under the prefix `narrow` is under the prefix `wide`."""
    pairs = zip(wide, narrow, strict=False)
    return len(wide) <= len(narrow) and all(ours in (ANY_SEGMENT, theirs) for ours, theirs in pairs)


def overlap(one: Segments, other: Segments) -> bool:
    """Return whether some path is under both prefixes."""
    pairs = zip(one, other, strict=False)
    return all(ours == theirs or ANY_SEGMENT in (ours, theirs) for ours, theirs in pairs)


def _may_start_with(reading: Segments, prefix: Segments) -> bool:
    matched = {0}
    for segment in reading:
        if not matched or len(prefix) in matched:
            break
        longer = {count + 1 for count in matched if prefix[count] in (ANY_SEGMENT, segment)}
        matched = longer if segment else matched | longer
    return len(prefix) in matched


def _decodings(text: str) -> list[str] | None:
    """Return the text after each round of decoding, or None if any round makes it uncertain."""
    forms = [text]
    while len(text) <= _LONGEST_PATH and len(forms) <= _DECODINGS and not _UNCERTAIN.search(text):
        if (text := unicodedata.normalize("NFKC", unquote(text))) == forms[-1]:
            return forms
        forms.append(text)
    return None


def _loose_name(segment: str) -> str:
    """Drop what some servers ignore: parameters, letter case, and trailing dots and spaces."""
    decoded = (_decodings(segment) or [segment])[-1] if "%" in segment else segment
    return _END_OF_NAME.split(decoded, 1)[0].strip().rstrip(". ").upper().lower()


def _spells(segment: str, name: str) -> bool:
    """No client needs to encode a letter or a digit, and some routers do not decode them."""
    return unquote(segment) == name and not _ENCODED_ALPHANUMERIC.search(segment)


def _is_plain(segment: str) -> bool:
    """Return whether every server reads this as exactly one segment."""
    forms = _decodings(segment)
    return bool(forms and _loose_name(segment) and not _DELIMITER.search(forms[-1]))
