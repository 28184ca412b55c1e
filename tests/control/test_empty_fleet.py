"""A fleet that scales to no hosts, and hosts that reboot, on a mock of Auto Scaling."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager
from functools import cache
from unittest.mock import AsyncMock

import pytest
from botocore.loaders import create_loader
from prometheus_client import REGISTRY

from fireyard.control.controllers.fleet import reconcile_fleet
from fireyard.control.controllers.gauges import measure_fleet
from fireyard.control.workers.client import Workers
from fireyard.model.errors import Code, InvalidRequestError, UnavailableError
from fireyard.model.pools import PoolSpec
from fireyard.store.fleet import unmet_demand
from harness.autoscaling import mock_aws
from harness.waiting import PATIENCE_SECONDS

SCALED_TO_ZERO = r"scaled to no hosts.*about 15 minute.*Retry"


@pytest.fixture(scope="module")
def aws(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, mock_aws(tmp_path_factory.mktemp("aws")) as aws:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setattr("botocore.session.create_loader", cache(create_loader))
        for name, value in aws.environment.items():
            patch.setenv(name, value)
        yield aws


class Fleet:
    """Control with two empty groups. A worker stops when its instance is terminated."""

    def __init__(self, aws, control):
        self.aws, self.control = aws, control
        self.main, self.fallback = control.settings.host_groups
        self.workers = {}
        self.alerts = set()
        """Every alert that any pass has raised."""

    def instances(self):
        return self.aws.instances(self.main) + self.aws.instances(self.fallback)

    async def boot(self, **loads):
        """Start a worker on the one instance that has none."""
        (instance,) = set(self.instances()) - self.workers.keys()
        worker = self.workers[instance] = await self.control.add_worker(**loads)
        self.aws.name_host(instance, worker.name)
        await self.control.reconcile(reconcile_fleet)
        return worker

    async def wait(self, minutes):
        for _ in range(minutes):
            for instance in self.workers.keys() - set(self.instances()):
                self.workers[instance].is_frozen = True
            await self.control.advance(60)
            await self.control.reconcile()
            self.alerts |= set((await self.control.client.fleet.status()).alerts)

    async def create_first_sandbox(self, **loads):
        with pytest.raises(UnavailableError, match=SCALED_TO_ZERO):
            await self.control.create()
        await self.control.reconcile(reconcile_fleet)
        await self.boot(**loads)
        return await self.control.create()

    async def await_launch(self):
        """Wait for a request that runs in the background to make the fleet launch a host."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not (await unmet_demand.measure(self.control.database)).total_mib:
                await asyncio.sleep(0.05)
        await reconcile_fleet(self.control.services)

    async def is_waking(self):
        await reconcile_fleet(self.control.services)
        await measure_fleet(self.control.services)
        return bool(REGISTRY.get_sample_value("fireyard_fleet_waking"))


@pytest.fixture
def start_fleet(aws, start_control, monkeypatch):
    # A simulated worker has no guest in which the canary's commands could run.
    monkeypatch.setattr("fireyard.control.fleet.canary.commands.start", AsyncMock())
    monkeypatch.setattr("fireyard.control.fleet.canary.Canary._run", AsyncMock())

    async def start(**settings):
        groups = [aws.create_group(name, min_size=0, host_mib=8192) for name in ("main", "other")]
        settings = {"scale_in_after_seconds": 120} | settings
        return Fleet(aws, await start_control(host_groups=groups, **settings))

    return start


async def test_the_last_host_retires_and_a_resume_launches_another(start_fleet):
    fleet = await start_fleet(pools={"default": PoolSpec(min_size=0)})
    sandbox = await fleet.create_first_sandbox()
    await sandbox.suspend()

    await fleet.wait(minutes=15)

    assert (fleet.instances(), (await fleet.control.client.fleet.status()).hosts) == ([], [])
    assert not await fleet.is_waking()
    with pytest.raises(UnavailableError, match=SCALED_TO_ZERO) as rejected:
        await sandbox.resume()
    assert rejected.value.retry_after
    await fleet.control.reconcile(reconcile_fleet)
    assert await fleet.is_waking()
    await fleet.wait(minutes=3)

    worker = await fleet.boot()
    info = await sandbox.resume()
    assert (info.state, info.host, fleet.alerts) == ("running", worker.name, set())
    assert not await fleet.is_waking()


