"""FastAPI dependencies that supply the services, the caller, and a sandbox, guest or stream."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, Header, Request, WebSocket
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param

from fireyard.control.builds.access import require_may_use
from fireyard.control.fleet.operator_actions import OperatorActions
from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Stream
from fireyard.control.http.shared.auditing import audited
from fireyard.control.runtime.admission import WORKERS, current_request
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.errors import AuthenticationError, Code, ForbiddenError
from fireyard.model.gateway import APPROVALS_PATH, CREDENTIALS_PATH
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

_FOR_GATEWAYS = tuple(path.partition("{")[0] for path in (CREDENTIALS_PATH, APPROVALS_PATH))
_FOR_WORKERS = "/internal/"


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


TheServices = Annotated[Services, Depends(_services)]
read_bearer = HTTPBearer(auto_error=False)
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(read_bearer)]
IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        pattern=r"^[ -~]+$",
        max_length=limits.IDEMPOTENCY_KEY_CHARACTERS,
        description="Makes retries safe: requests with the same key take effect only once.",
    ),
]


async def identify_caller(http: Request) -> None:
    """Charge the request to its sender before the body is read. Raise if the sender is unknown."""
    services, bearer, path = await _services(http), await read_bearer(http), http.scope["path"]
    if path.startswith(_FOR_GATEWAYS):
        return  # The body authenticates a gateway, so the anonymous budget pays for the body.
    if path.startswith(_FOR_WORKERS):
        await services.worker_identity.require_worker(bearer.credentials if bearer else "")
        current_request().charge_to(WORKERS)
    else:
        await services.callers.recognise_key(_key_in(bearer))


async def _caller(services: TheServices, bearer: Bearer) -> Caller:
    return await services.callers.admit_key(_key_in(bearer))


async def admit_websocket(socket: WebSocket) -> Caller:
    """Return the caller of a WebSocket route, for which FastAPI's bearer scheme does not work."""
    scheme, key = get_authorization_scheme_param(socket.headers.get("authorization"))
    is_bearer = scheme.lower() == "bearer"
    bearer = HTTPAuthorizationCredentials(scheme=scheme, credentials=key) if is_bearer else None
    return await _caller(socket.app.state.services, bearer)


def _key_in(bearer: Bearer) -> str:
    if bearer is None:
        detail = "Send an API key as `Authorization: Bearer KEY`."
        raise AuthenticationError(Code.UNAUTHENTICATED, detail)
    return bearer.credentials


TheCaller = Annotated[Caller, Depends(_caller)]


async def _unaudited_admin(caller: TheCaller) -> Caller:
    if not caller.is_admin:
        raise ForbiddenError(Code.FORBIDDEN, "This request needs an API key with the admin role.")
    return caller


AnUnauditedAdmin = Annotated[Caller, Depends(_unaudited_admin)]
"""For a route that writes its own audit entry."""


async def _admin(
    services: TheServices, caller: AnUnauditedAdmin, http: Request
) -> AsyncIterator[Caller]:
    async with audited(services.database, caller, http, with_body=True):
        yield caller


def require_operator(caller: Caller) -> None:
    """Raise unless the key may administer the platform."""
    if not caller.is_operator:
        detail = "This request needs an admin key of the organisation that operates the platform."
        raise ForbiddenError(Code.FORBIDDEN, detail)


async def _operator(
    services: TheServices, caller: TheCaller, http: Request
) -> AsyncIterator[Caller]:
    require_operator(caller)
    async with audited(services.database, caller, http, with_body=True):
        yield caller


async def _audit(services: TheServices, caller: TheCaller, http: Request) -> AsyncIterator[None]:
    async with audited(services.database, caller, http, with_body=False):
        yield


AUDITED_WITHOUT_BODY = Depends(_audit, scope="function")
"""For routers whose changes need no role, and whose bodies may hold secrets."""


async def _audit_with_body(
    services: TheServices, caller: TheCaller, http: Request
) -> AsyncIterator[None]:
    async with audited(services.database, caller, http, with_body=True):
        yield


AUDITED = Depends(_audit_with_body, scope="function")
"""For routers that check their own permissions."""


async def _operator_actions(services: TheServices) -> OperatorActions:
    return OperatorActions(
        services.database, services.workers, services.resumer, services.cloud, services.settings
    )


TheActions = Annotated[OperatorActions, Depends(_operator_actions)]


async def _sandbox(
    services: TheServices, caller: TheCaller, http: Request, sandbox_id: str
) -> SandboxRow:
    sandbox = await find_sandbox(services.database, caller, sandbox_id)
    if http.method != "GET":
        await require_may_use(services.database, caller, sandbox)
    return sandbox


TheSandbox = Annotated[SandboxRow, Depends(_sandbox)]


async def _guest(services: TheServices, caller: TheCaller, sandbox_id: str) -> Guest:
    sandbox = await find_sandbox(services.database, caller, sandbox_id)
    await require_may_use(services.database, caller, sandbox)
    return await services.guests.reach(sandbox)


AnAdmin = Annotated[Caller, Depends(_admin, scope="function")]
AnOperator = Annotated[Caller, Depends(_operator, scope="function")]
TheGuest = Annotated[Guest, Depends(_guest)]


async def _stream(
    services: TheServices, caller: TheCaller, guest: TheGuest
) -> AsyncIterator[Stream]:
    """Keep a stream open until the response is sent or the client disconnects."""
    async with services.streams.open(guest, caller) as stream:
        yield stream


AStream = Annotated[Stream, Depends(_stream)]
