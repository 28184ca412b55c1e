"""`python -m fireyard.worker [serve | probe | park]`"""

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
from fireyard.worker.base_snapshots import BaseSnapshots
from fireyard.worker.building.api import building_routes
from fireyard.worker.control_client import ControlClient
from fireyard.worker.decisions import DecisionCourier
from fireyard.worker.gateway_link import GatewayLink
from fireyard.worker.guest_trust import GuestTrust, TellGuestsFirst
from fireyard.worker.host import Host
from fireyard.worker.machines import Machines, load_driver
from fireyard.worker.membership import Membership
from fireyard.worker.origins import Origins
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.templates import fetch_disk, install_bundle
from fireyard.worker.vmm.vm import VmmError

log = logging.getLogger("fireyard.worker")


async def run_worker(machines: Machines, settings: WorkerSettings) -> None:
    if machines.driver.name == "qemu":
        log.warning("running VMs in QEMU's software emulation, which is for development only")
    start_tracing("fireyard-worker")
    serve_metrics()
    gateway = GatewayLink(settings)
    host = Host(machines, gateway, settings)
    await host.adopt()
    listener = listen(settings.listen_address, settings.worker_port)
    url = f"https://{settings.listen_address}:{listener.getsockname()[1]}"
    async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as tasks:
        control = ControlClient(settings, session)
        courier = DecisionCourier(gateway, control, settings)
        forever = (gateway.serve(), courier.deliver_forever(), host.watch.run())
        chores = list(map(tasks.create_task, forever))
        membership = Membership(host, machines, settings, url, control)
        admission = await membership.register()
        bases = BaseSnapshots(machines, settings, admission.guest_authority)
        trust = GuestTrust(host, admission, settings)
        chores.append(tasks.create_task(trust.keep()))
        chores.append(tasks.create_task(membership.send_heartbeats(admission, bases, trust)))
        if admission.default_release:
            tasks.create_task(_prepare(bases, admission.default_release))
        app = create_app(host, Origins(bases, host.snapshots), courier)
        app.include_router(building_routes(settings, host.snapshots))
        app.add_middleware(TellGuestsFirst, trust=trust)
        await serve(app, listener, membership.tls)
        for chore in chores:
            chore.cancel()


async def _prepare(bases: BaseSnapshots, release: TemplateVersion) -> None:
    try:
        await bases.prepare_default(release)
    except (VmmError, HostError, OSError):
        log.exception("cannot boot the default template; the next create will try again")


async def probe(machines: Machines, settings: WorkerSettings) -> None:
    """Succeed only if the release given on stdin really boots here, and quickly."""
    release = TemplateVersion.model_validate_json(sys.stdin.read())
    bundle = install_bundle(settings.guest_bundle_dir, settings.worker_dir)
    objects = open_object_store(settings.object_store)
    disk = fetch_disk(release.disk_sha256, objects, settings.worker_dir)
    size = MachineSize(vcpus=1, memory_mib=limits.MIN_MEMORY_MIB, disk_mib=release.size.disk_mib)
    vm = machines.locate("boot-probe", size, settings.first_uid)
    async with machines.booted(vm, bundle, disk, settings.probe_seconds):
        pass


async def park(machines: Machines, settings: WorkerSettings) -> None:
    """Save and end every VM. No other worker may be running on the same folder."""
    host = Host(machines, GatewayLink(settings), settings)
    await host.adopt(resume_parked=False)
    if failures := await host.park_all():
        raise HostError("\n".join(failures))


def main(action: str = "serve") -> None:
    actions = {"serve": run_worker, "probe": probe, "park": park}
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
