"""A gateway's calls to the control plane, each encrypted with the key of one sandbox."""

import asyncio
import secrets
from typing import TypeVar

import aiohttp
from cryptography.fernet import Fernet, InvalidToken

from fireyard.model.gateway import EgressSettings, Nonced
from fireyard.serving.fair_queue import FairQueue

Answer = TypeVar("Answer", bound=Nonced)

CALL_SECONDS = 30
_CALLS_AT_ONCE = 96  # aiohttp opens 100 connections at most.
_CALLS_PER_ORGANISATION = 32
_WAITING_CALLS_PER_ORGANISATION = 4096


class ControlUnavailableError(Exception):
    """The control plane gave no valid answer."""


class ControlClient:
    """One process's HTTP client for the control plane, shared fairly between organisations."""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url = url
        self._session = session
        self._queue = FairQueue(
            _CALLS_AT_ONCE,
            slots_per_tenant=_CALLS_PER_ORGANISATION,
            waiting_per_tenant=_WAITING_CALLS_PER_ORGANISATION,
            when_full=ControlUnavailableError,
        )

    async def post(self, organisation_id: str, path: str, body: bytes) -> bytes:
        """Wait for the organisation's turn, send the request, and return the response's body."""
        async with (
            asyncio.timeout(CALL_SECONDS),
            self._queue.slot(organisation_id),
            self._session.post(self._url + path, data=body, raise_for_status=True) as response,
        ):
            return await response.read()


class SandboxLink:
    """The calls on behalf of one sandbox."""

    def __init__(self, sandbox_id: str, control: ControlClient) -> None:
        self._sandbox_id = sandbox_id
        self._control = control

    def configure(self, egress: EgressSettings) -> None:
        """Apply the sandbox's new key."""
        self._key = egress.key
        self._organisation_id = egress.organisation_id or self._sandbox_id

    async def ask(self, path: str, request: Nonced, kind: type[Answer]) -> Answer:
        """Send a request, and return the reply to that very request."""
        cipher = Fernet(self._key)  # The key may be rotated during the call.
        try:
            encrypted = await self._control.post(
                self._organisation_id,
                path.format(sandbox_id=self._sandbox_id),
                cipher.encrypt(request.model_dump_json().encode()),
            )
            answer = kind.model_validate_json(cipher.decrypt(encrypted))
        except (aiohttp.ClientError, OSError, InvalidToken):
            raise ControlUnavailableError from None
        if answer.nonce != request.nonce:
            raise ControlUnavailableError
        return answer


def new_nonce() -> str:
    """Return a value for `Nonced.nonce`."""
    return secrets.token_hex(16)
