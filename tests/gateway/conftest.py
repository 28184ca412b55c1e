import logging

import pytest

from harness.gateway import plain_settings, running_gateway, serving_host
from harness.web import WebHosts


@pytest.fixture(autouse=True)
def _gateway_logs_no_error(caplog):
    yield
    records = caplog.get_records("call")
    assert not [r for r in records if r.name.startswith("fireyard") and r.levelno >= logging.ERROR]


@pytest.fixture
def web(tmp_path):
    (tmp_path / "web").mkdir()
    return WebHosts(tmp_path / "web")


@pytest.fixture
async def port(web):
    async with serving_host(web) as port:
        yield port


@pytest.fixture
async def gateway():
    async with running_gateway() as gateway:
        yield gateway


@pytest.fixture
async def guest(port, gateway):
    """A sandbox that may reach the host by name, and that has no credential."""
    return await gateway.attach("box", plain_settings(port), port)
