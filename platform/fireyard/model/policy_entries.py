"""One entry of a network policy: a destination, with optional methods and a path prefix."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from fireyard.model import limits
from fireyard.model.destinations import EVERY_PORT, Destination, parse_destination, trim
from fireyard.model.presets import PRESET_NAMES, PRESETS
from fireyard.model.request_paths import RequestPath, Segments, parse_prefix

WEB_PORTS = (80, 443)
METHODS = (
    *("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "QUERY"),
    *("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT"),
)

_TLS_PORTS = range(443, 444)
_WITH_METHODS = re.compile(r"([A-Za-z]+(?:\s*,\s*[A-Za-z]+)*)\s+([^\s,].*)", re.DOTALL)
_ADDRESS = re.compile(r"[0-9.]+(/[0-9.]+)?(:[0-9-]+)?|\[.*|[0-9A-Fa-f]*:[0-9A-Fa-f]*:.*")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


@dataclass(frozen=True, eq=False)
class WebRequest:
    """What rules see of an HTTP request."""

    methods: frozenset[str]
    """The request's method, and every method that a server might take as an override."""
    path: RequestPath


@dataclass(frozen=True)
class Entry:
    """A parsed entry. `written` is the entry's own text, or the preset that has the entry."""

    written: str
    destination: Destination
    methods: frozenset[str] = frozenset()
    """Empty for every method."""
    prefix: Segments = ()

    @property
    def is_name(self) -> bool:
        """Whether the entry is for a name or a wildcard, and not for addresses."""
        return isinstance(self.destination.host, str)

    @property
    def is_for_requests(self) -> bool:
        """Whether the entry applies only to some HTTP requests."""
        return bool(self.methods or self.prefix)

    @property
    def denied_ports(self) -> range:
        """The ports to which the entry applies when it withholds something."""
        return self.destination.ports or EVERY_PORT

    @property
    def allowed_ports(self) -> range | tuple[int, ...]:
        """The ports to which the entry applies when it grants something."""
        return self.destination.ports or (WEB_PORTS if self.is_name else EVERY_PORT)

    def surely_matches(self, request: WebRequest) -> bool:
        """Return whether the request matches, however a server reads the request."""
        has_method = not self.methods or request.methods <= self.methods
        return has_method and request.path.is_under(self.prefix)

    def may_match(self, request: WebRequest) -> bool:
        """Return whether the request matches in any way that a server could read the request."""
        has_method = not self.methods or any(it.upper() in self.methods for it in request.methods)
        return has_method and request.path.may_be_under(self.prefix)


def normalise_entry(text: str) -> str:
    """Return an entry or a preset in its standard form. A ValueError says how to fix the entry."""
    if (preset := trim(text).lower()) in PRESETS:
        return preset
    if (name := preset.partition(":")[0]) in PRESETS:
        raise ValueError(f"{text!r} is not a preset. Write {name!r} or '{name}:read'")
    entry = _parse(text)
    if entry.is_name and "." not in str(entry.destination.host):
        raise ValueError(f"{text!r} is neither a full host name nor a preset ({PRESET_NAMES})")
    return entry.written


def expand(entries: Iterable[str]) -> Iterator[Entry]:
    """Parse entries that are in their standard form, and expand the presets among them."""
    for written in entries:
        for text in PRESETS.get(written, [written]):
            yield _parse(text) if text == written else replace(_parse(text), written=written)


def expand_passthrough(entries: Iterable[str]) -> Iterator[Entry]:
    """Like `expand`. A name with no port means port 443."""
    for entry in expand(entries):
        ports = entry.destination.ports or _TLS_PORTS
        yield replace(entry, destination=replace(entry.destination, ports=ports))


@lru_cache(4096)
def _parse(text: str) -> Entry:
    if len(text) > limits.DESTINATION_CHARACTERS:
        raise ValueError(f"an entry may have at most {limits.DESTINATION_CHARACTERS} characters")
    split = _WITH_METHODS.fullmatch(text := trim(text))
    methods, place = (_parse_methods(split[1]), split[2]) if split else ([], text)
    host, path = place, ""
    if not (_ADDRESS.fullmatch(place) or _URL.match(place)):
        host, slash, below = place.partition("/")
        path = slash + below
    if split and host.lower() in PRESETS:
        raise ValueError(
            f"a preset takes no methods. Write '{host.lower().partition(':')[0]}:read'"
        )
    destination, prefix = parse_destination(host), parse_prefix(path) if path else ()
    if (methods or prefix) and not isinstance(destination.host, str):
        raise ValueError(
            "traffic to an address is not inspected, so methods and paths need a host name. "
            f"Write the name instead, or only {str(destination)!r}"
        )
    written = f"{','.join(methods)} {destination}{path.rstrip('/')}".lstrip()
    return Entry(written, destination, frozenset(methods), prefix)


def _parse_methods(text: str) -> list[str]:
    methods = {method.strip().upper() for method in text.split(",")}
    if unknown := methods - set(METHODS):
        raise ValueError(f"{min(unknown)!r} is not a method. Write 'GET,HEAD example.com/path'")
    return [method for method in METHODS if method in methods]
