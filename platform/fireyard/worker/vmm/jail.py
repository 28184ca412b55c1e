"""The files in a VM's jail, which is the only folder that the VMM can see.

Files that a VM writes are reflinked. Files that a VM only reads are hardlinked, because a reflink
is a new inode with its own page cache, and clones should share one page cache.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fireyard.model import limits
from fireyard.model.bundle import AGENT_DRIVE_FILE, BUNDLE_FILES
from fireyard.system.files import make_sparse_file, open_untrusted, reflink, remove_tree
from fireyard.worker.vmm import drives
from fireyard.worker.vmm.vm import (
    BASE_FILE,
    BASE_PREFIX,
    MEMORY_FILE,
    ROOT_DISK_FILE,
    STATE_FILE,
    VOLUME_FILES,
    Vm,
)

SAVED_MEMORY_FILE = "memory.saved"
SAVED_STATE_FILE = "state.saved"

_UNFINISHED_SAVE_FILE = "memory.unfinished"
_READ_ONLY = 0o444


def fill_for_boot(vm: Vm, bundle: Path, disk: Path) -> None:
    """Make the jail for a cold boot, from the guest bundle and a root disk."""
    _make(vm, disk)
    os.truncate(vm.jail / ROOT_DISK_FILE, vm.disk_bytes)
    for name in BUNDLE_FILES:
        os.link(bundle / name, vm.jail / name)
    make_sparse_file(vm.jail / MEMORY_FILE, vm.size.memory_mib * limits.MIB)
    (vm.jail / MEMORY_FILE).chmod(_READ_ONLY)
    _give_to_vmm(vm)


def fill_from_snapshot(vm: Vm, snapshot: Path) -> None:
    """Make the jail for a restore, from a snapshot's folder."""
    _make(vm, snapshot / ROOT_DISK_FILE)
    for name in (MEMORY_FILE, STATE_FILE, AGENT_DRIVE_FILE):
        os.link(snapshot / name, vm.jail / name)
    drives.load_all(vm, snapshot)
    if (snapshot / BASE_FILE).exists():  # A hibernated VM's folder still has its base.
        link_boot_snapshot(snapshot, vm.folder)
    _give_to_vmm(vm)


def finish_snapshot(vm: Vm, snapshot: Path) -> None:
    """Add the drives to the memory and device state that the VMM saved, all read-only."""
    reflink(vm.jail / ROOT_DISK_FILE, snapshot / ROOT_DISK_FILE)
    os.link(vm.folder / AGENT_DRIVE_FILE, snapshot / AGENT_DRIVE_FILE)
    drives.save_all(vm, snapshot)
    make_read_only(snapshot)


def make_read_only(snapshot: Path) -> None:
    """Make every file in a snapshot's folder read-only."""
    for file in snapshot.iterdir():
        file.chmod(_READ_ONLY)


def link_boot_snapshot(source: Path, destination: Path) -> None:
    """Link the base files of one VM's or snapshot's folder into another folder."""
    for file in destination.glob(f"{BASE_PREFIX}*"):
        file.unlink()
    for file in source.glob(f"{BASE_PREFIX}*"):
        os.link(file, destination / file.name)


def original_memory(vm: Vm) -> Path:
    """Return the memory file that the VM started from, by a path that the VMM cannot change."""
    return vm.folder / MEMORY_FILE


def accumulated_memory(vm: Vm) -> Path:
    """Return the file in which a VMM's incremental memory snapshots accumulate."""
    return vm.folder / SAVED_MEMORY_FILE


def unfinished_save(vm: Vm) -> Path:
    """Return the marker file that exists if a save was interrupted.

    After an interrupted save, the VMM may have lost track of which pages changed.
    """
    return vm.folder / _UNFINISHED_SAVE_FILE


def stop_accumulating(vm: Vm) -> None:
    """Remove the accumulated memory file."""
    for path in (accumulated_memory(vm), vm.jail / SAVED_MEMORY_FILE):
        path.unlink(missing_ok=True)


def begin_accumulating(vm: Vm) -> None:
    """Create the accumulated memory file, as a reflink of the original memory.

    The file is renamed last, so that a half-made file is never taken for a complete image.
    """
    partial = accumulated_memory(vm).with_suffix(".partial")
    for path in (partial, vm.jail / SAVED_MEMORY_FILE):
        path.unlink(missing_ok=True)
    reflink(original_memory(vm), partial)
    os.chown(partial, vm.uid, vm.uid)
    os.link(partial, vm.jail / SAVED_MEMORY_FILE)
    partial.rename(accumulated_memory(vm))


def empty(vm: Vm) -> None:
    """Remove the jail, and the VM's links to its memory, agent drive and volumes."""
    remove_tree(vm.jail)
    for name in (MEMORY_FILE, SAVED_MEMORY_FILE, _UNFINISHED_SAVE_FILE, AGENT_DRIVE_FILE):
        (vm.folder / name).unlink(missing_ok=True)
    drives.forget_all(vm)


@contextmanager
def socket_path(vm: Vm, name: str) -> Iterator[str]:
    """Yield a path to a VMM's socket that follows no symlink, and fits a socket address."""
    descriptor = open_untrusted(vm.jail / name, os.O_PATH)
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            raise ConnectionRefusedError(f"{vm.jail / name} is not a socket")
        yield f"/proc/self/fd/{descriptor}"
    finally:
        os.close(descriptor)


def _make(vm: Vm, disk: Path) -> None:
    empty(vm)
    vm.jail.mkdir(mode=0o700, parents=True)
    reflink(disk, vm.jail / ROOT_DISK_FILE)
    for name in VOLUME_FILES:
        make_sparse_file(vm.jail / name, limits.MIB)


def _give_to_vmm(vm: Vm) -> None:
    for name in (MEMORY_FILE, AGENT_DRIVE_FILE):
        os.link(vm.jail / name, vm.folder / name)
    for name in (ROOT_DISK_FILE, *VOLUME_FILES, "."):
        os.chown(vm.jail / name, vm.uid, vm.uid)
