"""Ask the control plane for a request's credentials, and for the values to mask in its reply.

Credential values are never cached.
"""

import asyncio
import math
import time
from http import HTTPStatus

from fireyard.gateway.control_client import (
    CALL_SECONDS,
    Answer,
    ControlUnavailableError,
    SandboxLink,
    new_nonce,
)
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
    Nonced,
    SentValuesPage,
    SentValuesRequest,
)
from fireyard.serving.retry import retry

_LONGEST_PAUSE_SECONDS = 1
_RENEWAL_RETRY_SECONDS = 0.5


class SandboxCredentials:
    """One sandbox's access to credentials."""

    def __init__(self, link: SandboxLink, resources: SandboxResources) -> None:
        self._link = link
        self._resources = resources

    def configure(self, sent_values: SentValues) -> None:
        """Use the fingerprints of the sandbox's project, and forget cached denials."""
        self._sent_values = sent_values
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
        request = CredentialRequest(
            nonce=new_nonce(), host=host, port=port, method=method, path=path
        )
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
            async with asyncio.timeout(CALL_SECONDS):
                return await self._sent_values.renew(self._list_sent_values)
        except TimeoutError:
            raise _unavailable() from None

    async def _list_sent_values(self, after: int) -> SentValuesPage:
        if time.monotonic() < self._renewal_failed_at + _RENEWAL_RETRY_SECONDS:
            raise _unavailable()
        try:
            request = SentValuesRequest(nonce=new_nonce(), after=after)
            return await self._ask(SENT_VALUES_PATH, request, SentValuesPage)
        except DenialError:
            self._renewal_failed_at = time.monotonic()
            raise

    async def _ask(self, path: str, request: Nonced, kind: type[Answer]) -> Answer:
        try:
            return await self._link.ask(path, request, kind)
        except ControlUnavailableError:
            raise _unavailable() from None


def _unavailable() -> DenialError:
    rule = "the host has a credential, and the control plane did not supply it or its mask. Retry"
    return DenialError(rule, HTTPStatus.SERVICE_UNAVAILABLE, retry_after=1)
