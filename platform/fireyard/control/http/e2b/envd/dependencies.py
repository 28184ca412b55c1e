import base64
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from fastapi import Depends, Header, Request
from pydantic import TypeAdapter

from fireyard.control.guest.client import Guest
from fireyard.control.guest.streams import Stream
from fireyard.control.http.e2b.common import timeouts, tokens
from fireyard.control.http.e2b.common.dependencies import find_usable_sandbox
from fireyard.control.http.e2b.common.wire import PORT_HEADERS, invalid, translating
from fireyard.control.http.ports.addressing import PortRequest
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.control.wiring import Services
from fireyard.guest.framing import UNBOUND
from fireyard.model.errors import AuthenticationError, Code
from fireyard.model.fields import UserName
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

AccessToken = Annotated[str, Header(alias="X-Access-Token")]

_USER_NAME: TypeAdapter[str] = TypeAdapter(UserName)


@dataclass(frozen=True)
class Visit:
    """A request to what E2B calls a sandbox's daemon."""

    services: Services
    caller: Caller
    guest: Guest
    user: str

    @property
    def file_user(self) -> str:
        """E2B reads and writes anywhere, and only gives the user what it makes."""
        return UNBOUND + self.user

    def stream(self) -> AbstractAsyncContextManager[Stream]:
        in_time = partial(timeouts.require_time_left, self.services, self.guest.sandbox)
        return self.services.streams.open(self.guest, self.caller, in_time)


def named_sandbox(services: Services, http: Request) -> str | None:
    """Some clients name it by host or header, and some send only its token."""
    request = PortRequest.recognise(http.scope, services.settings.ports_url, PORT_HEADERS)
    return request.sandbox_id if request else None


async def find_by_token(services: Services, http: Request, token: str) -> tuple[Caller, SandboxRow]:
    caller, sandbox_id = await tokens.redeem(services, "sandbox", token)
    if named_sandbox(services, http) not in (None, sandbox_id):
        raise AuthenticationError(Code.UNAUTHENTICATED, "The token is for another sandbox.")
    return caller, await find_usable_sandbox(services, caller, sandbox_id)


async def begin_visit(services: Services, http: Request, token: str, user: str | None) -> Visit:
    caller, sandbox = await find_by_token(services, http, token)
    guest = await timeouts.reach(services, sandbox)
    return Visit(services, caller, guest, guest.user_or_default(user))


async def _visit(services: TheServices, http: Request, token: AccessToken = "") -> Visit:
    return await begin_visit(services, http, token, _basic_user(http))


TheVisit = Annotated[Visit, Depends(_visit)]


async def _stream(visit: TheVisit) -> AsyncIterator[Stream]:
    async with visit.stream() as stream:
        yield stream


AStream = Annotated[Stream, Depends(_stream)]


def _basic_user(http: Request) -> str | None:
    scheme, _, encoded = http.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        name = base64.b64decode(encoded, validate=True).decode().partition(":")[0]
    except ValueError:
        raise invalid("Authorization", "it is not a user's name in base64") from None
    with translating("user"):
        return _USER_NAME.validate_python(name)
