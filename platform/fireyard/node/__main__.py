"""Usage: python -m fireyard.node"""

import asyncio
import logging
import signal
from pathlib import Path

from fireyard.model.errors import UnavailableError
from fireyard.model.hosts import DEFAULT_CGROUP_PARENT
from fireyard.node.checks import find_missing
from fireyard.node.data_disk import NodeDisk
from fireyard.node.settings import NodeSettings
from fireyard.serving.kubernetes import open_kubernetes
from fireyard.serving.logs import log_as_json
from fireyard.system.cgroups import Cgroup
from fireyard.system.programs import HostError

log = logging.getLogger("fireyard.node")

# The pod shares the node's processes, so this is the node's own root.
_NODE_ROOT = Path("/proc/1/root")


def set_up(settings: NodeSettings, disk: NodeDisk) -> list[str]:
    """Check the node and mount its data disk. Return the problems, if the node is unsuitable."""
    if missing := list(find_missing(settings.kvm_check, needs_loop=disk.device is None)):
        return missing
    try:
        disk.mount()
    except (HostError, OSError) as error:
        return [f"Data disk: {error}"]
    return []


async def is_platform_removed(settings: NodeSettings) -> bool:
    """Return whether Kubernetes confirms that the platform is gone. Any doubt means no."""
    try:
        async with open_kubernetes(settings) as kubernetes:
            found = [await kubernetes.find(path) for path in settings.installed_objects]
    except UnavailableError as error:
        log.warning("keeping the node's VMs and data: %s", error)
        return False
    return all(it is None or "deletionTimestamp" in it["metadata"] for it in found)


def clean_up(disk: NodeDisk) -> None:
    """End every VM, and remove the data disk and its folder."""
    if disk.is_own():
        Cgroup(DEFAULT_CGROUP_PARENT).destroy()
        disk.remove()
        (_NODE_ROOT / disk.folder.relative_to("/")).rmdir()
        log.info("removed the VMs and the data disk")


async def run_node(settings: NodeSettings) -> None:
    """Set the node up, and wait. A pod that is only replaced leaves the VMs and the disk alone."""
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    disk = NodeDisk(
        settings.platform_name, settings.node_dir, settings.data_device, settings.data_file_gib
    )
    if problems := set_up(settings, disk):
        raise SystemExit(f"Node {settings.host_name} cannot run sandboxes. {' '.join(problems)}")
    log.info("the node is ready for its worker")
    async with await asyncio.start_server(
        lambda _, writer: writer.close(), port=settings.ready_port
    ):
        await stopping.wait()
    if await is_platform_removed(settings):
        clean_up(disk)


if __name__ == "__main__":
    log_as_json()
    asyncio.run(run_node(NodeSettings.load_for_program()))
