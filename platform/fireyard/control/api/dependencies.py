"""What routes ask for: the services, the caller, and the guest or stream concerned."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Header, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from fireyard.control.guest import Guest
from fireyard.control.services import Services
from fireyard.control.streams import Stream
from fireyard.model import limits
from fireyard.model.errors import AuthenticationError, Code, ForbiddenError
from fireyard.store import keys
from fireyard.store.keys import Caller
from fireyard.store.sandbox_rows import SandboxRow


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


TheServices = Annotated[Services, Depends(_services)]
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]+$",
        max_length=limits.IDEMPOTENCY_KEY_CHARACTERS,
        description="A repeat of this request with the same key takes effect once.",
    ),
]


async def _caller(services: TheServices, bearer: Bearer) -> Caller:
    if bearer is None:
        detail = "Send an API key as `Authorization: Bearer KEY`."
        raise AuthenticationError(Code.UNAUTHENTICATED, detail)
    return admit(services, await keys.authenticate(services.database, bearer.credentials))


def admit(services: Services, caller: Caller | None) -> Caller:
    if caller is None:
        raise AuthenticationError(Code.UNAUTHENTICATED, "The API key is unknown, or was revoked.")
    services.rate_limiter.admit(caller.organisation_id, caller.requests_per_second)
    return caller


TheCaller = Annotated[Caller, Depends(_caller)]


async def _admin(caller: TheCaller) -> Caller:
    if not caller.is_admin:
        raise ForbiddenError(Code.FORBIDDEN, "This needs a key with the admin role.")
    return caller


async def _operator(caller: TheCaller) -> Caller:
    if not caller.is_operator:
        detail = "This needs an admin key of the organisation that operates the platform."
        raise ForbiddenError(Code.FORBIDDEN, detail)
    return caller


async def _sandbox(services: TheServices, caller: TheCaller, sandbox_id: str) -> SandboxRow:
    return await services.lifecycle.find(caller, sandbox_id)


TheSandbox = Annotated[SandboxRow, Depends(_sandbox)]


async def _guest(services: TheServices, sandbox: TheSandbox) -> Guest:
    return await services.reach_guest(sandbox)


AnAdmin = Annotated[Caller, Depends(_admin)]
AnOperator = Annotated[Caller, Depends(_operator)]
TheGuest = Annotated[Guest, Depends(_guest)]


async def _stream(
    services: TheServices, caller: TheCaller, guest: TheGuest
) -> AsyncIterator[Stream]:
    """Open until the last byte of the response is sent, or the client leaves."""
    async with services.streams.open(guest, caller) as stream:
        yield stream


AStream = Annotated[Stream, Depends(_stream)]
