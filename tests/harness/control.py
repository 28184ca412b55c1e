"""A real control plane in the test's own event loop, with simulated workers and a manual clock.

Nothing happens by itself: a test sends heartbeats, runs controllers and advances time.
"""

import asyncio
import os
import secrets
import sys
from collections import defaultdict, deque
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from datetime import timedelta
from functools import cache

import aiohttp
import httpx
import uvicorn
from uvicorn.lifespan.off import LifespanOff

from fireyard import AsyncClient, AsyncSandbox
from fireyard.bench.simulated_worker import SimulatedWorker, serve_workers
from fireyard.control.http.app import create_app
from fireyard.control.runtime.clock import Clock
from fireyard.control.schedule import list_controllers
from fireyard.control.settings import ControlSettings
from fireyard.control.wiring import open_services
from fireyard.model.errors import FireyardError
from fireyard.model.hosts import StartVms, VmsStarted
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.model.tenancy import OPERATOR_ORGANISATION, CreateKey
from fireyard.serving.budgets import Budgets
from fireyard.serving.process import configure_server, listen
from fireyard.store.database import open_database
from fireyard.store.installation import install_defaults
from fireyard.store.tenancy import keys
from harness.postgres import advance_database_clock
from harness.waiting import PATIENCE_SECONDS

BASE = TemplateVersion(
    disk_sha256="0" * 64, user="user", size=MachineSize(vcpus=1, memory_mib=512, disk_mib=4096)
)

_shared_app = cache(create_app)  # Building the routes takes longer than most tests.


class ManualClock(Clock):
    """Moves control and its database forward together. A sleep ends only through `advance`."""

    def __init__(self, database):
        self._database = database
        self._advanced = 0
        self._has_advanced = asyncio.Condition()

    def now(self):
        return super().now() + timedelta(seconds=self._advanced)

    def monotonic(self):
        return super().monotonic() + self._advanced

    async def sleep(self, seconds):
        end = self._advanced + seconds
        async with self._has_advanced:
            await self._has_advanced.wait_for(lambda: self._advanced >= end)

    async def advance(self, seconds):
        await advance_database_clock(self._database, seconds)
        self._advanced += seconds
        async with self._has_advanced:
            self._has_advanced.notify_all()


