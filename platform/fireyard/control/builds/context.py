"""Selecting the files of a build context that a COPY names, and packing them for the guest."""

import fnmatch
import hashlib
import io
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO

from fireyard.control.builds import tars
from fireyard.control.builds.stages import Copy
from fireyard.guest.framing import IS_A_SOURCE
from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError

_MAX_LINKS = 40
_NAMES_BYTES = 32 * limits.MIB
_END = bytes(2 * tarfile.BLOCKSIZE)


@dataclass(frozen=True, slots=True)
class _Entry:
    type: bytes = tarfile.DIRTYPE
    mode: int = 0o755
    modified: int = 0
    content: str = ""
    """A file's hash, or a link's target."""
    size: int = 0
    place: int = -1
    """The position in the tar of the member that holds a file's content."""
    is_a_source: bool = False

    def header(self, name: str) -> tarfile.TarInfo:
        """Return a tar header. As in Docker, root owns every file."""
        member = tarfile.TarInfo(name or ".")
        member.type, member.mode, member.mtime = self.type, self.mode, self.modified
        member.size, member.linkname = self.size, self.content if member.issym() else ""
        member.pax_headers = {IS_A_SOURCE: "1"} if self.is_a_source else {}
        return member


class Context:
    """An index of a context's tar. Every method blocks."""

    def __init__(self, open_tar: Callable[[], IO[bytes]]) -> None:
        self._open = open_tar
        self._entries = {"": _Entry()}
        self._children: dict[str, list[str]] = defaultdict(list)
        self._names_bytes = 0
        with self._open() as source:
            for place, (member, content) in enumerate(tars.read_members(tars.peekable(source))):
                self._index(member, content, place)

    def fingerprint(self, sources: list[str]) -> str:
        """Hash the files that `sources` name, ignoring their modification times."""
        digest = hashlib.sha256()
        for name, entry in sorted(self._select(sources).items()):
            facts = (name, entry.type, entry.mode, entry.content, entry.is_a_source)
            digest.update(ascii(facts).encode())
        return digest.hexdigest()

    def pack(self, copy: Copy) -> Iterator[bytes]:
        """Yield a tar of the files that the COPY names, and of its here-documents."""
        chosen = self._select(copy.sources)
        wanted: dict[int, list[str]] = defaultdict(list)
        for name, entry in sorted(chosen.items()):
            if entry.type == tarfile.REGTYPE:
                wanted[entry.place].append(name)
            else:
                yield from tars.write_member(entry.header(name), None)
        with self._open() as source:
            for place, (_, content) in enumerate(tars.read_members(tars.peekable(source))):
                if content and (names := wanted.pop(place, None)):
                    yield from _write_file(chosen, names, content, copy.unpacks)
                if not wanted:
                    break
        yield from pack_written(copy)

    def _index(self, member: tarfile.TarInfo, content: IO[bytes] | None, place: int) -> None:
        entry = _Entry(mode=member.mode & 0o7777, modified=int(member.mtime))
        if content:
            digest = hashlib.sha256()
            for part in tars.read_content(content):
                digest.update(part)
            entry = replace(entry, type=tarfile.REGTYPE, content=digest.hexdigest())
            self._add(member.name, replace(entry, size=member.size, place=place))
        elif member.issym():
            self._add(member.name, replace(entry, type=tarfile.SYMTYPE, content=member.linkname))
        elif member.islnk() and (original := self._entries.get(tars.clean(member.linkname))):
            self._add(member.name, original)
        elif member.isdir():
            self._add(member.name, entry)

    def _add(self, name: str, entry: _Entry) -> None:
        """Add an entry, and any parent folders that the tar has not listed."""
        path = name
        while path not in self._entries:
            self._names_bytes += len(path) + len(entry.content)
            if self._names_bytes > _NAMES_BYTES or len(self._entries) > 2 * limits.CONTEXT_ENTRIES:
                raise _invalid("The context has too many files, or names that are too long.")
            self._entries[path] = _Entry()
            self._children[posixpath.dirname(path)].append(path)
            path = posixpath.dirname(path)
        if name:
            self._entries[name] = entry

    def _select(self, sources: list[str]) -> dict[str, _Entry]:
        """Return entries by their path below the destination. A folder selects its contents."""
        chosen: dict[str, _Entry] = {}
        visits = 0
        for source in sources:
            found = [
                (m, real) for m in self._match(source) if (real := self._follow(m)) is not None
            ]
            if not found and not set(source) & set("*?["):
                raise _invalid(f"{source} is not in the context. Is it in .dockerignore?")
            for match, real in found:
                if self._entries[real].type != tarfile.DIRTYPE:
                    entry = replace(self._entries[real], is_a_source=True)
                    chosen[posixpath.basename(match)] = entry
                    continue
                below = [real]
                for path in below:
                    chosen[path[len(real) :].lstrip("/")] = self._entries[path]
                    below += self._children.get(path, ())
                if (visits := visits + len(below)) > 4 * limits.CONTEXT_ENTRIES:
                    raise _invalid("The COPY's sources name the same files too many times over.")
        return chosen

    def _match(self, pattern: str) -> list[str]:
        if self._follow(path := tars.clean(pattern)) is not None:
            return [path]
        matches = [""]
        for part in path.replace("[^", "[!").split("/"):
            # Several links may lead to one folder.
            folders = [f for f in dict.fromkeys(map(self._follow, matches)) if f is not None]
            matches = [
                child
                for folder in folders
                for child in sorted(self._children.get(folder, ()))
                if fnmatch.fnmatchcase(posixpath.basename(child), part)
            ]
        return matches

    def _follow(self, path: str) -> str | None:
        """Resolve links, with the context as the root. Return None if the path does not exist."""
        real, parts, links = "", path.split("/"), 0
        while parts:
            step = tars.clean(posixpath.join(real, parts.pop(0)))
            if (entry := self._entries.get(step)) is None or links > _MAX_LINKS:
                return None
            if entry.type == tarfile.SYMTYPE:
                real, links = "" if entry.content.startswith("/") else real, links + 1
                parts[:0] = entry.content.split("/")
            else:
                real = step
        return real


def pack_written(copy: Copy) -> Iterator[bytes]:
    """Yield the COPY's here-documents as tar members, and then the tar's end marker."""
    for name, text in copy.written.items():
        entry = _Entry(tarfile.REGTYPE, 0o644, size=len(text.encode()), is_a_source=True)
        yield from tars.write_member(entry.header(name), io.BytesIO(text.encode()))
    yield _END


def _write_file(
    chosen: dict[str, _Entry], names: list[str], content: IO[bytes], unpacks: bool
) -> Iterator[bytes]:
    first, *others = names
    source = tars.peekable(content) if unpacks and chosen[first].is_a_source else None
    if source and tars.is_tar(source):
        for member, inner in tars.read_members(source):
            member.name, member.type = member.name or ".", tarfile.REGTYPE if inner else member.type
            kept = member.pax_headers.items()
            member.pax_headers = {k: v for k, v in kept if k.startswith("SCHILY.xattr.")}
            yield from tars.write_member(member, inner)
        return
    yield from tars.write_member(chosen[first].header(first), source or content)
    for name in others:
        link = chosen[name].header(name)
        link.type, link.linkname, link.size = tarfile.LNKTYPE, first, 0
        yield from tars.write_member(link, None)


def _invalid(detail: str) -> InvalidRequestError:
    return InvalidRequestError(Code.INVALID_REQUEST, detail)
