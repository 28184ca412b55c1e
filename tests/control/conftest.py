from contextlib import AsyncExitStack

import pytest

from harness.control import running_control
from harness.file_worker import FileWorker, copy_in_place_of_reflinks, store_a_base_template


@pytest.fixture
async def start_control(tmp_path, database_url):
    """Starts control with the given `ControlSettings` fields. It has no hosts and no pools."""
    async with AsyncExitStack() as stack:

        async def start(**settings):
            running = running_control(tmp_path, database_url, **settings)
            return await stack.enter_async_context(running)

        yield start


@pytest.fixture
async def control(start_control):
    """Control with default settings, no pools, and two hosts of 8 GiB."""
    control = await start_control()
    await control.add_worker()
    await control.add_worker()
    return control


@pytest.fixture
async def storing(start_control, monkeypatch):
    """Control with two hosts that store and fetch real bytes. See `harness.file_worker`."""
    copy_in_place_of_reflinks(monkeypatch)
    control = await start_control()
    await store_a_base_template(control)
    async with AsyncExitStack() as stack:
        for _ in range(2):
            await FileWorker.join(control, stack)
        yield control
