"""Ask the control plane for a request's credentials, and for the values to mask in its reply.

Credential values are never cached.
"""

import asyncio
import math
import secrets
import time
from http import HTTPStatus
from typing import TypeVar
from weakref import WeakValueDictionary

import aiohttp
from cryptography.fernet import Fernet, InvalidToken

from fireyard.gateway.credentials.masking import FingerprintIndex, Mask
from fireyard.gateway.credentials.sent_values import SentValues
from fireyard.gateway.denial import DenialError
from fireyard.gateway.transport.resources import SandboxResources
from fireyard.model.gateway import (
    CREDENTIALS_PATH,
    SENT_VALUES_PATH,
    CredentialGrant,
    CredentialHeader,
    CredentialRequest,
    EgressSettings,
    Nonced,
    SentValuesPage,
    SentValuesRequest,
)
from fireyard.serving.fair_queue import FairQueue
from fireyard.serving.retry import retry

Answer = TypeVar("Answer", bound=Nonced)

_CALL_SECONDS = 30
_LONGEST_PAUSE_SECONDS = 1
_RENEWAL_RETRY_SECONDS = 0.5
_CALLS_AT_ONCE = 96  # aiohttp opens 100 connections at most.
_CALLS_PER_ORGANISATION = 32
_WAITING_CALLS_PER_ORGANISATION = 4096


class ControlClient:
    """One process's HTTP client for the control plane, shared fairly between organisations."""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url = url
        self._session = session
        self._sent_values: WeakValueDictionary[str, SentValues] = WeakValueDictionary()
        self._queue = FairQueue(
            _CALLS_AT_ONCE,
            slots_per_tenant=_CALLS_PER_ORGANISATION,
            waiting_per_tenant=_WAITING_CALLS_PER_ORGANISATION,
            when_full=_unavailable,
        )

    def sent_values_of(self, project_id: str) -> SentValues:
        """Return the project's fingerprints, which all of its sandboxes here share."""
        return self._sent_values.setdefault(project_id, SentValues())

    async def post(self, organisation_id: str, path: str, body: bytes) -> bytes:
        """Wait for the organisation's turn, send the request, and return the response's body."""
        async with (
            asyncio.timeout(_CALL_SECONDS),
            self._queue.slot(organisation_id),
            self._session.post(self._url + path, data=body, raise_for_status=True) as response,
        ):
            return await response.read()


class SandboxCredentials:
    """One sandbox's access to credentials."""

    def __init__(
        self, sandbox_id: str, control: ControlClient, resources: SandboxResources
    ) -> None:
        self._sandbox_id = sandbox_id
        self._control = control
        self._resources = resources

    def configure(self, egress: EgressSettings) -> None:
        """Apply the sandbox's new key and settings, and forget cached denials."""
        self._cipher = Fernet(egress.key)
        self._organisation_id = egress.organisation_id or self._sandbox_id
        self._sent_values = self._control.sent_values_of(egress.project_id or self._sandbox_id)
        # Denials are cached briefly. Otherwise a guest that keeps retrying through a rate limit or
        # an outage would put unlimited load on the control plane.
        self._denials: dict[frozenset[str], tuple[float, str, int, float | None]] = {}
        self._renewal_failed_at = -math.inf

    async def fetch(
        self, matching: frozenset[str], host: str, port: int, method: str, path: str
    ) -> list[CredentialHeader]:
        """Return the headers to add to a request, or raise `DenialError`.

        `matching` has the ids of the credentials that apply to the request.
        """
        if (cached := self._denials.get(matching)) and time.monotonic() < cached[0]:
            raise DenialError(*cached[1:])
        request = CredentialRequest(nonce=_nonce(), host=host, port=port, method=method, path=path)
        grant = await self._ask(CREDENTIALS_PATH, request, CredentialGrant)
        if grant.refusal:  # The wire name for a denial.
            denial = (grant.refusal.detail.removesuffix("."), grant.refusal.status)
            pause = min(grant.retry_after or 0, _LONGEST_PAUSE_SECONDS)
            self._denials[matching] = (time.monotonic() + pause, *denial, grant.retry_after)
            raise DenialError(*denial, grant.retry_after)
        if not grant.is_masked:
            raise _unavailable()
        return grant.headers

    async def mask_for(self, host: str) -> Mask:
        """Return the mask for a reply from `host`.

        Raises `DenialError` if the control plane cannot say which values to mask.
        """
        index = self._sent_values.index_if_current or await self._renew()
        return Mask(
            host, index, self._await_index, self._resources.rate_limiter, self._resources.memory
        )

    async def _await_index(self) -> FingerprintIndex:
        """Wait out a control plane outage, because a reply that has begun cannot be denied."""
        return self._sent_values.index_if_current or await retry(
            self._renew,
            when=lambda error: isinstance(error, DenialError),
            timeout=math.inf,
            interval=_RENEWAL_RETRY_SECONDS,
        )

    async def _renew(self) -> FingerprintIndex:
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                return await self._sent_values.renew(self._list_sent_values)
        except TimeoutError:
            raise _unavailable() from None

    async def _list_sent_values(self, after: int) -> SentValuesPage:
        if time.monotonic() < self._renewal_failed_at + _RENEWAL_RETRY_SECONDS:
            raise _unavailable()
        try:
            request = SentValuesRequest(nonce=_nonce(), after=after)
            return await self._ask(SENT_VALUES_PATH, request, SentValuesPage)
        except DenialError:
            self._renewal_failed_at = time.monotonic()
            raise

    async def _ask(self, path: str, request: Nonced, kind: type[Answer]) -> Answer:
        cipher = self._cipher  # The key may be rotated during the call.
        try:
            encrypted = await self._control.post(
                self._organisation_id,
                path.format(sandbox_id=self._sandbox_id),
                cipher.encrypt(request.model_dump_json().encode()),
            )
            answer = kind.model_validate_json(cipher.decrypt(encrypted))
        except (aiohttp.ClientError, OSError, InvalidToken):
            raise _unavailable() from None
        if answer.nonce != request.nonce:
            raise _unavailable()
        return answer


def _nonce() -> str:
    return secrets.token_hex(16)


def _unavailable() -> DenialError:
    rule = "the host has a credential, and the control plane did not supply it or its mask. Retry"
    return DenialError(rule, HTTPStatus.SERVICE_UNAVAILABLE, retry_after=1)