async def test_a_sandbox_resumes_after_the_kernel_changed_while_the_fleet_was_empty(start_fleet):
    fleet = await start_fleet()
    sandbox = await fleet.create_first_sandbox(host_kernel="old")
    await sandbox.suspend()
    await fleet.wait(minutes=8)
    assert fleet.instances() == []
    fleet.aws.publish_version(fleet.main)
    with pytest.raises(UnavailableError):
        await sandbox.resume()
    await fleet.control.reconcile(reconcile_fleet, reconcile_fleet)

    worker = await fleet.control.add_worker(host_kernel="new")
    with pytest.raises(UnavailableError):  # The caller retries during the canary checks.
        await sandbox.resume()
    fleet.aws.name_host(*fleet.instances(), worker.name)
    await fleet.wait(minutes=2)

    assert ((await sandbox.resume()).host, fleet.alerts) == (worker.name, set())
    assert (await fleet.control.client.fleet.status()).roll.state == "done"


async def test_the_last_host_stays_if_a_resume_would_launch_another_kind(start_fleet):
    fleet = await start_fleet()
    await fleet.control.services.cloud.resize(
        (await fleet.control.services.cloud.list_groups())[1], 1
    )
    await fleet.boot(cpu_model="only in the fallback group")
    sandbox = await fleet.control.create()
    await sandbox.suspend()

    await fleet.wait(minutes=6)
    assert (await sandbox.resume()).state == "running"

    await sandbox.delete()
    await fleet.wait(minutes=8)
    assert fleet.instances() == []


async def test_a_first_host_that_cannot_launch_is_not_excused(start_fleet):
    fleet = await start_fleet()
    for group in (fleet.main, fleet.fallback):
        fleet.aws.set_launch_suspended(group, True)
    with pytest.raises(UnavailableError):
        await fleet.control.create()

    await fleet.control.reconcile(reconcile_fleet)

    assert not await fleet.is_waking()
    status = await fleet.control.client.fleet.status()
    assert "resume-processes" in status.alerts["no_ec2_capacity"]


async def test_a_build_from_an_image_launches_a_host_and_waits_for_it(start_fleet, monkeypatch):
    async def run_job(self, host, *_):
        raise InvalidRequestError(Code.INVALID_REQUEST, f"The job reached {host.name}.")

    monkeypatch.setattr(Workers, "run_job", run_job)
    monkeypatch.setattr("fireyard.control.builds.attempt._RETRY_SECONDS", 0.05)
    fleet = await start_fleet()
    http, request = fleet.control.http, {"name": "t", "image": "registry.test/image"}
    path = f"/v1/builds/{(await http.post('/v1/builds', json=request)).json()['id']}"

    await fleet.await_launch()
    await fleet.boot()

    assert "Waiting for a host" in (await http.get(f"{path}/log")).text
    assert "The job reached host-1" in (await http.get(path)).json()["error"]


@asynccontextmanager
async def smoke_test(control, *arguments):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "fireyard", "smoke", *arguments),
        env=os.environ | {"FIREYARD_URL": control.url, "FIREYARD_API_KEY": control.api_key},
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@pytest.mark.parametrize(
    ("release", "first_line"),
    [
        ("simulated", "find every ready worker on simulated"),
        ("next", "['simulated'], not ['next']"),
    ],
)
async def test_smoke_launches_a_host_and_checks_its_release(start_fleet, release, first_line):
    fleet = await start_fleet()

    async with smoke_test(fleet.control, "--wait", "10", "--release", release) as smoke:
        await fleet.await_launch()
        await fleet.boot()

        assert first_line in (await smoke.stderr.readline()).decode()


@pytest.mark.parametrize("has_sandbox", [False, True])
async def test_a_silent_metal_host_is_terminated_only_once_a_reboot_would_be_over(
    start_fleet, has_sandbox
):
    fleet = await start_fleet(scale_in_after_seconds=3600)
    sandbox = await fleet.create_first_sandbox()
    if not has_sandbox:
        await sandbox.delete()
    ((instance, worker),) = fleet.workers.items()
    worker.is_frozen = True
    await fleet.wait(minutes=2)

    async def is_terminated_after(minutes, since):
        await fleet.control.advance((minutes - since) * 60)
        if has_sandbox:
            fleet.aws.fail_status_check(instance, for_seconds=minutes * 60)
        await fleet.control.reconcile(reconcile_fleet)
        return fleet.aws.lifecycle(instance) != "InService"

    assert not await is_terminated_after(minutes=21, since=2)
    assert await is_terminated_after(minutes=29, since=21)
