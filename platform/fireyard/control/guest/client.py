"""Calls to one sandbox's agent, carried through a restart of its worker or a move to another.

The guest is hostile: its replies are checked like any user's input, and it can raise only the
errors listed here.
"""

import asyncio
import posixpath
import time
from contextlib import suppress
from typing import Any, overload

from fireyard.control.sandboxes.checks import require_alive
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.resume import Resumer
from fireyard.control.workers.client import Workers
from fireyard.control.workers.liveness import HostSilentError
from fireyard.guest.framing import FramingError, Message
from fireyard.model.errors import (
    Code,
    ConflictError,
    DiskFullError,
    FireyardError,
    ForbiddenError,
    GuestError,
    InvalidRequestError,
    NotFoundError,
    RateLimitError,
    UnavailableError,
)
from fireyard.model.fields import Model
from fireyard.model.guest_protocol.call import Call, ReplyT, invalid_reply, parse_untrusted
from fireyard.model.ids import derived_id, new_id
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_RETRY_SECONDS = 0.2
_ASLEEP_SECONDS = 0.5
_DETAIL_CHARACTERS = 5000
_REFUSALS: dict[str, type[FireyardError]] = {
    Code.INVALID_REQUEST: InvalidRequestError,
    Code.INVALID_PATH: InvalidRequestError,
    Code.USER_NOT_FOUND: InvalidRequestError,
    Code.PROGRAM_NOT_FOUND: InvalidRequestError,
    Code.PROGRAM_NOT_RUNNABLE: InvalidRequestError,
    Code.PERMISSION_DENIED: ForbiddenError,
    Code.FILE_NOT_FOUND: NotFoundError,
    Code.COMMAND_NOT_FOUND: NotFoundError,
    Code.FILE_EXISTS: ConflictError,
    Code.DIRECTORY_NOT_EMPTY: ConflictError,
    Code.STDIN_CLOSED: ConflictError,
    Code.NO_TERMINAL: ConflictError,
    Code.IDEMPOTENCY_KEY_REUSED: ConflictError,
    Code.STDIN_FULL: RateLimitError,
    Code.TOO_MANY_STREAMS: RateLimitError,
    Code.TOO_MANY_COMMANDS: RateLimitError,
    Code.COMMAND_LOST: GuestError,
    Code.STREAM_LOST: GuestError,
    Code.PORT_NOT_ANSWERING: GuestError,
    Code.DISK_FULL: DiskFullError,
}


class _Refusal(Model):
    code: str
    detail: str
    field: str | None


class _AsleepError(Exception):
    pass


