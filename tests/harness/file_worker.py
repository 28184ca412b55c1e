"""A simulated worker with the real storage code. Each VM is a few small files that a test edits."""

import fcntl
import os
import random
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import zstandard

from fireyard.control.storage.base_template import install_base_template
from fireyard.model.bundle import AGENT_DRIVE_FILE
from fireyard.model.ids import new_id
from fireyard.model.snapshots import FetchSnapshot, StoreSnapshot
from fireyard.model.templates import BuiltTemplate
from fireyard.model.volumes import Versions
from fireyard.objects import open_object_store
from fireyard.system import files as system_files
from fireyard.system.files import discard_folder, new_folder, remove_tree
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.cache import complete_folders
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.storage.transfers import Requester
from fireyard.worker.storage.wiring import open_storage
from fireyard.worker.vmm import drives, jail
from fireyard.worker.vmm.vm import MEMORY_FILE, ROOT_DISK_FILE, STATE_FILE, VOLUME_FILES
from harness.control import BASE, ScriptedWorker

FILE_BYTES = 1 << 20
FILES = (MEMORY_FILE, ROOT_DISK_FILE, STATE_FILE, AGENT_DRIVE_FILE)


def copy_in_place_of_reflinks(monkeypatch):
    """The fast tier has no btrfs. The VM tests run the same code with real reflinks."""

    def clone(destination, _request, source):
        shutil.copyfile(f"/proc/self/fd/{source}", f"/proc/self/fd/{destination.fileno()}")

    monkeypatch.setattr(system_files, "fcntl", SimpleNamespace(ioctl=clone, flock=fcntl.flock))


async def store_a_base_template(control):
    """An empty disk, so that nothing is missing from the object store. No host fetches it."""
    disk = control.folder / "disk.zst"
    disk.write_bytes(zstandard.compress(bytes(4096)))
    objects = open_object_store(control.settings.object_store)
    await install_base_template(control.database, objects, BuiltTemplate(BASE, disk))


@dataclass
class FileVm:
    folder: Path
    content: dict
    """The bytes of each file and volume drive, by name."""
    parent: str | None = None

    def save_drives(self):
        """Give each drive that has changed a new version and image."""
        for known in drives.list_images(self.folder):
            if known.read_bytes() != self.content[known.stem]:
                known.unlink()
                known.with_suffix(f".{new_id()}").write_bytes(self.content[known.stem])


class FileWorker(ScriptedWorker):
    @classmethod
    async def join(cls, control, stack, **options):
        worker = await control.add_worker(kind=cls, **options)
        worker.folder = control.folder / worker.name
        worker.folder.mkdir()
        settings = WorkerSettings.model_construct(
            host_name=worker.name,
            worker_dir=worker.folder,
            control_url=control.url,
            worker_token_file=control.settings.worker_token_file,
            disk_reserve_mib=1,
        )
        worker.storage = await stack.enter_async_context(open_storage(settings))
        worker.base = worker.folder / "boot"
        worker.base.mkdir()
        for name in FILES:
            used = random.Random(name + worker.name).randbytes(
                100 if name == STATE_FILE else 100_000
            )
            (worker.base / name).write_bytes(used.ljust(FILE_BYTES, b"\0"))
        BaseManifest(id=new_id(), guest_bundle="").set_boot_snapshot(
            worker.base, worker.base / MEMORY_FILE, worker.base / ROOT_DISK_FILE
        )
        return worker

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.files = {}

    def forget_cache(self):
        for kind in ("snapshots", "volumes"):
            for folder in complete_folders(self.folder / kind / "v1"):
                remove_tree(discard_folder(folder))

    async def start_vm(self, vm_id, start):
        vm = FileVm(self.folder / "vms" / new_id(), {})
        vm.folder.mkdir(parents=True)
        if start.restore:
            source, vm.parent = start.restore.source, start.restore.source.id
            async with self.storage.snapshots.fetched(source, start.release, None) as folder:
                self._load(vm, folder)
        else:
            self._load(vm, self.base)
            for slot, drive in enumerate(start.drives):
                await self._attach(vm, slot, drive.version)
        await super().start_vm(vm_id, start)
        self.files[vm_id] = vm

    def _load(self, vm, folder):
        vm.content = {name: bytearray((folder / name).read_bytes()) for name in FILES}
        jail.link_boot_snapshot(folder, vm.folder)
        for image in drives.list_images(folder):
            os.link(image, vm.folder / image.name)
            vm.content[image.stem] = bytearray(image.read_bytes())

    async def _attach(self, vm, slot, version):
        if version is None:
            (vm.folder / f"{VOLUME_FILES[slot]}.{new_id()}").write_bytes(bytes(FILE_BYTES))
        else:
            async with self.storage.volumes.image(version, Requester()) as image:
                drives.link_image(image, vm.folder, slot, version)
                drives.keep_first_image(vm, slot, version, image)
        image = drives.list_images(vm.folder)[slot]
        vm.content[image.stem] = bytearray(image.read_bytes())

    async def _snapshot(self, request):
        vm, captured = self.files[request.match_info["id"]], await super()._snapshot(request)
        if not (destination := self.storage.snapshots.folder_of(captured.id)).exists():
            vm.save_drives()
            with new_folder(destination) as folder:
                jail.link_boot_snapshot(vm.folder, folder)
                for name in FILES:
                    (folder / name).write_bytes(vm.content[name])
                for image in drives.list_images(vm.folder):
                    os.link(image, folder / image.name)
                found = {
                    "volumes": drives.versions_in(folder),
                    "base_id": BaseManifest.read(folder).id,
                }
                manifest = SnapshotManifest(
                    captured=captured.model_copy(update=found), parent=vm.parent
                )
                manifest.write(folder)
        return SnapshotManifest.read(destination).captured

    async def _on_store(self, request):
        wanted = StoreSnapshot.model_validate_json(await request.read())
        await self.storage.snapshots.store(wanted, None, request.query["tenant"])
        self.files[request.match_info["id"]].parent = wanted.snapshot_id

    async def _on_detach_volumes(self, request):
        await super()._on_detach_volumes(request)
        vm = self.files[request.match_info["id"]]
        vm.save_drives()
        return Versions(ids=drives.versions_in(vm.folder))

    async def _on_store_detached(self, request):
        vm, versions = self.files[request.match_info["id"]], (await request.json())["ids"]
        await self.storage.snapshots.store_volumes(vm.folder, versions, vm.parent, Requester())

    async def _on_fetch(self, request):
        wanted = FetchSnapshot.model_validate_json(await request.read())
        async with self.storage.snapshots.fetched(wanted.source, wanted.release, None):
            pass

    async def send_heartbeat(self, inventory=None):
        if not hasattr(self, "storage"):
            return await super().send_heartbeat(inventory)
        held = complete_folders(self.folder / "snapshots" / "v1")
        self.snapshots = dict.fromkeys(folder.name for folder in held)
        response = await super().send_heartbeat(inventory)
        self.snapshots = {}
        parents = {self.files[vm_id].parent for vm_id in self.vms}
        await self.storage.snapshots.clean_up(response.unwanted_snapshots, parents, (), False)
        return response


async def content_of(control, box):
    """The files of a running sandbox, which the test may change."""
    return control.workers[(await box.refresh()).host].files[box.id].content
