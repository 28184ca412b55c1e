"""FastAPI dependencies that supply the caller and the sandbox to E2B's routes."""

from typing import Annotated

from fastapi import Depends, Header, Request

from fireyard.control.builds.access import require_may_use
from fireyard.control.http.e2b.common import connect, timeouts, tokens
from fireyard.control.http.shared.dependencies import Bearer, TheServices, read_bearer
from fireyard.control.wiring import Services
from fireyard.model.errors import AuthenticationError, Code
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller


async def identify_caller(http: Request) -> None:
    """Charge the request to its sender before the body is read. Raise if the sender is unknown."""
    services: Services = http.app.state.services
    bearer, path = await read_bearer(http), http.scope["path"]
    if path.startswith(connect.SERVICES):
        token = http.headers.get("x-access-token", "")
        await services.callers.recognise_key_id(tokens.check(services, "sandbox", token)[1])
    elif path.startswith("/volumecontent/"):
        token = bearer.credentials if bearer else ""
        await services.callers.recognise_key_id(tokens.check(services, "volume", token)[1])
    else:
        await services.callers.recognise_key(_key_in(http.headers.get("x-api-key", ""), bearer))


async def _caller(
    services: TheServices, bearer: Bearer, key: Annotated[str, Header(alias="X-API-Key")] = ""
) -> Caller:
    return await services.callers.admit_key(_key_in(key, bearer))


def _key_in(header: str, bearer: Bearer) -> str:
    if key := header or (bearer.credentials if bearer else ""):
        return key
    raise AuthenticationError(Code.UNAUTHENTICATED, "Send an API key as `X-API-Key`.")


TheCaller = Annotated[Caller, Depends(_caller)]


async def find_usable_sandbox(
    services: TheServices, caller: TheCaller, sandbox_id: str
) -> SandboxRow:
    """Return the sandbox, or raise if it has ended or the caller may not use it."""
    sandbox = await timeouts.find(services, caller, sandbox_id)
    await require_may_use(services.database, caller, sandbox)
    return sandbox


TheSandbox = Annotated[SandboxRow, Depends(find_usable_sandbox)]
