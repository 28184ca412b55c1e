"""What a worker does when a guest is slow to flush its disks, or never does."""

import asyncio
import os

import pytest

from fireyard import ConflictError, GuestError, UnavailableError
from fireyard.model.gateway import EgressSettings
from fireyard.model.hosts import StartVmRequest
from fireyard.model.ids import new_id
from fireyard.model.network import NetworkPolicy
from fireyard.model.snapshots import CaptureRequest
from fireyard.model.volumes import Drive
from fireyard.system.programs import run
from fireyard.worker.boot.snapshots import BootSnapshots
from fireyard.worker.egress.gateway_link import GatewayLink
from fireyard.worker.machines import Machines, load_driver
from fireyard.worker.sandboxes.host import SandboxHost
from fireyard.worker.sandboxes.restore_sources import RestoreSources
from fireyard.worker.storage.wiring import open_storage
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import ROOT_DISK_FILE, VmmError
from harness.agent import AUTHORITY, SIZE, RunningVm
from harness.waiting import PATIENCE_SECONDS, until

CONTENT = b"written!\n" * 100_000
STUCK = 2  # bytes a second, the least that the kernel allows
THROTTLED = "/sys/fs/cgroup/throttled"


class Box:
    """A sandbox with a volume on /data, on a worker whose flushes stall quickly."""

    def __init__(self, settings, storage):
        self.id = new_id()
        self._storage = storage
        self._settings = settings
        self._make_worker(flush_stall_seconds=1)

    @property
    def hosted(self):
        return self.host.require(self.id, 1)

    async def restart_worker(self, **tuning):
        if channel := self.hosted._live.channel:
            channel.close("The worker has ended.")
        self._make_worker(**tuning)
        await self.host.adopt()

    def _make_worker(self, **tuning):
        tuning = {"flush_stall_seconds": PATIENCE_SECONDS} | tuning
        settings = self._settings.model_copy(update=tuning)
        self.machines = Machines(load_driver(settings), settings)
        self.host = SandboxHost(self.machines, GatewayLink(settings), self._storage, settings)

    async def sh(self, text):
        return await RunningVm(self.machines, self.hosted.vm, self.hosted._live.channel).sh(text)

    async def write_throttled(self, path, bytes_per_second):
        """Write and close a file whose pages then reach the disk only at the given rate."""
        await self.sh(
            f"set -e; sync; echo +io >/sys/fs/cgroup/cgroup.subtree_control; mkdir {THROTTLED};"
            f"echo $(mountpoint -d $(dirname {path})) wbps={bytes_per_second} >{THROTTLED}/io.max;"
            f"echo $$ >{THROTTLED}/cgroup.procs; yes written! | head -c {len(CONTENT)} >{path}"
        )

    async def unthrottle(self):
        await self.sh(f"echo $(cut -d' ' -f1 {THROTTLED}/io.max) wbps=max >{THROTTLED}/io.max")
        await self.restart_worker()

    async def capture(self, **options):
        request = CaptureRequest(
            snapshot_id=new_id(), is_durable=True, **{"stays_paused": True} | options
        )
        folder = self.host.snapshots.folder_of(request.snapshot_id)
        return await self.hosted.capture(0, request, folder), folder


def on_disk(image, path="/file"):
    """Read a file with e2fsprogs, from a copy of the image whose journal has been replayed."""
    copy = image.with_name("copy")
    run("cp", "--reflink", image, copy)
    run("sh", "-c", f"e2fsck -fyE journal_only {copy} || test $? = 1")
    try:
        return run("debugfs", "-R", f"cat {path}", copy)
    finally:
        copy.unlink()


@pytest.fixture
async def storage(worker_settings):
    async with open_storage(worker_settings) as opened:
        yield opened


@pytest.fixture
async def box(worker_settings, template, storage):
    box = Box(worker_settings, storage)
    request = StartVmRequest(
        generation=1,
        release=template.release,
        size=SIZE,
        egress=EgressSettings(
            version=1, policy=NetworkPolicy(), ceiling=None, credentials=[], key=""
        ),
        drives=[Drive(path="/data", size_mib=64, read_only=False, version=None)],
    )
    sources = RestoreSources(BootSnapshots(box.machines, worker_settings, AUTHORITY), storage)
    try:
        await box.host.start(box.id, request, sources)
        yield box
    finally:
        await box.host.remove(box.id, 1)


