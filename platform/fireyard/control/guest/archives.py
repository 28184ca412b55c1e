"""Copying a tree into or out of a sandbox as one tar stream.

The guest's end is a program whose source is sent with each copy, so it does not depend on the
version of the sandbox's agent. Control relays the archive and never parses it.
"""

import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib.resources import files as package_files

from fireyard.control.guest import commands, files
from fireyard.control.guest.client import Guest, parse_guest_error
from fireyard.control.guest.streams import Stream
from fireyard.control.runtime.background import Background
from fireyard.guest.archives import BLOCK_BYTES, ERROR_MARK
from fireyard.guest.framing import WINDOW_BYTES
from fireyard.model import limits
from fireyard.model.commands import Exit, RunCommand
from fireyard.model.errors import Code, FireyardError, GuestError
from fireyard.model.files import Unpacked
from fireyard.model.guest_protocol.call import invalid_reply, parse_untrusted
from fireyard.model.guest_protocol.files import FileResolve
from fireyard.model.guest_protocol.machine import Ping

_MODULES = ("errors", "contents", "archives", "archive_program")
_LOADER = """
import sys, types
for name, source in zip(sys.argv[5::2], sys.argv[6::2]):
    module = sys.modules["copy_tree." + name] = types.ModuleType("copy_tree." + name)
    module.__package__ = "copy_tree"
    exec(source, vars(module))
module.main(*sys.argv[1:5])
"""
_SOURCES = [
    word
    for name in _MODULES
    for word in (name, (package_files("fireyard.guest") / f"{name}.py").read_text("utf-8"))
]
_STDERR_BYTES = 16 * limits.KIB
# After any other error the reader may be inside a file, and would take the report for content.
_BETWEEN_ENTRIES = (Code.FILE_NOT_FOUND, Code.PERMISSION_DENIED, Code.INVALID_PATH)


def program_arguments(
    action: str, path: bytes, silence_seconds: float, exclude: Sequence[str] = ()
) -> list[str]:
    """Return the arguments that make a Python interpreter run `guest/archive_program.py`."""
    return [
        "-c",
        _LOADER,
        action,
        path.hex(),
        str(silence_seconds),
        json.dumps(exclude, ensure_ascii=False),
        *_SOURCES,
    ]


class _Program:
    """One run of the guest's program."""

    def __init__(self, stream: Stream, command_id: str) -> None:
        self.command_id = command_id
        self.has_exited = False
        self.result: object = None
        self._stream = stream

    async def output(self) -> AsyncIterator[bytes]:
        """Yield stdout. At the exit, set `result` or raise the program's error."""
        stderr = b""
        async for _, event in commands.follow(self._stream, self.command_id, offset=0):
            match event:
                case commands.Chunk("stdout", data):
                    yield data
                case commands.Chunk("stderr", data):
                    stderr = (stderr + data)[-_STDERR_BYTES:]
                case Exit():
                    self.has_exited = True
                    self.result = _read_result(event, stderr)
                case None:
                    if not self._stream.guest.sandbox.is_awake:
                        await self._stream.guest.call(Ping())  # A copy wakes its sandbox.
                case _:
                    detail = "The sandbox was unreachable for too long. Copy the files again."
                    raise GuestError(Code.STREAM_LOST, detail)


async def download(
    stream: Stream, background: Background, path: bytes, user: str | None, exclude: Sequence[str]
) -> AsyncGenerator[bytes, None]:
    """Yield an archive of `path`. An error between two entries is also written to the archive."""
    sent = 0
    async with _running(stream, background, "pack", path, user, exclude) as program:
        try:
            async for part in program.output():
                sent += len(part)
                yield part
        except FireyardError as error:
            if sent and error.code in _BETWEEN_ENTRIES:
                line = ERROR_MARK + error.to_problem().model_dump_json().encode() + b"\n"
                yield line.ljust(BLOCK_BYTES)
            raise


async def upload(
    stream: Stream,
    background: Background,
    folder: bytes,
    user: str | None,
    body: AsyncIterator[bytes],
) -> Unpacked:
    """Unpack the archive in `body` into `folder`."""
    async with _running(stream, background, "unpack", folder, user) as program:
        await commands.feed(stream, program.command_id, _in_windows(stream, body))
        async for _ in program.output():
            raise invalid_reply()
        return parse_untrusted(Unpacked, program.result)


@asynccontextmanager
async def _running(
    stream: Stream,
    background: Background,
    action: str,
    path: bytes,
    user: str | None,
    exclude: Sequence[str] = (),
) -> AsyncIterator[_Program]:
    guest = stream.guest
    # Control waits this long for the client, and then for the worker.
    silence_seconds = 2 * (stream.stall_seconds + stream.lease_seconds)
    arguments = program_arguments(
        action, await _absolute(guest, path, user), silence_seconds, exclude
    )
    request = RunCommand(
        argv=[*commands.DRIVE_PYTHON, *arguments], user=user, cwd="/", stdin=action == "unpack"
    )
    program = _Program(stream, (await commands.start(guest, request, {}, None, stream)).id)
    try:
        yield program
    finally:
        if not program.has_exited:
            background.start(commands.send_signal(guest, program.command_id, "SIGTERM", None))


async def _absolute(guest: Guest, path: bytes, user: str | None) -> bytes:
    located = guest.locate(path.decode(errors="surrogateescape"))
    if not located.startswith("/"):
        home = await guest.call(FileResolve(path="~", user=guest.user_or_default(user)))
        relative = located[2:] if located.split("/")[0] == "~" else located
        located = f"{home.path[: limits.PATH_BYTES]}/{relative or '.'}"
    return located.encode(errors="surrogateescape")


async def _in_windows(stream: Stream, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Join small parts, because each part costs a call to the guest."""
    unsent, sent_at = bytearray(), time.monotonic()
    while (part := await files.next_part(stream, body)) is not None:
        unsent += part
        if len(unsent) >= WINDOW_BYTES or time.monotonic() > sent_at + stream.stall_seconds:
            yield bytes(unsent)
            unsent, sent_at = bytearray(), time.monotonic()
    yield bytes(unsent)


def _read_result(exit_status: Exit, stderr: bytes) -> object:
    last_line = stderr.rstrip().rpartition(b"\n")[2]
    try:
        fields = json.loads(last_line)
    except (ValueError, RecursionError):
        cause = f"{exit_status.reason[:20]}, code {exit_status.exit_code}"
        detail = f"The copy stopped in the sandbox ({cause}). {last_line.decode(errors='replace')}"
        raise GuestError(Code.GUEST_ERROR, detail.strip()) from None
    if exit_status.exit_code:
        raise parse_guest_error(fields)
    return fields
