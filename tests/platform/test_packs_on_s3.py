"""The storage walk of the fast tier, on a real S3-compatible server and with real reflinks."""

import os
from contextlib import AsyncExitStack

import pytest

from fireyard.local.data_disk import mount_data_disk, unmount_data_disk
from fireyard.local.layout import DataDir
from harness.bucket import GatedBucket, minio
from harness.control import running_control
from harness.file_worker import FileWorker, store_a_base_template
from harness.storage_walk import walk


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    with minio(tmp_path) as port, (bucket := GatedBucket(port)).running():
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
        yield bucket


@pytest.fixture
def btrfs(tmp_path):
    (data := DataDir(tmp_path / "data")).root.mkdir()
    mount_data_disk(data, size_gib=16)
    yield data.volume
    unmount_data_disk(data)
    (data.root / "volume.btrfs").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [11, 12])
async def test_a_random_walk_never_loses_a_byte_and_leaks_nothing(
    btrfs, database_url, bucket, seed
):
    async with AsyncExitStack() as stack:
        running = running_control(btrfs, database_url, object_store=f"s3://{bucket.name}")
        control = await stack.enter_async_context(running)
        await store_a_base_template(control)
        template = bucket.list()
        for _ in range(2):
            await FileWorker.join(control, stack)

        await walk(control, seed, steps=60)

    assert bucket.list() == template
