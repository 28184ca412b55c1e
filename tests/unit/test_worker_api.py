"""The error code with which a busy worker answers each release of control."""

from types import SimpleNamespace

import httpx
import pytest

from fireyard.model.errors import Code, UnavailableError
from fireyard.worker.api import create_app


@pytest.mark.parametrize(
    ("raised", "query", "answered"),
    [
        (Code.HOST_BUSY, "&tenant=org1", "host_busy"),
        (Code.HOST_BUSY, "&tenant=", "host_busy"),
        (Code.HOST_BUSY, "", "no_capacity"),
        (Code.STORAGE_FAILED, "", "storage_failed"),
    ],
)
async def test_control_that_names_no_tenant_gets_a_code_that_it_knows(raised, query, answered):
    async def stop(sandbox_id, generation):
        raise UnavailableError(raised, "Not now.")

    transport = httpx.ASGITransport(create_app(SimpleNamespace(stop=stop), None, None, None))
    async with httpx.AsyncClient(transport=transport, base_url="http://worker") as client:
        response = await client.post(f"/v1/sandboxes/vm1/stop?generation=1{query}")

    assert (response.status_code, response.json()["code"]) == (503, answered)
