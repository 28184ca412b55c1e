"""The worker's entry point: `python -m fireyard.worker [serve | probe | park]`."""

import asyncio
import logging
import sys

import aiohttp
import uvloop

from fireyard.model import limits
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.objects import open_object_store
from fireyard.serving.metrics import serve_metrics
from fireyard.serving.process import listen, prepare_process, serve
from fireyard.serving.tracing import start_tracing
from fireyard.system.files import disable_copy_on_write
from fireyard.system.programs import HostError
from fireyard.worker.api import create_app
from fireyard.worker.boot.snapshots import BootSnapshots
from fireyard.worker.building.api import building_routes
from fireyard.worker.control_plane.client import ControlClient
from fireyard.worker.control_plane.membership import Membership
from fireyard.worker.egress.decision_sender import DecisionSender
from fireyard.worker.egress.gateway_link import GatewayLink
from fireyard.worker.egress.guest_trust import GuestTrust, UpdateTrustFirst
from fireyard.worker.machines import Machines, load_driver
from fireyard.worker.sandboxes.host import SandboxHost
from fireyard.worker.sandboxes.restore_sources import RestoreSources
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.templates import fetch_disk, install_bundle
from fireyard.worker.vmm.vm import VmmError

log = logging.getLogger("fireyard.worker")


async def run_worker(machines: Machines, settings: WorkerSettings) -> None:
    """Adopt this host's VMs, register with control, and serve its requests until stopped."""
    if machines.driver.name == "qemu":
        log.warning("running VMs in QEMU's software emulation, which is for development only")
    start_tracing("fireyard-worker")
    serve_metrics()
    gateway = GatewayLink(settings)
    host = SandboxHost(machines, gateway, settings)
    await host.adopt()
    listener = listen(settings.listen_address, settings.worker_port)
    url = f"https://{settings.listen_address}:{listener.getsockname()[1]}"
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        control = ControlClient(settings, session)
        decisions = DecisionSender(gateway, control, settings)
        forever = (gateway.serve(), decisions.deliver_forever(), host.monitor.run())
        background = list(map(tasks.create_task, forever))
        membership = Membership(host, machines, settings, url, control)
        registration = await membership.register()
        boot_snapshots = BootSnapshots(machines, settings, registration.guest_authority)
        trust = GuestTrust(host, registration, settings)
        background.append(tasks.create_task(trust.run()))
        background.append(
            tasks.create_task(membership.send_heartbeats(registration, boot_snapshots, trust))
        )
        if registration.default_release:
            tasks.create_task(_prepare_default(boot_snapshots, registration.default_release))
        app = create_app(host, RestoreSources(boot_snapshots, host.snapshots), decisions)
        app.include_router(building_routes(settings, host.snapshots))
        app.add_middleware(UpdateTrustFirst, trust=trust)
        await serve(app, listener, membership.tls)
        for task in background:
            task.cancel()


async def _prepare_default(boot_snapshots: BootSnapshots, template: TemplateVersion) -> None:
    try:
        await boot_snapshots.prepare_default(template)
    except (VmmError, HostError, OSError):
        log.exception("cannot boot the default template; the next create will try again")


async def probe(machines: Machines, settings: WorkerSettings) -> None:
    """Check that the template version on stdin boots on this host within `probe_seconds`."""
    template = TemplateVersion.model_validate_json(sys.stdin.read())
    bundle = install_bundle(settings.guest_bundle_dir, settings.worker_dir)
    objects = open_object_store(settings.object_store)
    disk = fetch_disk(template.disk_sha256, objects, settings.worker_dir)
    size = MachineSize(vcpus=1, memory_mib=limits.MIN_MEMORY_MIB, disk_mib=template.size.disk_mib)
    vm = machines.locate("boot-probe", size, settings.first_uid)
    async with machines.booted(vm, bundle, disk, settings.probe_seconds):
        pass


async def hibernate(machines: Machines, settings: WorkerSettings) -> None:
    """Hibernate every VM. No other worker may be running on the same folder."""
    host = SandboxHost(machines, GatewayLink(settings), settings)
    await host.adopt(resume_hibernated=False)
    if failures := await host.hibernate_all():
        raise HostError("\n".join(failures))


def main(action: str = "serve") -> None:
    """Run one action. `park` is the action that hibernates VMs."""
    actions = {"serve": run_worker, "probe": probe, "park": hibernate}
    if action not in actions:
        raise SystemExit(__doc__)
    prepare_process()
    settings = WorkerSettings.load_for_program()
    try:
        settings.worker_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        disable_copy_on_write(settings.worker_dir)
        uvloop.run(actions[action](Machines(load_driver(settings), settings), settings))
    except (HostError, VmmError) as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main(*sys.argv[1:2])
