"""A worker with no VMs. It speaks control's real protocol, over mutual TLS."""

import hashlib
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Any, TypeVar

import aiohttp
from aiohttp import web
from pydantic import BaseModel

from fireyard.bench.simulated_storage import store_sample
from fireyard.guest.framing import Message
from fireyard.model.errors import PROBLEM_MEDIA_TYPE, Code, ConflictError, FireyardError
from fireyard.model.gateway import EgressInForce
from fireyard.model.hosts import (
    HEARTBEAT_PATH,
    REGISTER_PATH,
    Heartbeat,
    HeartbeatResponse,
    HostUsage,
    Registration,
    RegistrationResponse,
    SnapshotCompatibility,
    StartVmRequest,
    StartVms,
    VmReport,
    VmsStarted,
    ca_set_id,
)
from fireyard.model.ids import new_id
from fireyard.model.image_references import digest_in
from fireyard.model.images import Digest, ImportedImage, JobStatus, StoredDisk
from fireyard.model.load import HostLoad, Load
from fireyard.model.snapshots import Captured, Changed, SnapshotTraits, StoreSnapshot
from fireyard.model.storage import PACK_FORMAT
from fireyard.model.volumes import Versions
from fireyard.serving.certificates import certificate_request, new_private_key
from fireyard.serving.process import listen
from fireyard.serving.tls import configure_mutual_tls
from fireyard.worker.control_plane.inventory import InventorySchedule

Answer = TypeVar("Answer", bound=BaseModel)

_SANDBOX = "/v{version}/sandboxes/{id}"
_ROUTES = {
    "probe": ("GET", "/"),
    "start": ("PUT", _SANDBOX),
    "start_many": ("PUT", "/v3/sandboxes"),
    "claim": ("POST", f"{_SANDBOX}/claim"),
    "remove": ("DELETE", _SANDBOX),
    "set_egress": ("PUT", f"{_SANDBOX}/egress"),
    "pause": ("POST", f"{_SANDBOX}/pause"),
    "unpause": ("POST", f"{_SANDBOX}/unpause"),
    "grow_disk": ("PUT", f"{_SANDBOX}/disk"),
    "capture": ("POST", f"{_SANDBOX}/capture"),
    "capture_left_disk": ("POST", f"{_SANDBOX}/capture-left-disk"),
    "stop": ("POST", f"{_SANDBOX}/stop"),
    "call_guest": ("POST", f"{_SANDBOX}/guest"),
    "detach_volumes": ("POST", f"{_SANDBOX}/volumes/detach"),
    "store_detached": ("PUT", f"{_SANDBOX}/volumes"),
    "store": ("PUT", f"{_SANDBOX}/snapshot"),
    "has_changed": ("GET", f"{_SANDBOX}/changes/{{snapshot}}"),
    "fetch": ("POST", "/v1/snapshots/fetch"),
    "fetch_template": ("POST", "/v1/templates/fetch"),
    "deliver_decisions": ("POST", "/v1/decisions"),
    "measure": ("GET", "/v1/load"),
    "job": ("PUT", "/v2/jobs/{id}/{job}"),
}


