"""Running work on tenants' Dockerfiles and contexts in child processes.

The time and memory that such work takes depend on the input, and BuildKit's parser holds the GIL.
In control's own process, one input could therefore stall every tenant.
"""

import asyncio
import os
import pickle
import signal
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar

from fireyard.control.builds import reader_process
from fireyard.control.builds.reader_process import LENGTH, Job, encode
from fireyard.model import limits
from fireyard.model.errors import Code, InvalidRequestError, RateLimitError
from fireyard.serving.fair_queue import FairQueue

Item = TypeVar("Item")

_DOCKERFILE_READERS = 4
_CONTEXT_READERS = 8
# Starting a process takes most of a second, and a build has several jobs.
_IDLE_READERS = 4
_IDLE_SECONDS = 30
_START = f"from {reader_process.__name__} import main; main()"
_PYTHON_FAILED = 1


class Readers:
    """Runs jobs in child processes. Each organisation runs one job of each kind at a time.

    A job is a picklable function that yields its results. A job that passes a limit raises
    InvalidRequestError.
    """

    def __init__(self) -> None:
        self._dockerfile_turns = _one_each(_DOCKERFILE_READERS)
        self._context_turns = _one_each(_CONTEXT_READERS)
        self._idle: dict[str, tuple[_Reader, asyncio.TimerHandle]] = {}

    async def read_dockerfile(
        self, organisation_id: str, produce: Callable[[], Iterable[Item]], cpu_seconds: float
    ) -> list[Item]:
        """Run a job on a build's Dockerfile and steps, and return its results."""
        job = Job(produce, cpu_seconds)
        async with (
            self._dockerfile_turns.slot(organisation_id),
            self._reader(organisation_id) as reader,
        ):
            return [item async for item in reader.run(job, _dockerfile_error)]

    @asynccontextmanager
    async def read_context(
        self, organisation_id: str, produce: Callable[[], Iterable[Item]]
    ) -> AsyncIterator[AsyncIterator[Item]]:
        """Run a job on a build's context. The time limit includes the caller's block."""
        async with self._context_turns.slot(organisation_id):
            try:
                async with (
                    asyncio.timeout(limits.CONTEXT_SECONDS) as time_limit,
                    self._reader(organisation_id) as reader,
                ):
                    yield reader.run(Job(produce, limits.CONTEXT_SECONDS), _context_error)
            except TimeoutError:
                if not time_limit.expired():
                    raise
                raise _context_error(f"takes over {limits.CONTEXT_SECONDS} seconds") from None

    async def close(self) -> None:
        """End the idle processes."""
        await asyncio.gather(*(self._take_idle(owner).close() for owner in list(self._idle)))

    @asynccontextmanager
    async def _reader(self, organisation_id: str) -> AsyncIterator["_Reader"]:
        """Lend a process. Only one organisation ever uses each process."""
        reader = self._take_idle(organisation_id) if organisation_id in self._idle else None
        if reader is None or not reader.is_ready:
            reader = await _Reader.start()
        try:
            yield reader
        finally:
            has_room = organisation_id not in self._idle and len(self._idle) < _IDLE_READERS
            if reader.is_ready and has_room:
                expiry = asyncio.get_running_loop().call_later(
                    _IDLE_SECONDS, lambda: self._take_idle(organisation_id).kill()
                )
                self._idle[organisation_id] = (reader, expiry)
            else:
                await reader.close()

    def _take_idle(self, organisation_id: str) -> "_Reader":
        reader, expiry = self._idle.pop(organisation_id)
        expiry.cancel()
        return reader


class _Reader:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._process, self._jobs, self._replies = process, process.stdin, process.stdout
        self._is_between_jobs = True

    @classmethod
    async def start(cls) -> Self:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", _START),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            # Go would start a thread for each core, and their stacks count as memory.
            env=os.environ | {"GOMAXPROCS": "1"},
        )
        return cls(process)

    @property
    def is_ready(self) -> bool:
        return self._is_between_jobs and self._process.returncode is None

    async def run(self, job: Job, past_limit: Callable[[str], Exception]) -> AsyncIterator[Any]:
        self._is_between_jobs = False
        self._jobs.write(encode(job))
        while True:
            match await self._next_reply():
                case "item", item:
                    yield item
                case "end" | "error", error:
                    self._is_between_jobs = True
                    if error:
                        raise error
                    return
                case "out_of_time", _:
                    raise past_limit(f"takes over {job.cpu_seconds:g} seconds of CPU time")
                case "too_large", _:
                    raise past_limit(f"expands to over {limits.BUILD_PLAN_BYTES // limits.MIB} MiB")
                case _:
                    most = limits.BUILD_READER_BYTES // limits.MIB
                    raise past_limit(f"takes over {most} MiB of memory")

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    async def close(self) -> None:
        self.kill()
        await self._replies.read()  # asyncio reports the exit only once the pipes have closed.
        await self._process.wait()

    async def _next_reply(self) -> tuple[str, Any]:
        try:
            (length,) = LENGTH.unpack(await self._replies.readexactly(LENGTH.size))
            kind, value = pickle.loads(await self._replies.readexactly(length))
        except asyncio.IncompleteReadError:
            status = await self._process.wait()
            if status == _PYTHON_FAILED:
                raise RuntimeError(f"`{sys.executable} -c '{_START}'` failed") from None
            # Go and the C library end the process when an allocation fails.
            return "out_of_time" if status == -signal.SIGPROF else "out_of_memory", None
        return kind, value


def _one_each(slots: int) -> FairQueue:
    detail = "The organisation has too many builds waiting to be read. Retry in a few seconds."
    return FairQueue(
        slots,
        slots_per_tenant=1,
        waiting_per_tenant=2 * limits.BUILDS_PER_ORGANISATION,
        when_full=partial(RateLimitError, Code.RATE_LIMITED, detail),
    )


def _dockerfile_error(cause: str) -> InvalidRequestError:
    detail = (
        f"Reading the Dockerfile and steps {cause}, the limit. Move very long values into files "
        "in the context, and COPY them."
    )
    return InvalidRequestError(Code.INVALID_DOCKERFILE, detail, "dockerfile")


def _context_error(cause: str) -> InvalidRequestError:
    detail = (
        f"Copying from the context {cause}, the limit. Use .dockerignore to make the context "
        "smaller, or use fewer wildcards."
    )
    return InvalidRequestError(Code.INVALID_REQUEST, detail, "context")
