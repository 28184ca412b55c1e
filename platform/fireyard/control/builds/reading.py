"""The jobs that run in a reader process. Each is a generator, with picklable arguments."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO, cast

from fireyard.control.builds.context import Context
from fireyard.control.builds.instructions import Instruction, read_instructions
from fireyard.control.builds.plan import Planner
from fireyard.control.builds.stages import Copy, Stage
from fireyard.guest.framing import WINDOW_BYTES
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import FireyardError, InvalidRequestError
from fireyard.objects import open_object_store

Sources = tuple[str, ...]
Fingerprint = str | FireyardError
"""The hash of the files that a COPY names, or the reason why they cannot be copied."""


@dataclass(frozen=True)
class Known:
    """What control has looked up for a plan so far."""

    bases: dict[str, Stage] = field(default_factory=dict)
    fingerprints: dict[tuple[str, Sources], Fingerprint] = field(default_factory=dict)


@dataclass(frozen=True)
class NeedsBase:
    """The plan needs the template or image with this name."""

    name: str
    instruction: Instruction


@dataclass(frozen=True)
class NeedsFingerprints:
    """The plan needs the hashes of these sources."""

    by_upload: dict[str, list[Sources]]


def check_dockerfile(request: BuildTemplate) -> Iterator[None]:
    """Raise InvalidRequestError if the Dockerfile cannot be parsed."""
    read_instructions(request)
    yield


def try_to_plan(
    request: BuildTemplate, build_id: str, known: Known
) -> Iterator[Stage | NeedsBase | NeedsFingerprints]:
    """Yield the plan, or what control must look up before it asks again.

    A lookup may take minutes, and the reader process does other work in the meantime.
    """
    inputs = _KnownInputs(known)
    try:
        stage = asyncio.run(Planner(request, inputs, build_id).plan())
    except _UnknownBaseError as error:
        yield NeedsBase(*error.args)
    else:
        yield NeedsFingerprints(inputs.unknown) if inputs.unknown else stage


def fingerprint_files(store: str, key: str, copies: list[Sources]) -> Iterator[Fingerprint]:
    """Yield a fingerprint for each list of sources in the context that is stored under `key`."""
    context = _open_context(store, key)
    for sources in copies:
        try:
            yield context.fingerprint(list(sources))
        except InvalidRequestError as error:
            yield error


def pack_files(store: str, key: str, copy: Copy) -> Iterator[bytes]:
    """Yield the tar that takes a COPY's files to the guest, one window at a time."""
    unsent = bytearray()
    for part in _open_context(store, key).pack(copy):
        unsent += part
        while len(unsent) >= WINDOW_BYTES:
            yield bytes(unsent[:WINDOW_BYTES])
            del unsent[:WINDOW_BYTES]
    yield bytes(unsent)


def _open_context(store: str, key: str) -> Context:
    open_tar = partial(open_object_store(store).open, key)
    return Context(lambda: cast(IO[bytes], open_tar()))


class _UnknownBaseError(Exception):
    pass


class _KnownInputs:
    """Answers the planner from `Known`. Unknown fingerprints affect only the cache keys."""

    def __init__(self, known: Known) -> None:
        self._known = known
        self.unknown: dict[str, list[Sources]] = {}

    async def base(self, name: str, instruction: Instruction) -> Stage:
        if name not in self._known.bases:
            raise _UnknownBaseError(name, instruction)
        return self._known.bases[name]

    async def fingerprint(self, upload: str, sources: list[str]) -> str:
        found = self._known.fingerprints.get((upload, tuple(sources)))
        if isinstance(found, FireyardError):
            raise found
        if found is None:
            self.unknown.setdefault(upload, []).append(tuple(sources))
        return found or ""
