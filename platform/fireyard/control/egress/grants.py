"""Answering a gateway that needs the credentials for one request, or the values to mask.

Both messages are sealed with a key that is the placement's alone. It proves which sandbox the
gateway speaks for, and keeps the value secret on a link that may be plain HTTP.
"""

import asyncio

from cryptography.fernet import Fernet, InvalidToken

from fireyard.control.egress.credential_choice import as_header, for_request
from fireyard.control.egress.sent_values import SentValues
from fireyard.control.http.e2b.rules import fill_in
from fireyard.control.runtime.admission import current_request
from fireyard.control.wiring import Services
from fireyard.model.credentials import CredentialInfo, SecretReference
from fireyard.model.errors import (
    AuthenticationError,
    Code,
    FireyardError,
    RateLimitError,
    UnavailableError,
)
from fireyard.model.gateway import (
    CredentialGrant,
    CredentialHeader,
    CredentialRequest,
    SentValuesRequest,
)
from fireyard.model.ids import is_id
from fireyard.model.sandboxes import State
from fireyard.store.egress import credentials
from fireyard.store.egress.credentials import TakenUse
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_REQUEST_LIFETIME_SECONDS = 120


async def answer_gateway(services: Services, sandbox_id: str, encrypted: bytes) -> bytes:
    """Answer a `CredentialRequest` with a `CredentialGrant`."""
    sandbox, cipher, opened = await _authenticate(services, sandbox_id, encrypted)
    request = CredentialRequest.model_validate_json(opened)
    taken: list[tuple[TakenUse, CredentialInfo, CredentialHeader]] = []
    try:
        chosen = for_request(await services.egress.credentials_of(sandbox), request)
        for credential in chosen:
            if use := await credentials.take_use(
                services.database, credential.id, sandbox, request
            ):
                header = await _read(services, sandbox.project_id, credential, use)
                taken.append((use, credential, header))
        announce = _sent_values(services).announce
        await asyncio.gather(*(announce(sandbox, by, header.secrets) for _, by, header in taken))
        headers = [header for *_, header in taken]
        grant = CredentialGrant(nonce=request.nonce, headers=headers, is_masked=True)
    except FireyardError as error:
        for use, *_ in taken:
            await credentials.give_back(services.database, use, "withheld")
        grant = CredentialGrant(
            nonce=request.nonce, refusal=error.to_problem(), retry_after=error.retry_after
        )
    return cipher.encrypt(grant.model_dump_json().encode())


async def list_sent_values(services: Services, sandbox_id: str, encrypted: bytes) -> bytes:
    """Answer a `SentValuesRequest` with a `SentValuesPage`."""
    sandbox, cipher, opened = await _authenticate(services, sandbox_id, encrypted)
    request = SentValuesRequest.model_validate_json(opened)
    page = await _sent_values(services).list_for(sandbox, request)
    return cipher.encrypt(page.model_dump_json().encode())


def _sent_values(services: Services) -> SentValues:
    return SentValues(services.database, services.vault, services.secrets, services.egress)


async def _authenticate(
    services: Services, sandbox_id: str, encrypted: bytes
) -> tuple[SandboxRow, Fernet, bytes]:
    """Return the sandbox, its placement's cipher and the decrypted request."""
    sandbox = await sandboxes.find(services.database, sandbox_id) if is_id(sandbox_id) else None
    refusal = AuthenticationError(Code.UNAUTHENTICATED, "This is no running sandbox's gateway.")
    if sandbox is None or sandbox.state == State.DELETED or not sandbox.holds_host:
        raise refusal
    cipher = Fernet(services.secrets.gateway_key(sandbox.id, sandbox.generation))
    try:
        opened = cipher.decrypt(encrypted, ttl=_REQUEST_LIFETIME_SECONDS)
    except InvalidToken:
        raise refusal from None
    current_request().charge_to(f"(gateways of {sandbox.organisation_id})")
    return sandbox, cipher, opened


async def _read(
    services: Services, project_id: str, credential: CredentialInfo, use: TakenUse
) -> CredentialHeader:
    if use.outcome == "rate_limited":
        most = credential.uses_per_minute
        detail = f"the credential `{credential.name}` is limited to {most} uses a minute."
        raise RateLimitError(Code.RATE_LIMITED, detail, retry_after=use.wait_seconds)
    try:
        if use.sealed:
            value = await services.vault.unseal(credential.id, use.sealed)
        else:
            reference = SecretReference(id=str(use.secret_id), key=use.secret_key)
            value = await services.vault.follow(use.organisation, reference)
        if credential.is_rule:
            return await fill_in(services, project_id, credential, value)
    except FireyardError as error:
        await credentials.give_back(services.database, use, "unreadable")
        detail = f"the credential `{credential.name}` cannot be read. {error.detail}"
        raise UnavailableError(error.code, detail, retry_after=1) from error
    return as_header(credential, value)