@pytest.mark.parametrize("path", ["/data/file", pytest.param("/file", marks=pytest.mark.slow)])
async def test_no_save_succeeds_until_the_flush_does(box, path):
    await box.write_throttled(path, STUCK)

    for stays_paused in (True, False):
        with pytest.raises(UnavailableError, match="did not finish flushing"):
            await box.capture(stays_paused=stays_paused)
    with pytest.raises(VmmError, match="did not finish flushing"):
        await box.hosted.hibernate()

    await box.unthrottle()
    captured, snapshot = await box.capture()
    image = snapshot / ROOT_DISK_FILE if path == "/file" else drives.list_images(snapshot)[0]
    assert on_disk(image) == CONTENT
    assert not captured.is_unflushed


async def write_past_the_end_of_the_volume(box):
    await box.sh("head -c 1M /dev/zero >/data/first; sync")
    os.truncate(box.hosted.vm.jail / "volume0", 12 << 20)
    await box.machines.driver.announce_size(box.hosted.vm, "volume0")
    await box.sh("head -c 24M /dev/zero >/data/second")


@pytest.mark.slow
async def test_a_write_error_fails_a_save_with_an_error_that_clients_do_not_retry(box):
    await write_past_the_end_of_the_volume(box)
    await box.restart_worker()

    with pytest.raises(GuestError, match="Some writes were lost") as raised:
        await box.capture()

    assert raised.value.code == "disk_write_failed"


@pytest.mark.slow
async def test_a_write_error_that_a_background_save_found_also_fails_the_users_next_save(box):
    await write_past_the_end_of_the_volume(box)
    await box.restart_worker()
    with pytest.raises(GuestError):
        await box.capture(is_automatic=True, stays_paused=False)
    await box.capture(is_automatic=True, stays_paused=False)

    with pytest.raises(GuestError, match="Some writes were lost"):
        await box.capture()

    assert (await box.capture())[0].has_lost_writes


@pytest.mark.slow
async def test_a_write_error_that_one_flush_found_is_reported_by_every_later_save(box):
    await write_past_the_end_of_the_volume(box)
    await box.restart_worker()

    await box.hosted.pause(0)  # A pause ignores a flush that fails.

    await box.restart_worker()
    captured, _ = await box.capture(is_forced=True)
    assert captured.has_lost_writes


async def test_a_delete_keeps_the_vm_until_its_volumes_are_flushed(box):
    await box.write_throttled("/data/file", STUCK)

    with pytest.raises(UnavailableError, match="volumes are not saved yet"):
        await box.hosted.detach_volumes()

    await box.unthrottle()
    assert on_disk(drives.list_images(await box.hosted.detach_volumes())[0]) == CONTENT
    await box.restart_worker()
    assert not box.hosted.is_unflushed


@pytest.mark.slow
async def test_a_save_completes_the_flush_that_a_pause_gave_up_on(box):
    await box.write_throttled("/data/file", len(CONTENT) // 15)
    await box.restart_worker(flush_stall_seconds=0.2)
    await box.hosted.pause(0)
    assert not box.hosted.record.is_flushed

    await box.restart_worker()
    _, snapshot = await box.capture(stays_paused=False)

    assert on_disk(drives.list_images(snapshot)[0]) == CONTENT
    with pytest.raises(ConflictError, match="paused"):
        await box.hosted.relay(b"")


@pytest.mark.slow
async def test_a_guest_that_never_flushes_cannot_block_a_forced_save_or_a_delete(box):
    await box.write_throttled("/data/file", STUCK)

    captured, _ = await box.capture(is_forced=True)
    assert captured.is_unflushed

    with pytest.raises(UnavailableError, match="volumes are not saved yet"):
        await box.hosted.detach_volumes()
    await box.restart_worker(flush_stall_seconds=1, delete_flush_seconds=0.5)
    assert on_disk(drives.list_images(await box.hosted.detach_volumes())[0]) != CONTENT
    assert box.hosted.is_unflushed


@pytest.mark.slow
async def test_removing_a_sandbox_does_not_wait_for_its_flush(box):
    await box.write_throttled("/data/file", STUCK)
    await box.restart_worker()
    saving = asyncio.ensure_future(box.capture())
    await until(lambda: box.hosted._live._flush_timeout)

    await box.host.remove(box.id, 1)

    with pytest.raises(UnavailableError, match="still flushing"):
        await saving


@pytest.mark.slow
async def test_the_volumes_of_a_guest_that_died_are_reported_as_unflushed(box):
    await box.machines.stop(box.id)

    assert await box.hosted.detach_volumes()
    assert box.hosted.is_unflushed
