import os
from contextlib import AsyncExitStack

import pytest

from fireyard.images.bundle import guest_bundle
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.firecracker import firecracker_release
from fireyard.images.pins import pins
from fireyard.images.template import base_template
from fireyard.local.data_disk import mount_data_disk, unmount_data_disk
from fireyard.local.layout import DataDir
from fireyard.model.ids import new_id
from fireyard.packs.format1 import unpack_disk
from fireyard.system.cgroups import Cgroup
from fireyard.system.files import disable_copy_on_write
from fireyard.worker.boot.snapshots import BootSnapshots
from fireyard.worker.machines import Machines, load_driver
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.templates import TEMPLATES_FOLDER
from fireyard.worker.vmm.vm import ROOT_DISK_FILE
from harness.agent import AUTHORITY, SIZE, RunningVm
from harness.platform import VMM


@pytest.fixture(scope="session")
def template():
    return base_template(BuildCache(default_cache_dir()))


@pytest.fixture(scope="session")
def worker_settings(tmp_path_factory, template):
    """A worker's folder and settings, with no worker running on them."""
    cache = BuildCache(default_cache_dir())
    data = DataDir(tmp_path_factory.mktemp("driver"))
    programs = os.environ.get("FIREYARD_FIRECRACKER_DIR")
    if VMM == "firecracker" and not programs:
        programs = firecracker_release(cache, pins().firecracker)
    mount_data_disk(data, size_gib=16)
    try:
        data.worker_dir(1).mkdir()
        disable_copy_on_write(data.worker_dir(1))
        disk = disk_of(template, data.worker_dir(1))
        disk.parent.mkdir(parents=True)
        unpack_disk(template.disk, disk)
        yield WorkerSettings(
            host_name="contract",
            control_url="http://127.0.0.1:9",
            worker_token_file=data.worker_token,
            worker_dir=data.worker_dir(1),
            guest_bundle_dir=guest_bundle(cache),
            gateway_socket=data.gateway_socket(1),
            gateway_uid=data.gateway_uid(1),
            vmm=VMM,
            firecracker_dir=programs,
            cgroup_parent=data.cgroup_parent(1),
            first_uid=data.first_uid(1),
        )
    finally:
        Cgroup(data.cgroup_parent(1)).destroy()
        unmount_data_disk(data)
        (data.root / "volume.btrfs").unlink(missing_ok=True)


@pytest.fixture
def machines(worker_settings):
    return Machines(load_driver(worker_settings), worker_settings)


def disk_of(template, worker_dir):
    return worker_dir / TEMPLATES_FOLDER / template.release.disk_sha256 / ROOT_DISK_FILE


@pytest.fixture
def boot(machines, worker_settings, template):
    """Makes the boot snapshot of the base template's disk."""

    async def disk():
        return disk_of(template, worker_settings.worker_dir)

    async def get(release=template.release, size=SIZE):
        return await BootSnapshots(machines, worker_settings, AUTHORITY).get(release, size, disk)

    return get


@pytest.fixture
async def base(boot):
    return await boot()


@pytest.fixture
async def restore(machines, worker_settings):
    """Restores VMs from snapshots, and destroys them afterwards."""
    uids = iter(range(worker_settings.first_uid + 1, worker_settings.first_uid + 100))
    async with AsyncExitStack() as stack:

        async def restore_one(snapshot, size=SIZE, **options):
            vm = machines.locate(new_id(), size, next(uids))
            stack.push_async_callback(machines.destroy, vm.id)
            channel = await machines.restore(vm, snapshot, as_new_sandbox=True, **options)
            stack.callback(channel.close, "The test is over.")
            return RunningVm(machines, vm, channel)

        yield restore_one