class ScriptedWorker(SimulatedWorker):
    """A simulated worker that records its calls, and that a test can make fail or hang.

    Calls are named as in `simulated_worker._ROUTES`. Each VM of a `start_many` is also a `start`.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.calls = []
        """(call, id in the path) for each call that has arrived."""
        self.is_frozen = False
        self._errors = defaultdict(deque)
        self._blocks = {}

    def fail_next(self, call, error, times=1):
        self._errors[call].extend([error] * times)

    @contextmanager
    def blocking(self, call=None):
        """For the block, that call (by default, any call) arrives and gets no answer."""
        self._blocks[call] = release = asyncio.Event()
        try:
            yield
        finally:
            del self._blocks[call]
            release.set()

    @contextmanager
    def frozen(self):
        """Like a stopped process: it accepts connections, but neither answers nor reports."""
        self.is_frozen = True
        try:
            with self.blocking():
                yield
        finally:
            self.is_frozen = False

    def count(self, call):
        return sum(name == call for name, _ in self.calls)

    async def answer(self, call, request):
        await self._follow_script(call, request.match_info.get("id"))
        return await super().answer(call, request)

    async def _on_start_many(self, request):
        starts, errors = StartVms.model_validate_json(await request.read()), {}

        async def start(vm_id):
            try:
                await self._follow_script("start", vm_id)
                await self.start_vm(vm_id, starts.request_for(vm_id))
            except FireyardError as error:
                errors[vm_id] = error.to_problem()

        await asyncio.gather(*map(start, starts.keys))
        return VmsStarted(errors=errors)

    async def _follow_script(self, call, subject):
        self.calls.append((call, subject))
        while release := self._blocks.get(None) or self._blocks.get(call):
            await release.wait()
        if self._errors[call]:
            raise self._errors[call].popleft()


class Control:
    """`client` is the SDK and `http` a plain client, both with the operator's key."""

    async def start(self, stack, folder, database_url, settings):
        token = secrets.token_hex(32)
        (folder / "worker-token").write_text(token)
        (folder / "master-key").write_text(secrets.token_hex(32))
        self.folder, self.objects = folder, folder / "objects"
        self.settings = ControlSettings(
            database_url=database_url,
            worker_token_file=folder / "worker-token",
            master_key_file=folder / "master-key",
            **{"pools": {}, "object_store": str(self.objects)} | settings,
        )
        enter = stack.enter_async_context
        self.database = await enter(open_database(database_url))
        await install_defaults(self.database, BASE)
        first_key = CreateKey(name="first", role="admin")
        self.api_key = (await keys.create(self.database, OPERATOR_ORGANISATION, first_key)).key
        self.clock = ManualClock(self.database)
        self.services = await enter(open_services(self.database, self.settings, self.clock))
        self._lasting_tasks = self.services.background.tasks
        self.budgets = Budgets(self.settings.request_read_seconds)
        self.url, self.drop_connections = await enter(_serving(self.services, self.budgets))
        self.client = AsyncClient(self.url, self.api_key, retry_seconds=0)
        self.http = await enter(self.http_with(self.api_key))
        self.workers = {}
        self._workers_url = await enter(serve_workers(self.workers))
        headers = {"Authorization": f"Bearer {token}"}
        self._as_worker = await enter(aiohttp.ClientSession(self.url, headers=headers))

    def http_with(self, api_key):
        return httpx.AsyncClient(
            base_url=self.url,
            headers={"Authorization": f"Bearer {api_key}"},
            timeout=PATIENCE_SECONDS,
            trust_env=False,
            verify=False,  # There is no TLS, and loading the CA bundle is slow.
        )

    async def cli(self, *arguments, exit_code=0):
        """Run the `fireyard` command with the operator's key, and return its stdout."""
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "fireyard", *arguments),
            env=os.environ | {"FIREYARD_URL": self.url, "FIREYARD_API_KEY": self.api_key},
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        stdout, stderr = await process.communicate()
        assert process.returncode == exit_code, stderr.decode()
        return stdout.decode()

    async def add_worker(
        self,
        memory_mib=8192,
        max_sandboxes=100,
        kind=ScriptedWorker,
        name=None,
        vcpus=None,
        **loads,
    ):
        """Add a ready host: `host-1`, then `host-2`. `loads` changes its `Loadable`."""
        worker = kind(
            name or f"host-{len(self.workers) + 1}", self._as_worker, memory_mib, max_sandboxes
        )
        worker.loads, worker.vcpus = worker.loads.model_copy(update=loads), vcpus
        self.workers[worker.name] = worker
        await worker.register(self._workers_url)
        await worker.send_heartbeat()
        return worker

    async def new_tenant(self, name, **quota):
        """A client for a new organisation, with its key as the attribute `key`."""
        await self.client.create_organisation(name, **quota)
        key = (await self.client.create_key("admin", role="admin", organisation=name)).key
        client = AsyncClient(self.url, key, retry_seconds=0)
        client.key = key
        return client

    async def create(self, client=None, **options):
        return await AsyncSandbox.create(client=client or self.client, **options)

    async def heartbeats(self):
        for worker in self.workers.values():
            if not worker.is_frozen:
                await worker.send_heartbeat()

    async def advance(self, seconds):
        """Let time pass with no outage: every host that is not frozen keeps reporting."""
        await self.clock.advance(seconds)
        await self.database.value("UPDATE continuity SET ticked_at = now()")
        await self.heartbeats()

    async def reconcile(self, *controllers):
        """Make one pass of these controllers, or of all, and wait for the work that they start."""
        every = [controller.reconcile for controller in list_controllers(self.settings)]
        for controller in controllers or every:
            await controller(self.services)
            await self.settle()

    async def settle(self):
        """Wait until control has no work in the background."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while tasks := self.services.background.tasks - self._lasting_tasks:
                await asyncio.wait(tasks)


@asynccontextmanager
async def running_control(folder, database_url, **settings):
    async with AsyncExitStack() as stack:
        control = Control()
        await control.start(stack, folder, database_url, settings)
        yield control


@asynccontextmanager
async def _serving(services, budgets):
    app, listener = _shared_app(), listen("127.0.0.1", 0)
    app.state.services = services
    server = uvicorn.Server(configure_server(app, budgets))
    server.lifespan = LifespanOff(server.config)
    await server.startup([listener])

    def drop_connections():
        for connection in list(server.server_state.connections):
            connection.transport.abort()

    try:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", drop_connections
    finally:
        server.servers[0].close()
        drop_connections()
        for task in server.server_state.tasks:
            task.cancel()
        await asyncio.gather(*server.server_state.tasks, return_exceptions=True)
