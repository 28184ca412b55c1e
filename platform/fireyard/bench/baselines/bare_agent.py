"""A baseline that calls the guest agent directly, with no control plane or worker between."""

import asyncio
import time

from fireyard.guest.framing import WINDOW_BYTES, WINDOWS_IN_FLIGHT
from fireyard.model.commands import AGENT_LIMITS
from fireyard.model.guest_protocol.commands import CommandRead, CommandStart
from fireyard.model.guest_protocol.files import (
    DownloadOpen,
    DownloadRead,
    UploadCommit,
    UploadOpen,
    UploadWrite,
)
from fireyard.model.guest_protocol.streams import StreamRelease
from fireyard.model.ids import new_id
from fireyard.serving.concurrency import for_each
from fireyard.worker.agent.channel import GuestChannel

_USER = "user"
_LEASE_SECONDS = 3600


class BareAgent:
    """Times commands and file transfers over one guest's channel."""

    def __init__(self, runner: asyncio.Runner, channel: GuestChannel) -> None:
        self._runner = runner
        self._channel = channel

    def first_output(self, command: str) -> float:
        """Run a command, and return the seconds until its first output."""
        return self._runner.run(self._run(command))[0]

    def whole_output(self, command: str) -> float:
        """Run a command, and return the seconds until its last output."""
        return self._runner.run(self._run(command))[-1]

    def upload(self, path: str, content: bytes) -> float:
        """Write a file in the guest, and return the seconds taken."""
        return self._runner.run(self._upload(path, content))

    def download(self, path: str) -> float:
        """Read a file from the guest, and return the seconds taken."""
        return self._runner.run(self._download(path))

    def close(self) -> None:
        """Close the channel. The VM keeps running."""
        self._channel.close("The measurement is over.")

    async def _run(self, command: str) -> list[float]:
        """Run a command, and return the seconds until each piece of its output."""
        call, started = self._channel.call, time.perf_counter()
        command_id, stream = new_id(), new_id()
        await call(
            CommandStart(
                command_id=command_id,
                fingerprint="",
                program=command,
                user=_USER,
                cwd=None,
                env={},
                timeout=None,
                stdin="none",
                pty=None,
                limits=AGENT_LIMITS,
                stream=stream,
                lease_seconds=_LEASE_SECONDS,
            )
        )
        offset, times = 0, []
        while True:
            reply = await call(
                CommandRead(
                    command_id=command_id,
                    stream=stream,
                    lease_seconds=_LEASE_SECONDS,
                    offset=offset,
                    wait=10,
                )
            )
            offset += len(reply.data)
            times += [time.perf_counter() - started] if reply.data else []
            if reply.exit:
                return times

    async def _upload(self, path: str, content: bytes) -> float:
        call, started, stream = self._channel.call, time.perf_counter(), new_id()
        await call(
            UploadOpen(
                stream=stream,
                lease_seconds=_LEASE_SECONDS,
                path=path,
                user=_USER,
                mode=None,
                size=len(content),
            )
        )
        writes = (
            UploadWrite(stream=stream, offset=offset, data=content[offset : offset + WINDOW_BYTES])
            for offset in range(0, len(content), WINDOW_BYTES)
        )
        await for_each(writes, call, WINDOWS_IN_FLIGHT)
        await call(UploadCommit(stream=stream, offset=len(content), data=b""))
        return time.perf_counter() - started

    async def _download(self, path: str) -> float:
        call, started, stream = self._channel.call, time.perf_counter(), new_id()
        opened = await call(
            DownloadOpen(stream=stream, lease_seconds=_LEASE_SECONDS, path=path, user=_USER)
        )
        reads = (
            DownloadRead(stream=stream, offset=offset, length=WINDOW_BYTES)
            for offset in range(0, opened.size, WINDOW_BYTES)
        )
        await for_each(reads, call, WINDOWS_IN_FLIGHT)
        seconds = time.perf_counter() - started
        await call(StreamRelease(stream=stream, linger_seconds=0))
        return seconds
