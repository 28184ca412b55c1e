"""A worker's snapshot storage, with small files in place of a VM's and a folder as the store."""

import asyncio
import os
import random

import pytest
import zstandard

from fireyard import UnavailableError
from fireyard.model.bundle import AGENT_DRIVE_FILE
from fireyard.model.sandboxes import MachineSize
from fireyard.model.snapshots import Captured, SnapshotTraits
from fireyard.model.templates import TemplateVersion
from fireyard.system.files import remove_tree, sha256_of
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.storage.snapshots import LocalSnapshots
from fireyard.worker.vmm import vm

TRAITS = SnapshotTraits(
    format_version=1, vmm="qemu", vmm_version="1", cpu_model="", host_kernel="", guest_bundle=""
)
FILES = (vm.BASE_MEMORY_FILE, vm.BASE_DISK_FILE, AGENT_DRIVE_FILE, "volume0.unchanged")
FILES += (vm.STATE_FILE, vm.MEMORY_FILE, vm.ROOT_DISK_FILE)


class Worker:
    def __init__(self, folder, compression_level=3):
        self.folder, self.objects = folder / "worker", folder / "objects"
        self.folder.mkdir()
        settings = WorkerSettings.model_construct(
            host_name="host", worker_dir=self.folder, object_store=str(self.objects)
        )
        self.snapshots = LocalSnapshots(settings)
        disk, packed = folder / "disk", folder / "packed"
        disk.write_bytes(random.Random(1).randbytes(20_000).hex().encode())
        with disk.open("rb") as raw, packed.open("wb") as out:
            zstandard.ZstdCompressor(compression_level, threads=-1).copy_stream(raw, out)
        size = MachineSize(vcpus=1, memory_mib=1, disk_mib=1)
        self.release = TemplateVersion(disk_sha256=sha256_of(packed), user="user", size=size)
        (self.objects / self.release.disk_object).parent.mkdir(parents=True)
        packed.rename(self.objects / self.release.disk_object)

    async def suspend(self, snapshot_id):
        folder = self.snapshots.folder_of(snapshot_id)
        folder.mkdir(parents=True)
        for name in FILES:
            (folder / name).write_bytes(random.Random(name).randbytes(10_000))
        BaseManifest(id="base", guest_bundle="").write(folder)
        captured = Captured(id=snapshot_id, base_id="base", traits=TRAITS, volumes=["unchanged"])
        SnapshotManifest(captured=captured).write(folder)
        await self.snapshots.store(snapshot_id, "base", self.release, "tenant")

    def object_in(self, prefix):
        (found,) = [path for path in (self.objects / prefix).rglob("*") if path.is_file()]
        return found


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink])
@pytest.mark.parametrize("prefix", ["bases", "volumes", "templates"])
async def test_storing_a_snapshot_repairs_what_it_depends_on(tmp_path, prefix, damage):
    worker = Worker(tmp_path)
    await worker.suspend("first")
    path = worker.object_in(prefix)
    good = path.read_bytes()
    await asyncio.sleep(0.02)  # File times are as coarse as the kernel's tick.
    damage(path)

    await worker.suspend("second")

    assert path.read_bytes() == good


async def test_a_host_that_has_not_seen_an_intact_object_does_not_write_it_again(tmp_path):
    worker = Worker(tmp_path)
    await worker.suspend("first")
    paths = [worker.object_in(prefix) for prefix in ("bases", "volumes", "templates")]
    before = [path.stat().st_ino for path in paths]
    remove_tree(worker.folder / "verified-objects")

    await worker.suspend("second")

    assert [path.stat().st_ino for path in paths] == before


async def test_a_snapshot_is_not_stored_if_its_template_cannot_be_repaired(tmp_path):
    worker = Worker(tmp_path, compression_level=19)
    await worker.suspend("first")
    worker.object_in("templates").unlink()

    with pytest.raises(UnavailableError, match="cannot rebuild it"):
        await worker.suspend("second")

    assert worker.object_in("snapshots").name == "first"


async def test_one_tenants_stuck_transfers_hold_up_no_other_tenant_and_no_cache_hit(tmp_path):
    worker = Worker(tmp_path)
    await worker.suspend("first")

    async def fetch(version):
        async with worker.snapshots.volume(version, "busy") as image:
            return image.exists()

    pipes = [worker.objects / f"volumes/v1/stuck{number}" for number in range(12)]
    for pipe in pipes:
        os.mkfifo(pipe)
    writers = [os.open(pipe, os.O_RDWR) for pipe in pipes]
    stuck = [asyncio.create_task(fetch(pipe.name)) for pipe in pipes]
    try:
        async with asyncio.timeout(30):
            await asyncio.sleep(0)
            assert await fetch("unchanged")
            assert (await worker.snapshots.template_disk(worker.release, "busy")).exists()
            await worker.suspend("second")
        assert not any(task.done() for task in stuck)
    finally:
        for writer in writers:
            os.write(writer, bytes(4096))
        for pipe, writer in zip(pipes, writers, strict=True):
            pipe.unlink()
            os.close(writer)
        await asyncio.gather(*stuck, return_exceptions=True)
