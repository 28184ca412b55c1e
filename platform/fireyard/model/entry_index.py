"""Finding the few entries that can apply to a request, however many entries a policy has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fireyard.model.destinations import Address
from fireyard.model.policy_entries import Entry, WebRequest
from fireyard.model.request_paths import ANY_SEGMENT, Segments, loose_forms


@dataclass(eq=False)
class _Node:
    entries: list[Entry] = field(default_factory=list)
    children: dict[str, "_Node"] = field(default_factory=dict)

    def along(self, segments: Segments) -> list[Entry]:
        found, nodes = list(self.entries), {self}
        for segment in segments:
            keys = {segment, ANY_SEGMENT}
            below = {node.children[key] for node in nodes for key in keys if key in node.children}
            for node in below - nodes:
                found += node.entries
            # A server may drop a blank segment.
            if not (nodes := below if segment else nodes | below):
                break
        return found


class EntryIndex:
    """One list of a policy, by host and then by path. The caller checks ports and methods."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = list(entries)
        self._addresses = [entry for entry in self.entries if not entry.is_name]
        self._by_name: dict[str, list[Entry]] = {}
        self._paths: dict[str, _Node] = {}
        for entry in self.entries:
            if isinstance(name := entry.destination.host, str):
                self._by_name.setdefault(name, []).append(entry)
                for form in loose_forms(entry.prefix):
                    node = self._paths.setdefault(name, _Node())
                    for segment in form:
                        node = node.children.setdefault(segment, _Node())
                    node.entries.append(entry)

    def for_host(self, host: str | Address, request: WebRequest | None = None) -> Iterator[Entry]:
        """Yield the host's entries. With a `request`, leave out entries for unrelated paths."""
        if not isinstance(host, str):
            yield from (entry for entry in self._addresses if entry.destination.holds(host))
            return
        for name in patterns_of(host) if self._by_name else ():
            if (root := self._paths.get(name)) is None:
                continue
            if request is None or not root.children or request.path.readings is None:
                yield from self._by_name[name]
            else:
                for reading in request.path.readings:
                    yield from root.along(reading)


def patterns_of(name: str) -> Iterator[str]:
    """Yield a name, and then each wildcard that matches the name."""
    yield name
    while "." in name:
        name = name.partition(".")[2]
        yield f"*.{name}"