class Guest:
    def __init__(
        self,
        sandbox: SandboxRow,
        executor: Executor,
        resumer: Resumer,
        workers: Workers,
        outage_seconds: float,
    ) -> None:
        self.sandbox = sandbox
        self._executor = executor
        self._resumer = resumer
        self._workers = workers
        self._outage_seconds = outage_seconds

    def user_or_default(self, user: str | None) -> str:
        return user or self.sandbox.release.user

    def locate(self, path: str) -> str:
        """A relative path starts where commands do. The agent knows only the user's home."""
        workdir = self.sandbox.release.workdir
        return posixpath.join(workdir, path) if workdir and path.split("/")[0] != "~" else path

    @overload
    async def call(self, call: Call[ReplyT]) -> ReplyT: ...
    @overload
    async def call(self, call: str, data: bytes = b"", **arguments: object) -> Message: ...
    async def call(self, call: Call[Any] | str, data: bytes = b"", **arguments: object) -> Any:
        """Make a call that is safe to repeat, waking the sandbox if necessary."""
        if isinstance(call, str):
            return await self._exchange(Message({"method": call, "arguments": arguments}, data))
        reply = await self._exchange(Message(*call.to_wire()))
        return call.parse_reply(reply.header, reply.data)

    @overload
    async def call_once(self, call: Call[ReplyT], idempotency_key: str | None = None) -> ReplyT: ...
    @overload
    async def call_once(
        self, call: str, idempotency_key: str | None, data: bytes = b"", **arguments: object
    ) -> Message: ...
    async def call_once(
        self,
        call: Call[Any] | str,
        idempotency_key: str | None = None,
        data: bytes = b"",
        **arguments: object,
    ) -> Any:
        """Make a call that takes effect once, however often control or the client repeats it."""
        header: dict[str, Any] = {"method": call, "arguments": arguments}
        if not isinstance(call, str):
            header, data = call.to_wire()
        once = derived_id(idempotency_key or new_id(), header["method"], repr(header["arguments"]))
        reply = await self._exchange(Message(header | {"once": once}, data))
        return reply if isinstance(call, str) else call.parse_reply(reply.header, reply.data)

    @overload
    async def call_if_awake(self, call: Call[ReplyT]) -> ReplyT | None: ...
    @overload
    async def call_if_awake(self, call: str, **arguments: object) -> Message | None: ...
    async def call_if_awake(self, call: Call[Any] | str, **arguments: object) -> Any:
        """Make a call without waking the sandbox. If it is asleep, wait briefly and return None."""
        wire = (
            ({"method": call, "arguments": arguments}, b"")
            if isinstance(call, str)
            else call.to_wire()
        )
        try:
            reply = await self._exchange(Message(*wire), may_wake=False)
        except _AsleepError:
            await asyncio.sleep(_ASLEEP_SECONDS)
            return None
        return reply if isinstance(call, str) else call.parse_reply(reply.header, reply.data)

    async def _exchange(self, call: Message, may_wake: bool = True) -> Message:
        try:
            reply = Message.decode(await self._deliver(call.encode(), may_wake))
        except FramingError as error:
            raise invalid_reply() from error
        if isinstance(result := reply.header.get("result"), dict):
            return Message(result, reply.data)
        raise read_refusal(reply.header.get("error"))

    async def _deliver(self, encoded: bytes, may_wake: bool) -> bytes:
        deadline = None
        while True:
            if not self.sandbox.is_awake:
                await self._look_again()
            if not self.sandbox.is_awake:
                if not may_wake:
                    raise _AsleepError
                await self._wake()
            sent_to = self.sandbox
            try:
                return await self._workers.relay(sent_to, encoded)
            except ConflictError as error:
                await self._explain(sent_to, error)
            except HostSilentError:
                await self._look_again()
                if self.sandbox.sequence == sent_to.sequence:  # It has not moved meanwhile.
                    raise
            except UnavailableError:
                deadline = deadline or time.monotonic() + self._outage_seconds
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
                await self._look_again()

    async def _wake(self) -> None:
        self._follow(await self._resumer.wake(self.sandbox))

    async def _explain(self, sent_to: SandboxRow, refusal: ConflictError) -> None:
        """Return if the sandbox has only moved on, and the call is worth making again."""
        if refusal.code == Code.SANDBOX_FAILED:
            await self._executor.fail(sent_to, refusal.detail)
        self._follow(latest := await self._executor.get(sent_to.id))
        if latest.sequence != sent_to.sequence:
            return
        if refusal.code != Code.SANDBOX_ASLEEP:
            raise refusal
        # It was paused later than the backup that this database came from.
        self._follow(
            await self._resumer.pauser.unpause(await self._executor.wait_until_idle(latest))
        )

    async def _look_again(self) -> None:
        with suppress(UnavailableError):  # With the database away, the old address may still do.
            self._follow(await self._executor.get(self.sandbox.id))

    def _follow(self, latest: SandboxRow) -> None:
        require_alive(latest)
        if latest.timeline != self.sandbox.timeline:
            detail = "The sandbox went back to an earlier state while this was under way."
            raise GuestError(Code.COMMAND_LOST, detail)
        self.sandbox = latest


def read_reply(kind: type[ReplyT], reply: Message) -> ReplyT:
    return parse_untrusted(kind, reply.header)


def read_refusal(fields: object) -> FireyardError:
    """Return the error that a guest reported, limited to the errors that a guest may raise."""
    refusal = parse_untrusted(_Refusal, fields)
    code = refusal.code if refusal.code in _REFUSALS else Code.GUEST_ERROR
    field = refusal.field and refusal.field[:64]
    return _REFUSALS.get(code, GuestError)(code, refusal.detail[:_DETAIL_CHARACTERS], field)


def senseless_reply() -> GuestError:
    return invalid_reply()
