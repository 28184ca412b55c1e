"""Workers with no VMs, for loading a real control process. They speak its real protocol.

`python -m fireyard.bench.simulated_fleet DATA_DIR CONTROL_URL HOSTS SANDBOXES_EACH SPARE_PLACES`
"""

import asyncio
import logging
import random
import ssl
import sys
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from fireyard.bench.target import MEMORY_MIB
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.model.hosts import (
    HEARTBEAT_PATH,
    REGISTER_PATH,
    Admission,
    Heartbeat,
    HostUsage,
    Loadable,
    Orders,
    Registration,
    VmReport,
    authorities_id,
)
from fireyard.model.ids import new_id
from fireyard.model.snapshots import SNAPSHOT_FORMAT
from fireyard.serving.certificates import certificate_request, new_private_key
from fireyard.serving.process import listen, prepare_process
from fireyard.serving.tls import configure_mutual_tls
from fireyard.store.database import Database, open_database
from fireyard.worker.roll_call import RollCall
from fireyard.worker.settings import WorkerTuning

log = logging.getLogger(__name__)

_FILL = f"""INSERT INTO sandboxes (
        id, host, organisation_id, project_id, template, release_id, vcpus, memory_mib, disk_mib,
        env, metadata, state, vmm, source, request_fingerprint, idempotency_key, created_at
    ) SELECT vm, $1, organisation_id, projects.id, 'base', release_id, 1, {MEMORY_MIB}, 4096,
        '{{}}', jsonb_build_object('task', vm), 'running', 'firecracker', 'pool', vm, vm,
        now() - random() * interval '1 hour'
    FROM unnest($2::text[]) AS vm, projects, template_tags WHERE projects.name = 'default'"""


class _Host:
    def __init__(self, name: str, sandboxes: int, control: aiohttp.ClientSession) -> None:
        self.name = name
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.vms = {new_id(): VmReport(generation=1, status="running") for _ in range(sandboxes)}
        self._control = control

    async def join(self, url: str, database: Database, spare_places: int) -> None:
        key, places = new_private_key(), len(self.vms) + spare_places
        registration = Registration(
            host=self.name,
            url=f"{url}/{self.name}",
            certificate_request=certificate_request(key),
            gateway_certificate_request=certificate_request(key),
            vmm="firecracker",
            vmm_version="1",
            loads=Loadable(format_versions=[SNAPSHOT_FORMAT], vmm_versions=["1"]),
            worker_release="simulated",
            memory_mib=places * MEMORY_MIB,
            max_sandboxes=places,
        )
        admission = Admission.model_validate_json(await self._post(REGISTER_PATH, registration))
        configure_mutual_tls(self.tls, key, admission.certificate, admission.authority)
        self._authorities = authorities_id(admission.authority, admission.guest_authority)
        await database.value(_FILL, self.name, list(self.vms))

    async def send_heartbeats(self, interval: float) -> None:
        await asyncio.sleep(random.uniform(0, interval))
        last_reply_time, roll_call = None, RollCall()
        while True:
            pause = interval
            heartbeat = Heartbeat(
                host=self.name,
                vms=self.vms,
                snapshots=[],
                has_gateway=True,
                usage=HostUsage(free_disk_mib=2**20, written_memory_mib=random.randrange(2**16)),
                authorities=self._authorities,
                collected_after=last_reply_time,
            )
            try:
                reply = await self._post(HEARTBEAT_PATH, roll_call.shorten(heartbeat))
            except (aiohttp.ClientError, OSError) as error:
                log.warning("heartbeat failed: %s", error)
            else:
                roll_call.note_answer(orders := Orders.model_validate_json(reply))
                last_reply_time, pause = orders.time, max(pause, orders.wait_seconds)
                for vm_id in orders.remove:
                    self.vms.pop(vm_id, None)
            await asyncio.sleep(pause)

    async def _post(self, path: str, body: Registration | Heartbeat) -> bytes:
        async with self._control.post(path, data=body.model_dump_json()) as response:
            return await response.read()


def _routes(hosts: dict[str, _Host]) -> list[web.RouteDef]:
    def note(request: web.Request, is_spare: bool) -> None:
        hosts[request.match_info["host"]].vms[request.match_info["id"]] = VmReport(
            generation=int(request.query["generation"]), status="running", is_spare=is_spare
        )

    async def start(request: web.Request) -> web.Response:
        note(request, (await request.json())["is_spare"])
        return web.Response(status=204)

    async def set_egress(request: web.Request) -> web.Response:
        note(request, is_spare=False)
        return web.json_response({"version": (await request.json())["version"]})

    async def remove(request: web.Request) -> web.Response:
        hosts[request.match_info["host"]].vms.pop(request.match_info["id"], None)
        return web.Response(status=204)

    path = "/{host}/v1/sandboxes/{id}"
    return [web.put(path, start), web.put(f"{path}/egress", set_egress), web.delete(path, remove)]


async def _simulate(
    root: str, control_url: str, count: str, sandboxes_each: str, spare: str
) -> None:
    data, listener = DataDir(Path(root)), listen("127.0.0.1", 0)
    url = f"https://127.0.0.1:{listener.getsockname()[1]}"
    headers = {
        "Authorization": f"Bearer {data.worker_token.read_text()}",
        "Content-Type": "application/json",
    }
    async with aiohttp.ClientSession(
        control_url, headers=headers, raise_for_status=True, connector=aiohttp.TCPConnector(limit=0)
    ) as control:
        names = (f"host-{number}" for number in range(int(count)))
        hosts = {name: _Host(name, int(sandboxes_each), control) for name in names}
        async with open_database(Postgres(data).url) as database:
            for host in hosts.values():
                await host.join(url, database, int(spare))
            await database.value("VACUUM FULL hosts, organisations")  # Filling it has bloated them.
            await database.value("VACUUM ANALYZE")
            await database.value("CHECKPOINT")

        def answer_as_host(connection: ssl.SSLObject, name: str | None, _: object) -> None:
            connection.context = hosts[str(name)].tls

        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.sni_callback = answer_as_host
        app = web.Application()
        app.add_routes(_routes(hosts))
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener, ssl_context=tls).start()
        interval = WorkerTuning.model_fields["heartbeat_seconds"].default
        await asyncio.gather(*(host.send_heartbeats(interval) for host in hosts.values()))


if __name__ == "__main__":
    prepare_process()
    uvloop.run(_simulate(*sys.argv[1:]))
