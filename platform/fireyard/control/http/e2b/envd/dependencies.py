"""FastAPI dependencies that authenticate an envd request and reach its guest."""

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
class EnvdRequest:
    """An authenticated request to a sandbox's envd, and the guest user that it acts as."""

    services: Services
    caller: Caller
    guest: Guest
    user: str

    @property
    def file_user(self) -> str:
        """The user for file calls. As in envd, the user owns new files but may access any file."""
        return UNBOUND + self.user

    def stream(self) -> AbstractAsyncContextManager[Stream]:
        """Open a stream that ends when the key is revoked or the sandbox times out."""
        in_time = partial(timeouts.require_time_left, self.services, self.guest.sandbox)
        return self.services.streams.open(self.guest, self.caller, in_time)


def named_sandbox(services: Services, http: Request) -> str | None:
    """Return the sandbox id in the host name or headers. Some clients send only a token."""
    request = PortRequest.recognise(http.scope, services.settings.ports_url, PORT_HEADERS)
    return request.sandbox_id if request else None


async def find_by_token(services: Services, http: Request, token: str) -> tuple[Caller, SandboxRow]:
    """Return the caller and the sandbox that an access token stands for."""
    caller, sandbox_id = await tokens.redeem(services, "sandbox", token)
    if named_sandbox(services, http) not in (None, sandbox_id):
        raise AuthenticationError(Code.UNAUTHENTICATED, "The token is for another sandbox.")
    return caller, await find_usable_sandbox(services, caller, sandbox_id)


async def open_envd_request(
    services: Services, http: Request, token: str, user: str | None
) -> EnvdRequest:
    """Authenticate an envd request, and reach the sandbox's guest."""
    caller, sandbox = await find_by_token(services, http, token)
    guest = await timeouts.reach(services, sandbox)
    return EnvdRequest(services, caller, guest, guest.user_or_default(user))


async def _envd_request(
    services: TheServices, http: Request, token: AccessToken = ""
) -> EnvdRequest:
    return await open_envd_request(services, http, token, _basic_user(http))


TheEnvdRequest = Annotated[EnvdRequest, Depends(_envd_request)]


async def _stream(envd: TheEnvdRequest) -> AsyncIterator[Stream]:
    async with envd.stream() as stream:
        yield stream


AStream = Annotated[Stream, Depends(_stream)]


def _basic_user(http: Request) -> str | None:
    scheme, _, encoded = http.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        name = base64.b64decode(encoded, validate=True).decode().partition(":")[0]
    except ValueError:
        raise invalid("Authorization", "the value is not a user name in base64") from None
    with translating("user"):
        return _USER_NAME.validate_python(name)
