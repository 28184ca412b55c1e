"""Long-lived requests to a guest. Each counts against a limit, and holds a lease in the agent."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from fireyard.control.guest.client import Guest
from fireyard.control.runtime.background import Background
from fireyard.control.sandboxes.activity import noting_interval
from fireyard.control.sandboxes.checks import require_not_locked_out
from fireyard.control.settings import ControlSettings
from fireyard.model import limits
from fireyard.model.errors import (
    AuthenticationError,
    Code,
    FireyardError,
    RateLimitError,
    UnavailableError,
)
from fireyard.model.guest_protocol.streams import StreamRelease, StreamRenew
from fireyard.model.ids import new_id
from fireyard.store.database import Database
from fireyard.store.lifecycle import activity
from fireyard.store.tenancy import keys

Authorise = Callable[[], Awaitable[None]]


class Stream:
    """One long-lived request, such as following output, a transfer or a watch.

    Set `is_held_by_agent` while the agent holds something that must be released afterwards. Set
    `is_resumable` if the agent should then wait briefly for a client to reattach.
    """

    def __init__(self, guest: Guest, settings: ControlSettings) -> None:
        self.id = new_id()
        self.guest = guest
        self.wait_seconds = settings.stream_heartbeat_seconds
        self.stall_seconds = settings.upload_stall_seconds
        self.lease_seconds = settings.worker_outage_seconds + 2 * self.wait_seconds
        self.is_held_by_agent = False
        self.is_resumable = False
        self._revocation: FireyardError | None = None
        self._is_revoked = asyncio.Event()

    def revoke(self, reason: FireyardError) -> None:
        """Make the stream's next authorisation check raise `reason`."""
        self._revocation = reason
        self._is_revoked.set()

    def require_authorised(self) -> None:
        """Raise if the stream has been revoked."""
        if self._revocation:
            raise self._revocation

    async def raise_when_revoked(self) -> None:
        """Wait until the stream is revoked, and raise the reason."""
        await self._is_revoked.wait()
        self.require_authorised()


class Streams:
    """Opens streams, enforces this replica's limits on them, and renews their leases."""

    def __init__(
        self, database: Database, background: Background, settings: ControlSettings
    ) -> None:
        self._database = database
        self._background = background
        self._settings = settings
        self._open: Counter[str] = Counter()

    @asynccontextmanager
    async def open(
        self, guest: Guest, caller: keys.Caller, also: Authorise | None = None
    ) -> AsyncIterator[Stream]:
        """Open a stream that is revoked when the caller's API key is, or when `also` raises."""

        async def require_valid_key() -> None:
            if await keys.is_revoked(self._database, caller.id):
                raise AuthenticationError(Code.UNAUTHENTICATED, "The API key was revoked.")
            if also:
                await also()

        with self._counting(guest.sandbox.id, "sandbox", limits.STREAMS_PER_SANDBOX):
            async with self.lease(guest, require_valid_key) as stream:
                yield stream

    @asynccontextmanager
    async def lease(self, guest: Guest, authorise: Authorise) -> AsyncIterator[Stream]:
        """Open a stream that counts against only the organisation's limit.

        `authorise` is called at each heartbeat, and raises if the stream must end.
        """
        organisation_id = guest.sandbox.organisation_id
        with self._counting(organisation_id, "organisation", limits.STREAMS_PER_ORGANISATION):
            stream = Stream(guest, self._settings)
            renewal = self._background.start(self._keep_alive(stream, authorise))
            try:
                yield stream
            finally:
                renewal.cancel()
                if stream.is_held_by_agent:
                    linger = self._settings.reattach_seconds if stream.is_resumable else 0
                    release = guest.call_if_awake(
                        StreamRelease(stream=stream.id, linger_seconds=linger)
                    )
                    self._background.start(release)

    @contextmanager
    def _counting(self, owner: str, kind: str, limit: int) -> Iterator[None]:
        if self._open[owner] >= limit:
            detail = f"The {kind} has {limit} open streams, the limit. Close one first."
            raise RateLimitError(Code.TOO_MANY_STREAMS, detail)
        self._open[owner] += 1
        try:
            yield
        finally:
            self._open -= Counter([owner])

    async def _keep_alive(self, stream: Stream, authorise: Authorise) -> None:
        """Renew the lease even while a slow client keeps the request itself from making calls."""
        latest = stream.guest.sandbox
        while True:
            await asyncio.sleep(min(stream.wait_seconds, noting_interval(latest)))
            with suppress(FireyardError):  # The request meets the same error, and reports it.
                if stream.guest.sandbox.is_awake:
                    latest = await activity.note(self._database, latest.id) or latest
                await stream.guest.call_if_awake(StreamRenew(stream=stream.id))
            try:
                require_not_locked_out(latest)
                await authorise()
            except UnavailableError:
                continue
            except FireyardError as error:
                return stream.revoke(error)
