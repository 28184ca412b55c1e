"""Calls to one sandbox's agent. A call survives a worker restart, or a move to another host.

The guest is untrusted: its replies are validated like any user input, and it can raise only the
errors listed here.
"""

import asyncio
import posixpath
import time
from contextlib import suppress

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
_GUEST_ERRORS: dict[str, type[FireyardError]] = {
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
    Code.PORT_UNAVAILABLE: ConflictError,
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


class _ReportedError(Model):
    code: str
    detail: str
    field: str | None


class _AsleepError(ConflictError):
    pass


class Guest:
    """A client for one sandbox's agent. `sandbox` is the latest row that the client has seen."""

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
        """Return `user`, or else the template's default user."""
        return user or self.sandbox.release.user

    def locate(self, path: str) -> str:
        """Resolve a relative path against the template's working directory, if it has one.

        The agent resolves any path that is still relative against the user's home.
        """
        workdir = self.sandbox.release.workdir
        return posixpath.join(workdir, path) if workdir and path.split("/")[0] != "~" else path

    async def call(self, call: Call[ReplyT]) -> ReplyT:
        """Make a call that is safe to repeat, waking the sandbox if necessary."""
        return await self._exchange(call, Message(*call.to_wire()))

    async def call_once(
        self, call: Call[ReplyT], idempotency_key: str | None = None, may_wake: bool = True
    ) -> ReplyT:
        """Make a call that takes effect once, however often control or the client repeats it."""
        header, data = call.to_wire()
        once = derived_id(idempotency_key or new_id(), call.method, repr(header["arguments"]))
        return await self._exchange(call, Message(header | {"once": once}, data), may_wake)

    async def call_if_awake(self, call: Call[ReplyT]) -> ReplyT | None:
        """Make a call without waking the sandbox. If it is asleep, wait briefly and return None."""
        try:
            return await self._exchange(call, Message(*call.to_wire()), may_wake=False)
        except _AsleepError:
            await asyncio.sleep(_ASLEEP_SECONDS)
            return None

    async def _exchange(
        self, call: Call[ReplyT], message: Message, may_wake: bool = True
    ) -> ReplyT:
        try:
            reply = Message.decode(await self._deliver(message.encode(), may_wake))
        except FramingError as error:
            raise invalid_reply() from error
        if isinstance(result := reply.header.get("result"), dict):
            return call.parse_reply(result, reply.data)
        raise parse_guest_error(reply.header.get("error"))

    async def _deliver(self, encoded: bytes, may_wake: bool) -> bytes:
        deadline = None
        while True:
            if not self.sandbox.is_awake:
                await self._refresh()
            if not self.sandbox.is_awake:
                if not may_wake:
                    raise _AsleepError(Code.SANDBOX_ASLEEP, "The sandbox is not running now.")
                await self._wake()
            sent_to = self.sandbox
            try:
                return await self._workers.relay(sent_to, encoded)
            except ConflictError as error:
                await self._handle_conflict(sent_to, error)
            except HostSilentError:
                await self._refresh()
                if self.sandbox.sequence == sent_to.sequence:  # The sandbox has not moved.
                    raise
            except UnavailableError:
                deadline = deadline or time.monotonic() + self._outage_seconds
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
                await self._refresh()

    async def _wake(self) -> None:
        self._update(await self._resumer.wake(self.sandbox))

    async def _handle_conflict(self, sent_to: SandboxRow, error: ConflictError) -> None:
        """Return if the sandbox has changed state and the call should be retried. Else raise."""
        if error.code == Code.SANDBOX_FAILED:
            await self._executor.fail(sent_to, error.detail)
        self._update(latest := await self._executor.get(sent_to.id))
        if latest.sequence != sent_to.sequence:
            return
        if error.code != Code.SANDBOX_ASLEEP:
            raise error
        # The database was restored from a backup that is older than the sandbox's pause.
        self._update(
            await self._resumer.pauser.unpause(await self._executor.wait_until_idle(latest))
        )

    async def _refresh(self) -> None:
        with suppress(UnavailableError):  # In a database outage, try the last known host.
            self._update(await self._executor.get(self.sandbox.id))

    def _update(self, latest: SandboxRow) -> None:
        require_alive(latest)
        if latest.timeline != self.sandbox.timeline:
            detail = "The sandbox went back to an earlier state during this request."
            raise GuestError(Code.COMMAND_LOST, detail)
        self.sandbox = latest


def parse_guest_error(fields: object) -> FireyardError:
    """Return the error that a guest reported, limited to the errors that a guest may raise."""
    reported = parse_untrusted(_ReportedError, fields)
    code = reported.code if reported.code in _GUEST_ERRORS else Code.GUEST_ERROR
    field = reported.field and reported.field[:64]
    return _GUEST_ERRORS.get(code, GuestError)(code, reported.detail[:_DETAIL_CHARACTERS], field)
