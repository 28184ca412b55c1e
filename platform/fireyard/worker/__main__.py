"""The worker's entry point: `python -m fireyard.worker [serve | probe | park]`."""

import asyncio
import logging
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import uvloop

from fireyard.model import limits
from fireyard.model.errors import FireyardError
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import DISK_FILE, BuiltTemplate, TemplateVersion
from fireyard.packs.format1 import unpack_disk
from fireyard.serving.metrics import serve_metrics
from fireyard.serving.process import listen, prepare_process, serve
from fireyard.serving.tracing import start_tracing
from fireyard.system.allocator import set_heap_thresholds
from fireyard.system.files import disable_copy_on_write
from fireyard.system.programs import HostError
from fireyard.worker.api import create_app
from fireyard.worker.boot.snapshots import BootSnapshots
from fireyard.worker.building.api import building_routes
from fireyard.worker.building.jobs import JobRunner
from fireyard.worker.control_plane.client import ControlClient
from fireyard.worker.control_plane.membership import Membership
from fireyard.worker.egress.decision_sender import DecisionSender
from fireyard.worker.egress.gateway_link import GatewayLink
from fireyard.worker.egress.guest_trust import GuestTrust, UpdateTrustFirst
from fireyard.worker.history.api import diff_routes
from fireyard.worker.history.command_ends import CommandEnds
from fireyard.worker.history.diffs import Differ
from fireyard.worker.machines import Machines, load_driver
from fireyard.worker.sandboxes.host import SandboxHost
from fireyard.worker.sandboxes.restore_sources import RestoreSources
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.templates import TemplateDisks, install_bundle
from fireyard.worker.storage.transfers import Requester
from fireyard.worker.storage.wiring import HostStorage, open_storage
from fireyard.worker.vmm.vm import VmmError

log = logging.getLogger("fireyard.worker")


async def run_worker(machines: Machines, settings: WorkerSettings) -> None:
    """Adopt this host's VMs, register with control, and serve its requests until stopped."""
    async with open_storage(settings) as storage:
        await _serve(machines, storage, settings)


async def _serve(machines: Machines, storage: HostStorage, settings: WorkerSettings) -> None:
    if machines.driver.name == "qemu":
        log.warning("running VMs in QEMU's software emulation, which is for development only")
    start_tracing("fireyard-worker")
    serve_metrics()
    gateway = GatewayLink(settings)
    host = SandboxHost(machines, gateway, storage, settings)
    await host.adopt()
    listener = listen(settings.listen_address, settings.worker_port)
    url = f"https://{settings.listen_address}:{listener.getsockname()[1]}"
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        control = ControlClient(settings, session)
        decisions = DecisionSender(gateway, control, settings)
        forever = (
            gateway.serve(),
            decisions.deliver_forever(),
            host.monitor.run(),
            host.load.run(),
            host.keep_clocks_right(),
            CommandEnds(host, control, settings.host_name).watch_forever(),
        )
        background = list(map(tasks.create_task, forever))
        membership = Membership(host, machines, settings, url, control)
        registration = await membership.register()
        boot_snapshots = BootSnapshots(machines, settings, registration.guest_authority)
        trust = GuestTrust(host, registration, settings)
        background.append(tasks.create_task(trust.run()))
        background.append(
            tasks.create_task(membership.send_heartbeats(registration, boot_snapshots, trust))
        )
        if default := registration.default_release:
            tasks.create_task(_prepare_default(boot_snapshots, storage.templates, default))
        sources = RestoreSources(boot_snapshots, storage)
        app = create_app(host, sources, storage.templates, decisions)
        jobs = JobRunner(settings)
        app.include_router(building_routes(jobs, settings, storage))
        app.include_router(diff_routes(jobs, Differ(machines, boot_snapshots, storage.snapshots)))
        app.add_middleware(UpdateTrustFirst, trust=trust)
        await serve(app, {listener: membership.tls})
        for task in background:
            task.cancel()


async def _prepare_default(
    boot_snapshots: BootSnapshots, disks: TemplateDisks, template: TemplateVersion
) -> None:
    try:
        fetch_disk = partial(disks.get, template.disk_sha256, Requester())
        await boot_snapshots.prepare_default(template, fetch_disk)
    except (FireyardError, VmmError, HostError, OSError):
        log.exception("cannot boot the default template; the next create will try again")


async def probe(machines: Machines, settings: WorkerSettings) -> None:
    """Check that the built template, whose folder is on stdin, boots within `probe_seconds`."""
    template = BuiltTemplate.read(Path(sys.stdin.read()))
    bundle = install_bundle(settings.guest_bundle_dir, settings.worker_dir)
    disk_mib = template.release.size.disk_mib
    size = MachineSize(vcpus=1, memory_mib=limits.MIN_MEMORY_MIB, disk_mib=disk_mib)
    vm = machines.locate("boot-probe", size, settings.first_uid)
    with TemporaryDirectory(dir=settings.worker_dir) as scratch:
        unpack_disk(template.disk, disk := Path(scratch, DISK_FILE))
        async with machines.booted(vm, bundle, disk, settings.probe_seconds):
            pass


async def hibernate(machines: Machines, settings: WorkerSettings) -> None:
    """Hibernate every VM. No other worker may be running on the same folder."""
    async with open_storage(settings) as storage:
        host = SandboxHost(machines, GatewayLink(settings), storage, settings)
        await host.adopt(resume_hibernated=False)
        if failures := await host.hibernate_all():
            raise HostError("\n".join(failures))


def main(action: str = "serve") -> None:
    """Run one action. `park` is the action that hibernates VMs."""
    actions = {"serve": run_worker, "probe": probe, "park": hibernate}
    if action not in actions:
        raise SystemExit(__doc__)
    prepare_process()
    # Otherwise each transfer thread keeps the memory of the packs that it has handled.
    set_heap_thresholds(largest_buffer_bytes=2 * limits.MIB, spare_bytes=4 * limits.MIB)
    settings = WorkerSettings.load_for_program()
    try:
        settings.worker_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        disable_copy_on_write(settings.worker_dir)
        uvloop.run(actions[action](Machines(load_driver(settings), settings), settings))
    except (HostError, VmmError) as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main(*sys.argv[1:2])
