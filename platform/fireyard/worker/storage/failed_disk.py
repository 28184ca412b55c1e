"""Turning a failed sandbox's disks into a snapshot, which any host can cold-boot."""

from collections.abc import Callable
from pathlib import Path

from fireyard.model.snapshots import Captured, SnapshotTraits
from fireyard.system.files import new_folder
from fireyard.worker.storage.manifests import BaseManifest, SnapshotManifest
from fireyard.worker.vmm import drives, jail
from fireyard.worker.vmm.vm import BASE_FILE, MEMORY_FILE, ROOT_DISK_FILE, STATE_FILE, Vm


def has_disk(vm: Vm) -> bool:
    """Return whether the VM's disk exists. A start that failed early leaves no disk."""
    return (vm.jail / ROOT_DISK_FILE).exists() and (vm.folder / BASE_FILE).exists()


def capture(
    vm: Vm, traits: Callable[[Vm, str], SnapshotTraits], parent: str | None, destination: Path
) -> None:
    """Make a snapshot of a stopped VM's root disk and volumes. This blocks.

    The snapshot has no device state and no memory, so it can only be booted.
    """
    with new_folder(destination) as partial:
        (partial / STATE_FILE).touch()
        (partial / MEMORY_FILE).touch()
        jail.link_boot_snapshot(vm.folder, partial)
        jail.finish_snapshot(vm, partial)
        base = BaseManifest.read(partial)
        captured = Captured(
            id=destination.name,
            base_id=base.id,
            traits=traits(vm, base.guest_bundle),
            volumes=drives.versions_in(partial),
        )
        SnapshotManifest(captured=captured, parent=parent).write(partial)
