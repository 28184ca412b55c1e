"""Giving a generic VM its template's disk.

A generic VM is one of the `base` template in which no user has run anything. One boot snapshot
and one warm pool of such VMs therefore serve every template that starts no processes.
"""

import os
from functools import partial
from pathlib import Path

from fireyard.model import limits
from fireyard.model.gateway import GATEWAY_ADDRESS
from fireyard.model.guest_protocol.machine import (
    MachineGrow,
    MachineMountRoot,
    MachineUnmountRoot,
    MachineUseGateway,
)
from fireyard.model.hosts import StartVmRequest
from fireyard.model.ids import derived_id
from fireyard.system.files import open_untrusted, reflink_over
from fireyard.system.threads import in_thread
from fireyard.worker.agent.channel import GuestChannel
from fireyard.worker.agent.start_command import warm_up
from fireyard.worker.machines import Machines, become
from fireyard.worker.storage.manifests import BaseManifest
from fireyard.worker.vmm.vm import BASE_DISK_FILE, ROOT_DISK_FILE, Vm


def has_other_root(snapshot: Path, request: StartVmRequest) -> bool:
    """Return whether a boot snapshot's disk is not the one, or not of the size, that is wanted."""
    size_mib = (snapshot / ROOT_DISK_FILE).stat().st_size // limits.MIB
    wanted = (request.release.disk_sha256, request.size.disk_mib)
    return (BaseManifest.read(snapshot).template_disk, size_mib) != wanted


async def replace_root(
    machines: Machines,
    vm: Vm,
    channel: GuestChannel,
    request: StartVmRequest,
    disk: Path,
    egress_ca: str,
) -> None:
    """Make a copy of `disk` the VM's root, and prepare the copy as a cold boot would."""
    template, size_bytes = request.release, request.size.disk_mib * limits.MIB
    async with machines.starting(vm, machines.tuning.boot_seconds):
        await channel.call(MachineUnmountRoot())
        await in_thread(partial(_load, vm, disk, template.disk_sha256))
        await machines.driver.grow_root_disk(vm, size_bytes)
        await channel.call(MachineMountRoot(size_bytes=size_bytes, user=template.user))
        if template.filesystem_mib != request.size.disk_mib:
            await channel.call(MachineGrow(size_bytes=size_bytes))
        await channel.call(MachineUseGateway(resolver=GATEWAY_ADDRESS, authority=egress_ca))
        await become(vm, channel)
        if request.is_spare:
            await warm_up(channel, template)


def _load(vm: Vm, disk: Path, disk_id: str) -> None:
    """Replace the root drive's content, and make `disk` the base of the VM's first save."""
    with open(open_untrusted(vm.jail / ROOT_DISK_FILE, os.O_WRONLY), "wb") as drive:
        drive.truncate(0)
    reflink_over(disk, vm.jail / ROOT_DISK_FILE)
    (vm.folder / BASE_DISK_FILE).unlink(missing_ok=True)
    os.link(disk, vm.folder / BASE_DISK_FILE)
    # The generic memory with this disk is another base, which all such VMs of this host share.
    generic = BaseManifest.read(vm.folder)
    changes = {"id": derived_id(generic.id, disk_id), "template_disk": disk_id}
    generic.model_copy(update=changes).write(vm.folder)
