"""Authenticating API keys, and charging each request to the organisation that sent it."""

from collections.abc import Awaitable, Callable
from functools import partial

from fireyard.control.runtime.admission import current_request
from fireyard.control.tenancy.rate_limits import RateLimiter
from fireyard.model.errors import AuthenticationError, Code, ForbiddenError
from fireyard.model.ids import hash_api_key
from fireyard.serving import logs
from fireyard.store.database import Database
from fireyard.store.lifecycle import ports
from fireyard.store.tenancy import keys
from fireyard.store.tenancy.keys import Caller

_REMEMBERED_OWNERS = 100_000


class Callers:
    """Finds the caller of the current request.

    The database decides every time whether a key is valid. This replica only remembers which
    organisation owns each key, so that the lookup waits in that organisation's queue and not behind
    unknown keys.
    """

    def __init__(self, database: Database, rate_limiter: RateLimiter) -> None:
        self._database = database
        self._rate_limiter = rate_limiter
        # By a key's hash, a key's id or a sandbox's id. The oldest comes first.
        self._owners: dict[bytes | str, str] = {}

    async def admit_key(self, key: str) -> Caller:
        """Authenticate the key, and apply its organisation's rate limit."""
        lookup = partial(keys.authenticate, self._database, key)
        return await self._admit(hash_api_key(key), lookup)

    async def admit_key_id(self, key_id: str) -> Caller:
        """Authenticate and rate-limit a request whose verified token stands for this key."""
        return await self._admit(key_id, partial(keys.find_caller, self._database, key_id))

    async def recognise_key(self, key: str) -> None:
        """Charge the request before its body is read. The route must still admit the key."""
        lookup = partial(keys.authenticate, self._database, key)
        if not self._charge_owner(name := hash_api_key(key)):
            await self._find(name, lookup)

    async def recognise_key_id(self, key_id: str) -> None:
        """Charge a request whose verified token stands for this key, before its body is read."""
        if not self._charge_owner(key_id):
            await self._find(key_id, partial(keys.find_caller, self._database, key_id))

    async def recognise_visitor(self, sandbox_id: str) -> None:
        """Charge a request to an exposed port. Visitors cannot use up the owner's own budget."""
        if not self._charge_owner(sandbox_id):
            owner = await ports.find_organisation(self._database, sandbox_id)
            self._remember(sandbox_id, f"(visitors of {owner})")

    async def require_still_valid(self, caller: Caller) -> Caller:
        """Read the key again. Raise if it has since been revoked, or its organisation suspended."""
        return await self._find(caller.id, partial(keys.find_caller, self._database, caller.id))

    async def _admit(
        self, name: bytes | str, lookup: Callable[[], Awaitable[Caller | None]]
    ) -> Caller:
        self._charge_owner(name)
        caller = await self._find(name, lookup)
        current_request().key_id = caller.id
        await self._rate_limiter.admit(caller.organisation_id, caller.requests_per_second)
        return caller

    async def _find(
        self, name: bytes | str, lookup: Callable[[], Awaitable[Caller | None]]
    ) -> Caller:
        if (caller := await lookup()) is None:
            self._owners.pop(name, None)
            detail = (
                "The API key is unknown, or was revoked. Ask an admin to run `fireyard key create`."
            )
            raise AuthenticationError(Code.UNAUTHENTICATED, detail)
        logs.bind(key_id=caller.id)
        self._remember(name, caller.organisation_id)
        if caller.suspension:
            detail = (
                f"An operator has suspended organisation {caller.organisation}. "
                f"Ask an operator to resume it. The reason given: {caller.suspension.reason}"
            )
            raise ForbiddenError(Code.ORGANISATION_SUSPENDED, detail)
        return caller

    def _remember(self, name: bytes | str, owner: str) -> None:
        self._owners.pop(name, None)
        self._owners[name] = owner
        if len(self._owners) > _REMEMBERED_OWNERS:
            del self._owners[next(iter(self._owners))]
        self._charge_owner(name)

    def _charge_owner(self, name: bytes | str) -> bool:
        if owner := self._owners.get(name):
            current_request().charge_to(owner)
        return owner is not None
