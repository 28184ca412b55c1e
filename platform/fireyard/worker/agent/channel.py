"""The host's end of the channel to one guest's agent.

Every call is idempotent, so the channel's only state is the calls that await a reply. When the
connection drops, the channel reconnects and sends those calls again. The guest is untrusted: if it
sends anything but a reply to a pending call, the connection is closed.
"""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from fireyard.guest.framing import (
    MAX_MESSAGE_BYTES,
    PROTOCOL_VERSION,
    FrameDecoder,
    FramingError,
    Message,
    encode_frame,
)
from fireyard.model.errors import Code, ConflictError, GuestError, RateLimitError
from fireyard.model.guest_protocol.call import Call, ReplyT
from fireyard.model.guest_protocol.machine import Hello, Ping
from fireyard.worker.vmm.driver import Connection

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MAX_PENDING_CALLS = 384
_MAX_PENDING_BYTES = 32 * MAX_MESSAGE_BYTES
_MAX_BYTES_WITHOUT_REPLY = 2 * MAX_MESSAGE_BYTES
_READ_BYTES = 128 * 1024
# Decoding costs the worker time, so reconnection is delayed in proportion to the junk received.
_WASTED_BYTES_PER_SECOND = 1024 * 1024
_FIRST_RETRY_SECONDS = 0.002
_LAST_RETRY_SECONDS = 0.25
# A snapshot keeps its agent for ever, so no version may be removed from this range.
_SUPPORTED_VERSIONS = range(1, PROTOCOL_VERSION + 1)


def encode_call(call: Call[ReplyT]) -> bytes:
    """Return a call in the form that `GuestChannel.relay` takes."""
    return Message(*call.to_wire()).encode()


def decode_reply(call: Call[ReplyT], encoded: bytes) -> ReplyT:
    """Validate the reply to `call`. Raise `GuestError` if it is invalid or reports an error."""
    failed = f"The guest's {call.method} failed"
    try:
        reply = Message.decode(encoded)
    except FramingError as error:
        raise GuestError(Code.GUEST_ERROR, f"{failed}: {error}") from error
    if not isinstance(result := reply.header.get("result"), dict):
        reported = reply.header.get("error")
        detail = reported.get("detail") if isinstance(reported, dict) else reported
        raise GuestError(Code.GUEST_ERROR, f"{failed}: {detail!r:.500}")
    return call.parse_reply(result, reply.data)


@dataclass(frozen=True)
class _Call:
    frame: bytes
    reply: asyncio.Future[bytes | None]


class _Replies:
    """Reads and decodes the frames of one connection."""

    def __init__(self, reader: asyncio.StreamReader) -> None:
        self._reader = reader
        self._decoder = FrameDecoder()
        self.unexplained_bytes = 0

    async def read(self) -> list[tuple[int, bytes]]:
        if self.unexplained_bytes > _MAX_BYTES_WITHOUT_REPLY:
            raise FramingError("the guest sends bytes that answer no call")
        received = await self._reader.read(_READ_BYTES)
        if not received:
            raise ConnectionResetError("the channel closed")
        self.unexplained_bytes += len(received)
        if len(received) == _READ_BYTES:
            await asyncio.sleep(0)  # A read of buffered data does not yield to other tasks.
        return self._decoder.feed(received)


