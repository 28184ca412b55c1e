"""The real control process, with the certificate that a stack gives it."""

import sys

import aiohttp
import pytest

from fireyard.model import limits
from fireyard.model.hosts import HEARTBEAT_PATH
from fireyard.serving.control_link import ControlLinkSettings
from fireyard.worker.control_plane.client import ControlClient
from fireyard.worker.settings import WorkerSettings
from harness import servers
from harness.platform import free_port
from infra.private_certificate import issue_private_certificate


async def test_control_serves_tls_to_clients_that_trust_its_ca(tmp_path, database_url):
    issued, other = (issue_private_certificate("localhost", "CA") for _ in range(2))
    files = {"tls.crt": issued.certificate, "tls.key": issued.private_key, "key": "0" * 64}
    for name, text in (
        files | {"own": issued.ca_certificate, "other": other.ca_certificate}
    ).items():
        (tmp_path / name).write_text(text)
    port, tls_port = free_port(), free_port()
    env = {
        "FIREYARD_DATABASE_URL": database_url,
        "FIREYARD_WORKER_TOKEN_FILE": str(tmp_path / "key"),
        "FIREYARD_MASTER_KEY_FILE": str(tmp_path / "key"),
        "FIREYARD_OBJECT_STORE": str(tmp_path / "objects"),
        "FIREYARD_PORT": str(port),
        "FIREYARD_TLS_PORT": str(tls_port),
        "FIREYARD_TLS_DIR": str(tmp_path),
    }
    url = f"https://localhost:{tls_port}"

    async def status(ca, **headers):
        settings = ControlLinkSettings(control_url=url, control_ca_file=tmp_path / ca)
        async with aiohttp.ClientSession() as session:
            reply = await session.get(f"{url}/readyz", headers=headers, ssl=settings.control_tls())
            return reply.status

    async def call_as_a_worker():
        settings = WorkerSettings.model_construct(
            control_url=url, control_ca_file=tmp_path / "own", worker_token_file=tmp_path / "key"
        )
        async with aiohttp.ClientSession() as any_session:
            await ControlClient(settings, any_session).post(
                HEARTBEAT_PATH, ControlLinkSettings(control_url=url)
            )

    is_ready = servers.answers(f"http://127.0.0.1:{port}/readyz")
    with servers.running(
        [sys.executable, "-m", "fireyard.control"], tmp_path / "log", is_ready, env
    ):
        assert await status("own") == 200
        assert await status("own", large="x" * limits.HTTP_HEAD_BYTES) == 431
        with pytest.raises(aiohttp.ClientResponseError, match=r"400|422"):
            await call_as_a_worker()  # Control answers, and the body is not a heartbeat.
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await status("other")

    assert "Traceback" not in (tmp_path / "log").read_text()
