"""Many simulated workers, already full of sandboxes, for loading a real control process.

`python -m fireyard.bench.simulated_fleet DATA_DIR CONTROL_URL HOSTS SANDBOXES_EACH SPARE_PLACES`
"""

import asyncio
import logging
import random
import sys
from pathlib import Path

import aiohttp
import uvloop

from fireyard.bench.simulated_worker import SimulatedWorker, serve_workers
from fireyard.bench.target import MEMORY_MIB
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.model.hosts import VmReport
from fireyard.model.ids import new_id
from fireyard.serving.process import prepare_process
from fireyard.store.database import open_database
from fireyard.worker.control_plane.inventory import InventorySchedule
from fireyard.worker.settings import WorkerTuning

log = logging.getLogger(__name__)

_FILL = f"""INSERT INTO sandboxes (
        id, host, organisation_id, project_id, template, release_id, vcpus, memory_mib, disk_mib,
        env, metadata, state, vmm, source, request_fingerprint, idempotency_key, created_at,
        has_default_saves
    ) SELECT vm, :host, organisation_id, projects.id, 'base', release_id, 1, {MEMORY_MIB}, 4096,
        '{{}}', jsonb_build_object('task', vm), 'running', 'firecracker', 'pool', vm, vm,
        now() - random() * interval '1 hour', false
    FROM unnest(:ids::text[]) AS vm, projects, template_tags WHERE projects.name = 'default'"""


async def _send_heartbeats(worker: SimulatedWorker) -> None:
    interval = WorkerTuning.model_fields["heartbeat_seconds"].default
    await asyncio.sleep(random.uniform(0, interval))
    inventory = InventorySchedule()
    while True:
        pause = interval
        changes = {"written_memory_mib": random.randrange(2**16)}
        worker.usage = worker.usage.model_copy(update=changes)
        try:
            pause = max(pause, (await worker.send_heartbeat(inventory)).wait_seconds)
        except (aiohttp.ClientError, OSError) as error:
            log.warning("heartbeat failed: %s", error)
        await asyncio.sleep(pause)


async def _simulate(
    root: str, control_url: str, count: str, sandboxes_each: str, spare: str
) -> None:
    data, places = DataDir(Path(root)), int(sandboxes_each) + int(spare)
    headers = {"Authorization": f"Bearer {data.worker_token.read_text()}"}
    connector = aiohttp.TCPConnector(limit=0)
    workers: dict[str, SimulatedWorker] = {}
    async with (
        aiohttp.ClientSession(control_url, headers=headers, connector=connector) as control,
        serve_workers(workers) as url,
    ):
        async with open_database(Postgres(data).url) as database:
            for number in range(int(count)):
                worker = SimulatedWorker(f"host-{number}", control, places * MEMORY_MIB, places)
                workers[worker.name] = worker
                for _ in range(int(sandboxes_each)):
                    worker.vms[new_id()] = VmReport(generation=1, status="running")
                await worker.register(url)
                await database.value(_FILL, host=worker.name, ids=list(worker.vms))
            await database.value("VACUUM FULL hosts, organisations")  # The inserts bloated them.
            await database.value("VACUUM ANALYZE")
            await database.value("CHECKPOINT")
        await asyncio.gather(*map(_send_heartbeats, workers.values()))


if __name__ == "__main__":
    prepare_process()
    uvloop.run(_simulate(*sys.argv[1:]))