class GuestChannel:
    """Sends calls to a guest's agent, and reconnects until the VM dies or stays silent.

    `fault` says why the channel has closed, or is None while it is open.
    """

    def __init__(
        self,
        connect: Callable[[], Awaitable[Connection]],
        find_fault: Callable[[], str | None],
        silence_seconds: float,
    ) -> None:
        """`find_fault` says why the VM is gone, or returns None while it runs."""
        self._connect = connect
        self._find_fault = find_fault
        self._silence_seconds = silence_seconds
        self._step_timeout = silence_seconds / 4
        self._pending: dict[int, _Call] = {}
        self._queues: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._queued: set[asyncio.Task[object]] = set()
        self._writer: asyncio.StreamWriter | None = None
        self._last_heard = time.monotonic()
        self._is_silence_expected = False
        self._wasted_bytes = 0
        self.fault: str | None = None
        self._code = Code.SANDBOX_FAILED
        self._connection_task = asyncio.create_task(self._keep_connected())

    async def relay(self, message: bytes) -> bytes:
        """Deliver an encoded call and return the encoded reply, through any reconnection."""
        if self.fault is None:
            waiting = sum(len(call.frame) for call in self._pending.values())
            if len(self._pending) >= _MAX_PENDING_CALLS or waiting > _MAX_PENDING_BYTES:
                detail = "Too many calls to this sandbox are waiting for an answer."
                raise RateLimitError(Code.RATE_LIMITED, detail)
            # A caller that gives up leaves its call pending, so that the reply is still expected.
            reply = await asyncio.shield(self._send(message))
            if reply is not None:
                return reply
        raise ConflictError(self._code, str(self.fault))

    async def call(self, call: Call[ReplyT]) -> ReplyT:
        """Make a call and return its validated reply, or raise `GuestError` if the call fails."""
        return decode_reply(call, await self.relay(encode_call(call)))

    def in_order(
        self, queue: str, calls: Callable[[], Awaitable[Result]]
    ) -> asyncio.Future[Result]:
        """Make `calls` once the earlier calls in `queue` are answered, even if nobody waits.

        The agent handles calls concurrently. Without this, a call that timed out could take
        effect after the call that undoes it, and retries would pile up in the guest.
        """

        async def run_in_order() -> Result:
            async with self._queues[queue]:
                return await calls()

        task = asyncio.create_task(run_in_order())
        self._queued.add(task)
        task.add_done_callback(self._queued.discard)
        result = asyncio.shield(task)
        for future in (task, result):  # An error that nobody waits for is not worth a log entry.
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return result

    def reconnect(self) -> None:
        """Drop the current connection. Pending calls are sent again on the next connection."""
        if self._writer:
            self._writer.transport.abort()

    @contextmanager
    def expecting_silence(self) -> Iterator[None]:
        """Suspend the silence timeout for a block in which the VM is paused."""
        self._is_silence_expected = True
        try:
            yield
        finally:
            self._is_silence_expected, self._last_heard = False, time.monotonic()

    def close(self, reason: str, code: Code = Code.SANDBOX_FAILED) -> None:
        """Fail every pending and future call with `reason` and `code`. The first fault wins."""
        self._code = self._code if self.fault else code
        self._connection_task.cancel()
        self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        self.fault = self.fault or reason
        while self._pending:
            self._pending.popitem()[1].reply.set_result(None)

    def _send(self, message: bytes) -> asyncio.Future[bytes | None]:
        call_id = _new_call_id()
        call = _Call(encode_frame(call_id, message), asyncio.get_running_loop().create_future())
        self._pending[call_id] = call
        if self._writer and not self._writer.is_closing():
            self._writer.write(call.frame)
        return call.reply

    async def _keep_connected(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while (fault := self._find_fault()) is None:
            started = time.monotonic()
            if started - self._last_heard > self._silence_seconds and not self._is_silence_expected:
                fault = (
                    f"The guest gave no answer for {self._silence_seconds:g} seconds. "
                    "It has halted or hung, or its agent was stopped."
                )
                break
            try:
                await self._serve_connection()
            except (OSError, EOFError, FramingError, asyncio.LimitOverrunError) as error:
                log.debug("guest channel dropped: %r", error)
            lasted = time.monotonic() - started > _LAST_RETRY_SECONDS * 4
            delay = _FIRST_RETRY_SECONDS if lasted else min(2 * delay, _LAST_RETRY_SECONDS)
            penalty, self._wasted_bytes = self._wasted_bytes / _WASTED_BYTES_PER_SECOND, 0
            await asyncio.sleep(delay + min(penalty, self._step_timeout))
        self._give_up(fault)

    async def _serve_connection(self) -> None:
        async with asyncio.timeout(self._step_timeout):
            reader, writer = await self._connect()
        replies = _Replies(reader)
        try:
            async with asyncio.timeout(self._step_timeout):
                await self._greet(replies, writer)
            self._writer = writer
            for call in self._pending.values():
                writer.write(call.frame)
            await self._deliver_replies(replies)
        finally:
            self._writer, self._wasted_bytes = None, replies.unexplained_bytes
            writer.transport.abort()

    async def _greet(self, replies: _Replies, writer: asyncio.StreamWriter) -> None:
        """Exchange `hello`, skipping whatever an earlier connection left in the serial port."""
        hello = _new_call_id()
        writer.write(encode_frame(hello, encode_call(Hello())))
        while (reply := dict(await replies.read()).get(hello)) is None:
            pass
        result = Message.decode(reply).header.get("result")
        if not isinstance(result, dict) or result.get("version") not in _SUPPORTED_VERSIONS:
            raise FramingError("the agent speaks another version of the protocol")

    async def _deliver_replies(self, replies: _Replies) -> None:
        has_pinged = False
        while True:
            try:
                async with asyncio.timeout(self._step_timeout):
                    while not (frames := await replies.read()):
                        pass
            except TimeoutError:
                if has_pinged:
                    raise
                has_pinged = True
                self._send(encode_call(Ping()))
                continue
            for call_id, reply in frames:
                if call_id not in self._pending:
                    raise FramingError("the guest answered a call that nobody made")
                self._pending.pop(call_id).reply.set_result(reply)
            has_pinged, replies.unexplained_bytes = False, 0
            self._last_heard = time.monotonic()


def _new_call_id() -> int:
    # Ids are random, so that a reply to an earlier worker never matches a call of this worker.
    return secrets.randbits(63) + 1