class SimulatedWorker:
    """One simulated host. The method `_on_NAME` serves each route in `_ROUTES`."""

    def __init__(
        self, name: str, control: aiohttp.ClientSession, memory_mib: int, max_sandboxes: int
    ) -> None:
        self.name = name
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.vcpus: int | None = None
        self.disks: list[str] = []
        """The template disks that the host reports as cached."""
        self.vms: dict[str, VmReport] = {}
        self.snapshots: dict[str, Captured] = {}
        self.usage = HostUsage(free_disk_mib=2**20)
        self.loads = SnapshotCompatibility(format_versions=[PACK_FORMAT], vmm_versions=["1"])
        self.guest_results: dict[str, dict[str, Any]] = {"command.list": {"items": []}}
        """What the guest agents answer, by method. Any other method gets an empty result."""
        self.unchanged: set[str] = set()
        """The ids of the VMs that have not changed since their last save."""
        self.loads_by_vm: dict[str, Load] = {}
        """What the VMs use. Any other VM is idle."""
        self._control = control
        self._memory_mib = memory_mib
        self._max_sandboxes = max_sandboxes
        self._volume_counts: dict[str, int] = {}
        self._detached: dict[str, Versions] = {}
        self._last_reply_time: datetime | None = None

    async def register(self, url: str) -> None:
        """Join the fleet. `url` is the address that `serve_workers` gave."""
        key = new_private_key()
        registration = Registration(
            host=self.name,
            volume_id=self.name,
            url=f"{url}/{self.name}",
            certificate_request=certificate_request(key),
            gateway_certificate_request=certificate_request(key),
            vmm="firecracker",
            vmm_version="1",
            loads=self.loads,
            worker_release="simulated",
            memory_mib=self._memory_mib,
            max_sandboxes=self._max_sandboxes,
            vcpus=self.vcpus,
        )
        registered = await self._post(REGISTER_PATH, registration, RegistrationResponse)
        configure_mutual_tls(self.tls, key, registered.certificate, registered.authority)
        self._authorities = ca_set_id(registered.authority, registered.guest_authority)

    async def send_heartbeat(self, inventory: InventorySchedule | None = None) -> HeartbeatResponse:
        """Send one heartbeat, and remove the VMs and snapshots that the response lists."""
        inventory = inventory or InventorySchedule()
        heartbeat = Heartbeat(
            host=self.name,
            vms=self.vms,
            snapshots=list(self.snapshots),
            added_disks=self.disks,
            has_gateway=True,
            usage=self.usage,
            authorities=self._authorities,
            collected_after=self._last_reply_time,
        )
        response = await self._post(HEARTBEAT_PATH, inventory.trim(heartbeat), HeartbeatResponse)
        inventory.record_response(response)
        self._last_reply_time = response.time
        for vm_id, generation in response.remove.items():
            self._forget(vm_id, generation)
        for snapshot_id in response.unwanted_snapshots:
            self.snapshots.pop(snapshot_id, None)
        return response

    async def answer(self, call: str, request: web.Request) -> BaseModel | bytes | None:
        """Serve one call from control. A `FireyardError` is sent as a problem document."""
        reply: BaseModel | bytes | None = await getattr(self, f"_on_{call}")(request)
        return reply

    async def start_vm(self, vm_id: str, request: StartVmRequest) -> None:
        """Start one VM, which control has asked for alone or with others."""
        self._volume_counts[vm_id] = len(request.drives)
        self.vms[vm_id] = VmReport(
            generation=request.generation, status="running", is_spare=request.is_spare
        )

    async def _on_start(self, request: web.Request) -> None:
        start = StartVmRequest.model_validate_json(await request.read())
        await self.start_vm(request.match_info["id"], start)

    async def _on_start_many(self, request: web.Request) -> VmsStarted:
        starts, errors = StartVms.model_validate_json(await request.read()), {}
        for vm_id in starts.keys:
            try:
                await self.start_vm(vm_id, starts.request_for(vm_id))
            except FireyardError as error:
                errors[vm_id] = error.to_problem()
        return VmsStarted(errors=errors)

    async def _on_claim(self, request: web.Request) -> EgressInForce:
        self._require_running(request)
        return await self._on_set_egress(request)

    async def _on_remove(self, request: web.Request) -> None:
        self._forget(request.match_info["id"], int(request.query["generation"]))

    async def _on_set_egress(self, request: web.Request) -> EgressInForce:
        if request.match_info["id"] in self.vms:
            self._change(request, is_spare=False)
        return EgressInForce(version=(await request.json())["version"])

    async def _on_pause(self, request: web.Request) -> None:
        self._require_running(request)
        self._change(request, is_spare=False)

    _on_unpause = _on_grow_disk = _on_pause

    async def _on_capture(self, request: web.Request) -> Captured:
        self._require_running(request)
        return await self._snapshot(request)

    async def _on_capture_left_disk(self, request: web.Request) -> Captured:
        if request.match_info["id"] not in self.vms:
            raise ConflictError(Code.SANDBOX_FAILED, "The host no longer has the sandbox's disk.")
        return await self._snapshot(request)

    async def _snapshot(self, request: web.Request) -> Captured:
        snapshot_id = (await request.json())["snapshot_id"]
        traits = SnapshotTraits(
            format_version=PACK_FORMAT,
            vmm="firecracker",
            vmm_version="1",
            cpu_model=self.loads.cpu_model,
            host_kernel=self.loads.host_kernel,
            guest_bundle="simulated",
        )
        volumes = self._new_versions(request).ids
        captured = Captured(id=snapshot_id, base_id=self.name, traits=traits, volumes=volumes)
        return self.snapshots.setdefault(snapshot_id, captured)

    async def _on_stop(self, request: web.Request) -> None:
        if request.match_info["id"] in self.vms:
            self._change(request, status="stopped")

    async def _on_call_guest(self, request: web.Request) -> bytes:
        self._require_running(request)
        method = Message.decode(await request.read()).header["method"]
        return Message({"result": self.guest_results.get(method, {})}).encode()

    async def _on_detach_volumes(self, request: web.Request) -> Versions:
        if (vm_id := request.match_info["id"]) not in self.vms:
            return Versions(ids=[])
        self._change(request, status="stopped")
        return self._detached.setdefault(vm_id, self._new_versions(request))

    async def _on_has_changed(self, request: web.Request) -> Changed:
        return Changed(has_changed=request.match_info["id"] not in self.unchanged)

    async def _on_measure(self, request: web.Request) -> HostLoad:
        chosen = (vm_id for vm_id in self.vms if request.query.get("only", vm_id) == vm_id)
        return HostLoad(vms={vm_id: self.loads_by_vm.get(vm_id, Load()) for vm_id in chosen})

    async def _on_store(self, request: web.Request) -> None:
        wanted = StoreSnapshot.model_validate_json(await request.read())
        for version in wanted.volumes:
            await store_sample(self._control, self.name, "volume", version)
        await store_sample(self._control, self.name, "snapshot", wanted.snapshot_id)

    async def _on_store_detached(self, request: web.Request) -> None:
        for version in (await request.json())["ids"]:
            await store_sample(self._control, self.name, "volume", version)

    async def _on_job(self, request: web.Request) -> JobStatus[Any]:
        """Pretend that every image exists, and has one layer of its own."""
        if request.match_info["job"] == "resolve-image":
            image = (await request.json())["image"]
            digest = digest_in(image) or f"sha256:{hashlib.sha256(image.encode()).hexdigest()}"
            return JobStatus(result=Digest(digest=digest, layers=[digest]))
        await store_sample(self._control, self.name, "disk", disk_id := request.match_info["id"])
        image = ImportedImage(
            disk=StoredDisk(id=disk_id),
            filesystem_mib=1024,
            env={},
            user=None,
            workdir=None,
            entrypoint=[],
        )
        return JobStatus(result=image)

    async def _on_fetch(self, request: web.Request) -> None:
        """There is nothing to transfer."""

    _on_fetch_template = _on_deliver_decisions = _on_probe = _on_fetch

    def _require_running(self, request: web.Request) -> None:
        vm = self.vms.get(request.match_info["id"])
        if vm and vm.generation > int(request.query["generation"]):
            raise ConflictError(Code.STALE_GENERATION, "A later generation has replaced the VM.")
        if vm is None or vm.status != "running":
            raise ConflictError(Code.SANDBOX_FAILED, "The VM is not running.")

    def _change(self, request: web.Request, **changes: object) -> None:
        vm_id = request.match_info["id"]
        self.vms[vm_id] = self.vms[vm_id].model_copy(update=changes)

    def _new_versions(self, request: web.Request) -> Versions:
        count = self._volume_counts.get(request.match_info["id"], 0)
        return Versions(ids=[new_id() for _ in range(count)])

    def _forget(self, vm_id: str, generation: int) -> None:
        if vm_id in self.vms and self.vms[vm_id].generation <= generation:
            del self.vms[vm_id]
            self._volume_counts.pop(vm_id, None)
            self._detached.pop(vm_id, None)

    async def _post(self, path: str, body: BaseModel, kind: type[Answer]) -> Answer:
        headers = {"Content-Type": "application/json"}
        async with self._control.post(
            path, data=body.model_dump_json(), headers=headers, raise_for_status=True
        ) as response:
            return kind.model_validate_json(await response.read())


@asynccontextmanager
async def serve_workers(workers: Mapping[str, SimulatedWorker]) -> AsyncIterator[str]:
    """Answer for all the workers, by name, on one loopback port. Yields the base URL."""

    def handler_of(call: str) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            try:
                reply = await workers[request.match_info["host"]].answer(call, request)
            except FireyardError as error:
                problem = error.to_problem().model_dump_json()
                return web.Response(
                    status=error.status, text=problem, content_type=PROBLEM_MEDIA_TYPE
                )
            return web.Response(
                body=reply.model_dump_json() if isinstance(reply, BaseModel) else reply
            )

        return handle

    def choose_certificate(connection: ssl.SSLObject, name: str | None, _: object) -> None:
        connection.context = workers[str(name)].tls

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.sni_callback = choose_certificate
    app = web.Application()
    for call, (method, path) in _ROUTES.items():
        app.router.add_route(method, "/{host}" + path, handler_of(call))
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    try:
        listener = listen("127.0.0.1", 0)
        await web.SockSite(runner, listener, ssl_context=tls).start()
        yield f"https://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        await runner.cleanup()
