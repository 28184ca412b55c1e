"""What routes ask for: the services, the caller, and the guest or stream concerned."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Header, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from fireyard.control.api.auditing import audited
from fireyard.control.guest import Guest
from fireyard.control.services import Services
from fireyard.control.streams import Stream
from fireyard.model import limits
from fireyard.model.errors import AuthenticationError, Code, ForbiddenError
from fireyard.serving import logs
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
    logs.bind(key_id=caller.id)
    services.rate_limiter.admit(caller.organisation_id, caller.requests_per_second)
    return caller


TheCaller = Annotated[Caller, Depends(_caller)]


async def _admin(services: TheServices, caller: TheCaller, http: Request) -> AsyncIterator[Caller]:
    if not caller.is_admin:
        raise ForbiddenError(Code.FORBIDDEN, "This needs a key with the admin role.")
    async with audited(services.database, caller, http, with_body=True):
        yield caller


async def _operator(
    services: TheServices, caller: TheCaller, http: Request
) -> AsyncIterator[Caller]:
    if not caller.is_operator:
        detail = "This needs an admin key of the organisation that operates the platform."
        raise ForbiddenError(Code.FORBIDDEN, detail)
    async with audited(services.database, caller, http, with_body=True):
        yield caller


async def _audit(services: TheServices, caller: TheCaller, http: Request) -> AsyncIterator[None]:
    async with audited(services.database, caller, http, with_body=False):
        yield


AUDITED_WITHOUT_BODY = Depends(_audit, scope="function")
"""For routers whose changes need no role, and whose bodies may hold secrets."""


async def _sandbox(services: TheServices, caller: TheCaller, sandbox_id: str) -> SandboxRow:
    return await services.lifecycle.find(caller, sandbox_id)


TheSandbox = Annotated[SandboxRow, Depends(_sandbox)]


async def _guest(services: TheServices, sandbox: TheSandbox) -> Guest:
    return await services.reach_guest(sandbox)


AnAdmin = Annotated[Caller, Depends(_admin, scope="function")]
AnOperator = Annotated[Caller, Depends(_operator, scope="function")]
TheGuest = Annotated[Guest, Depends(_guest)]


async def _stream(
    services: TheServices, caller: TheCaller, guest: TheGuest
) -> AsyncIterator[Stream]:
    """Open until the last byte of the response is sent, or the client leaves."""
    async with services.streams.open(guest, caller) as stream:
        yield stream


AStream = Annotated[Stream, Depends(_stream)]
