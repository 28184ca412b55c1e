"""How a build finds a host for a job such as resolving an image."""

from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, InvalidRequestError, UnavailableError

BUSY = UnavailableError(Code.NO_CAPACITY, "The host has too many image jobs.")
SILENT = UnavailableError(Code.HOST_UNREACHABLE, "The host did not answer.")
NO_IMAGE = InvalidRequestError(Code.INVALID_REQUEST, "The registry has no such image.")


async def build_with(control, monkeypatch, errors):
    """Build while hosts answer with `errors` in turn. Return the hosts tried, and the log."""
    tried = []

    async def run_job(self, host, *_):
        tried.append(host.name)
        raise errors[len(tried) - 1]

    monkeypatch.setattr(Workers, "run_job", run_job)
    request = {"name": "t", "image": "registry.test/image"}
    started = (await control.http.post("/v1/builds", json=request)).raise_for_status().json()
    await control.settle()
    build = (await control.http.get(f"/v1/builds/{started['id']}")).json()
    assert NO_IMAGE.detail in build["error"]
    log = await control.http.get(f"/v1/builds/{started['id']}/log")
    return tried, log.raise_for_status().text


async def test_a_declined_job_goes_to_the_next_host_at_once(control, monkeypatch):
    tried, log = await build_with(control, monkeypatch, [BUSY, NO_IMAGE])

    assert sorted(tried) == ["host-1", "host-2"]
    assert "Waiting" not in log


async def test_a_build_waits_for_a_host_and_logs_the_wait_once(control, monkeypatch):
    monkeypatch.setattr("fireyard.control.builds.attempt._RETRY_SECONDS", 0.01)

    tried, log = await build_with(control, monkeypatch, [SILENT, BUSY, BUSY, SILENT, NO_IMAGE])

    assert len(tried) == 5
    assert log.count(f"Waiting for a host. {BUSY.detail}") == log.count("Waiting") == 1


async def test_a_job_that_fails_is_not_repeated(control, monkeypatch):
    tried, _ = await build_with(control, monkeypatch, [NO_IMAGE])

    assert len(tried) == 1
