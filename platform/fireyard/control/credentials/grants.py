"""Answering a gateway that needs the credentials for one request, or the values to mask."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fireyard.control.credentials.sent_values import SentValues
from fireyard.control.egress.credential_choice import as_header, for_request
from fireyard.control.egress.enforcement import Egress
from fireyard.control.egress.gateway_requests import authenticate_gateway
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.secrets.vault import Vault
from fireyard.model.credentials import CredentialInfo
from fireyard.model.errors import Code, FireyardError, RateLimitError, UnavailableError
from fireyard.model.gateway import (
    CredentialGrant,
    CredentialHeader,
    CredentialRequest,
    SentValuesRequest,
)
from fireyard.store.database import Database
from fireyard.store.egress import credentials
from fireyard.store.egress.credentials import TakenUse

RenderRule = Callable[[str, CredentialInfo, str], Awaitable[CredentialHeader]]
"""Builds the header of a header rule, given the project's id, the rule and its stored text."""


@dataclass(frozen=True)
class Grants:
    """Gives gateways credential values, one request at a time."""

    database: Database
    vault: Vault
    secrets: PlatformSecrets
    egress: Egress
    sent_values: SentValues

    async def answer_gateway(
        self, sandbox_id: str, encrypted: bytes, render_rule: RenderRule
    ) -> bytes:
        """Answer a `CredentialRequest` with a `CredentialGrant`."""
        sandbox, cipher, decrypted = await authenticate_gateway(
            self.database, self.secrets, sandbox_id, encrypted
        )
        request = CredentialRequest.model_validate_json(decrypted)
        taken: list[tuple[TakenUse, CredentialInfo, CredentialHeader]] = []
        try:
            chosen = for_request(await self.egress.credentials_of(sandbox), request)
            for credential in chosen:
                if use := await credentials.take_use(
                    self.database, credential.id, sandbox.id, sandbox.project_id, request
                ):
                    header = await self._read(sandbox.project_id, credential, use, render_rule)
                    taken.append((use, credential, header))
            announce = self.sent_values.announce
            await asyncio.gather(
                *(announce(sandbox, by, header.secrets) for _, by, header in taken)
            )
            headers = [header for *_, header in taken]
            grant = CredentialGrant(nonce=request.nonce, headers=headers, is_masked=True)
        except FireyardError as error:
            for use, *_ in taken:
                await credentials.give_back(self.database, use, "withheld")
            grant = CredentialGrant(
                nonce=request.nonce, refusal=error.to_problem(), retry_after=error.retry_after
            )
        return cipher.encrypt(grant.model_dump_json().encode())

    async def list_sent_values(self, sandbox_id: str, encrypted: bytes) -> bytes:
        """Answer a `SentValuesRequest` with a `SentValuesPage`."""
        sandbox, cipher, decrypted = await authenticate_gateway(
            self.database, self.secrets, sandbox_id, encrypted
        )
        request = SentValuesRequest.model_validate_json(decrypted)
        page = await self.sent_values.list_for(sandbox, request)
        return cipher.encrypt(page.model_dump_json().encode())

    async def _read(
        self, project_id: str, credential: CredentialInfo, use: TakenUse, render_rule: RenderRule
    ) -> CredentialHeader:
        if use.outcome == "rate_limited":
            most = credential.uses_per_minute
            detail = f"the credential `{credential.name}` is limited to {most} uses a minute."
            raise RateLimitError(Code.RATE_LIMITED, detail, retry_after=use.wait_seconds)
        try:
            value = await self.vault.read_credential(credential.id, use)
            if credential.is_rule:
                return await render_rule(project_id, credential, value)
        except FireyardError as error:
            await credentials.give_back(self.database, use, "unreadable")
            detail = f"the credential `{credential.name}` cannot be read. {error.detail}"
            raise UnavailableError(error.code, detail, retry_after=1) from error
        return as_header(credential, value)
