"""The HTTP client for the control plane's internal routes."""

import aiohttp
from pydantic import BaseModel

from fireyard.model.errors import PROBLEM_MEDIA_TYPE, Problem
from fireyard.worker.settings import WorkerSettings

_REQUEST_SECONDS = 30


class ControlClient:
    """Posts to control, authenticated with the worker's token."""

    def __init__(self, settings: WorkerSettings, session: aiohttp.ClientSession) -> None:
        self._settings = settings
        self._session = session
        self._tls = settings.control_tls()

    async def post(self, path: str, body: BaseModel) -> bytes:
        """Send `body` as JSON, and return the response's body. Raise on an HTTP error."""
        # The token is read for each request, because its provider may rotate it.
        token = self._settings.worker_token_file.read_text().strip()
        async with self._session.post(
            self._settings.control_url + path,
            json=body.model_dump(mode="json"),
            headers={"Authorization": f"Bearer {token}"},
            ssl=self._tls,
            timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS),
        ) as response:
            reply = await response.read()
            if not response.ok and response.content_type == PROBLEM_MEDIA_TYPE:
                response.reason = Problem.model_validate_json(reply).detail
            response.raise_for_status()
            return reply
