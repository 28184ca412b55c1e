"""The HTTP client for workers.

Every call is safe to repeat. A call about a VM carries the sandbox's generation and sequence
number, so that the worker can reject a stale request. A call that may need stored objects first
grants the host access to them.

Any call fails when its host stops answering. A call that flushes, saves or transfers data has no
other time limit here: the worker ends the call when the work stops making progress.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import aiohttp
from pydantic import BaseModel

from fireyard.control.runtime.background import Background
from fireyard.control.runtime.clock import Clock
from fireyard.control.secrets.worker_ca import WorkerCa
from fireyard.control.workers.liveness import HostLiveness
from fireyard.model.builds import BUILD_LABEL
from fireyard.model.errors import (
    PROBLEM_MEDIA_TYPE,
    Code,
    FireyardError,
    Problem,
    UnavailableError,
    error_from_problem,
)
from fireyard.model.gateway import EgressInForce, EgressSettings
from fireyard.model.hosts import StartVmRequest, StartVms, VmsStarted, VmStarted
from fireyard.model.ids import new_id
from fireyard.model.images import JobStatus
from fireyard.model.load import HostLoad, Load
from fireyard.model.snapshots import (
    Captured,
    CaptureLeftDisk,
    CaptureRequest,
    Changed,
    FetchSnapshot,
    SnapshotSource,
    StoreSnapshot,
)
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import Versions
from fireyard.serving import phases
from fireyard.serving.tracing import outgoing_headers
from fireyard.store.database import Database
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.pooled_vms import PooledVm
from fireyard.store.lifecycle.groups import Member
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import grants, stored_objects


@dataclass(frozen=True)
class VmAddress:
    """Where to reach the copy of a moving sandbox, which is not yet where the row says."""

    id: str
    organisation_id: str
    generation: int
    sequence: int
    host: str
    host_url: str
    host_is_lost: bool

    @classmethod
    def of_copy(cls, sandbox: SandboxRow, host: HostRow) -> Self:
        """Return the address of the sandbox's copy on `host`."""
        return cls(
            id=sandbox.id,
            organisation_id=sandbox.organisation_id,
            generation=sandbox.copy_generation,
            sequence=sandbox.sequence,
            host=host.name,
            host_url=host.url,
            host_is_lost=host.lost_at is not None,
        )


Vm = SandboxRow | Member | PooledVm | VmAddress
Result = TypeVar("Result", bound=BaseModel)

_CONNECT_SECONDS = 10
_PROBE_SECONDS = 60
_TRANSFER_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
_ANY_GENERATION = 2**31 - 1


class Workers:
    """Calls any worker, over mutual TLS."""

    def __init__(
        self,
        database: Database,
        session: aiohttp.ClientSession,
        ca: WorkerCa,
        liveness: HostLiveness,
    ) -> None:
        self._database = database
        self._session = session
        self._ca = ca
        self._liveness = liveness

    async def start(self, vm: Vm, request: StartVmRequest) -> None:
        """Start a VM, and return once its guest agent answers."""
        needed = await self._let_start(vm, request)
        # A worker of release 0.1.0 lacks the route /v3, and so declines what it could not run.
        is_in_packs = await stored_objects.has_any_only_in_packs(self._database, needed)
        is_new = isinstance(vm, SandboxRow) and (
            BUILD_LABEL in vm.metadata or (vm.source, vm.operation) == ("pool", "create")
        )
        version = 3 if is_in_packs or is_new or request.release.init else 2
        body = _as_json(request)
        reply = await self._call(vm, "PUT", body=body, version=version, is_transfer=True)
        # A worker of release 0.1.0 replies with no body.
        phases.end("host_call", within=VmStarted.model_validate_json(reply or "{}").phases)

    async def start_many(self, vms: Sequence[Vm], request: StartVms) -> dict[str, FireyardError]:
        """Start several VMs on one host. Return the error of each VM that did not start, by id."""
        await self._let_start(vms[0], request.common)
        try:
            reply = await self._transfer(vms[0], "PUT", "/v3/sandboxes", request)
        except UnavailableError as error:
            if error.code != Code.UPGRADE_IN_PROGRESS:
                raise
            return await self._start_each(vms, request)
        problems = VmsStarted.model_validate_json(reply).errors
        return {vm_id: error_from_problem(problem) for vm_id, problem in problems.items()}

    async def claim(self, sandbox: SandboxRow, egress: EgressSettings) -> int:
        """Confirm that a pooled VM runs, and send its settings. Return the version in force."""
        try:
            reply = await self._call(sandbox, "POST", "/claim", _as_json(egress))
        except UnavailableError as error:
            if error.code != Code.UPGRADE_IN_PROGRESS:
                raise
            await self.unpause(sandbox)  # A worker of release 0.1.0 can confirm only this way.
            return sandbox.egress_version_in_force
        return EgressInForce.model_validate_json(reply).version

    async def set_egress(self, sandbox: SandboxRow, egress: EgressSettings) -> int:
        """Give the sandbox's gateway new settings. Return the version that is now in force."""
        reply = await self._call(sandbox, "PUT", "/egress", _as_json(egress))
        return EgressInForce.model_validate_json(reply).version

    async def pause(self, sandbox: SandboxRow) -> None:
        """Stop the VM's CPUs."""
        await self._call(sandbox, "POST", "/pause")

    async def unpause(self, sandbox: SandboxRow) -> None:
        """Restart the VM's CPUs. For a running VM, this only checks that it is alive."""
        await self._call(sandbox, "POST", "/unpause")

    async def grow_disk(self, sandbox: SandboxRow) -> None:
        """Grow the running VM's disk and filesystem to the size that the row has."""
        await self._call(sandbox, "PUT", "/disk", _as_json(sandbox.size), is_transfer=True)

    async def capture(self, sandbox: SandboxRow, request: CaptureRequest) -> Captured:
        """Write a snapshot of the VM to the host's data disk."""
        reply = await self._call(sandbox, "POST", "/capture", _as_json(request), is_transfer=True)
        return Captured.model_validate_json(reply)

    async def capture_left_disk(self, sandbox: SandboxRow, request: CaptureLeftDisk) -> Captured:
        """Make a snapshot of the disks that a failed sandbox left on the host."""
        body = _as_json(request)
        reply = await self._call(sandbox, "POST", "/capture-left-disk", body, is_transfer=True)
        return Captured.model_validate_json(reply)

    async def stop(self, sandbox: SandboxRow) -> None:
        """Kill the VM, and keep its disks on the host."""
        await self._call(sandbox, "POST", "/stop")

    async def remove(self, vm: Vm) -> None:
        """Kill the VM, and delete its disks."""
        await self._call(vm, "DELETE")

    async def remove_unknown(self, host: HostRow, vm_id: str) -> None:
        """Remove a VM that the database has no record of, whatever its generation."""
        await self._send(host, "DELETE", f"/v1/sandboxes/{vm_id}?generation={_ANY_GENERATION}")

    async def relay(self, sandbox: SandboxRow, message: bytes) -> bytes:
        """Pass one encoded call to the sandbox's guest agent, and return the encoded reply."""
        return await self._call(sandbox, "POST", "/guest", aiohttp.BytesPayload(message))

    async def has_changed(self, sandbox: SandboxRow) -> bool:
        """Return False only if the VM is known not to have changed since the last save."""
        since = f"/changes/{sandbox.snapshot_id or 'none'}"
        return Changed.model_validate_json(await self._call(sandbox, "GET", since)).has_changed

    async def store(self, sandbox: SandboxRow, request: StoreSnapshot) -> None:
        """Upload a captured snapshot, and the volume versions that the request lists."""
        await self._let_write(sandbox, [request.snapshot_id, *request.volumes])
        await self._call(sandbox, "PUT", "/snapshot", _as_json(request), is_transfer=True)

    async def detach_volumes(self, sandbox: SandboxRow) -> Versions:
        """Flush and kill the VM, and return the final versions of its volumes."""
        reply = await self._call(sandbox, "POST", "/volumes/detach", is_transfer=True)
        return Versions.model_validate_json(reply)

    async def store_detached(self, sandbox: SandboxRow, versions: list[str]) -> None:
        """Upload versions that `detach_volumes` returned."""
        await self._let_write(sandbox, versions)
        body = _as_json(Versions(ids=versions))
        await self._call(sandbox, "PUT", "/volumes", body, version=2, is_transfer=True)

    async def run_job(
        self,
        host: HostRow,
        name: str,
        request: BaseModel,
        kind: type[Result],
        organisation_id: str,
        job_id: str | None = None,
    ) -> Result:
        """Run a long job, such as an image pull, and poll until it has a result."""
        path = f"/v2/jobs/{job_id or new_id()}/{name}?tenant={organisation_id}"
        while True:
            reply = await self._send(host, "PUT", path, _as_json(request))
            if (result := JobStatus[Any].model_validate_json(reply).result) is not None:
                return kind.model_validate(result)

    async def fetch(
        self, host: HostRow, source: SnapshotSource, release: TemplateVersion, tenant: str
    ) -> None:
        """Have the host download and verify a snapshot."""
        await grants.give(self._database, host.name, objects_of(release, source))
        request = FetchSnapshot(source=source, release=release)
        await self._transfer(host, "POST", f"/v1/snapshots/fetch?tenant={tenant}", request)

    async def fetch_template(self, host: HostRow, release: TemplateVersion, tenant: str) -> None:
        """Have the host download a template's disk."""
        await grants.give(self._database, host.name, objects_of(release))
        await self._transfer(host, "POST", f"/v1/templates/fetch?tenant={tenant}", release)

    async def deliver_decisions(self, sandbox: SandboxRow) -> None:
        """Have the sandbox's host send its queued egress decisions to control now."""
        await self._send(sandbox, "POST", "/v1/decisions")

    async def measure(self, subject: HostRow | SandboxRow, seconds: int) -> dict[str, Load]:
        """Return the load of a host's VMs, or of one sandbox's VM, by sandbox id."""
        only = f"&only={subject.id}" if isinstance(subject, SandboxRow) else ""
        reply = await self._send(subject, "GET", f"/v1/load?seconds={seconds}{only}")
        return HostLoad.model_validate_json(reply).vms

    async def _start_each(self, vms: Sequence[Vm], request: StartVms) -> dict[str, FireyardError]:
        """Do `start_many` on a worker of release 0.1.0."""
        errors = {}

        async def start(vm: Vm) -> None:
            try:
                await self.start(vm, request.request_for(vm.id))
            except FireyardError as error:
                errors[vm.id] = error

        await asyncio.gather(*map(start, vms))
        return errors

    async def _let_start(self, vm: Vm, request: StartVmRequest) -> list[str]:
        """Let the VM's host read the objects that the start needs, and return their ids."""
        needed = objects_of(request.release, request.restore.source if request.restore else None)
        needed += [drive.version for drive in request.drives if drive.version]
        await grants.give(self._database, vm.host, needed)
        return needed

    async def _let_write(self, sandbox: SandboxRow, ids: list[str]) -> None:
        await grants.give(self._database, sandbox.host, objects_of(sandbox.release))
        await grants.give(self._database, sandbox.host, ids, may_write=True)

    async def _call(
        self,
        vm: Vm,
        method: str,
        path: str = "",
        body: aiohttp.Payload | None = None,
        version: int = 1,
        is_transfer: bool = False,
    ) -> bytes:
        query = f"generation={vm.generation}&sequence={vm.sequence}"
        if not isinstance(vm, PooledVm):
            query += f"&tenant={vm.organisation_id}"
        path = f"/v{version}/sandboxes/{vm.id}{path}?{query}"
        return await self._send(vm, method, path, body, is_transfer)

    async def _transfer(self, to: HostRow | Vm, method: str, path: str, body: BaseModel) -> bytes:
        return await self._send(to, method, path, _as_json(body), is_transfer=True)

    async def _send(
        self,
        to: HostRow | Vm,
        method: str,
        path: str,
        body: aiohttp.Payload | None = None,
        is_transfer: bool = False,
    ) -> bytes:
        if isinstance(to, HostRow):
            host, url, is_lost = to.name, to.url, to.lost_at is not None
        else:
            host, url, is_lost = to.host, to.host_url, to.host_is_lost
        try:
            async with (
                self._liveness.watching(host, partial(self._probe, host, url), is_lost),
                self._session.request(
                    method,
                    url + path,
                    data=body,
                    headers=outgoing_headers(),
                    ssl=self._ca.tls,
                    server_hostname=host,
                    timeout=_TRANSFER_TIMEOUT if is_transfer else self._session.timeout,
                ) as response,
            ):
                reply = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise _unreachable(host) from error
        if response.ok:
            return reply
        if response.content_type != PROBLEM_MEDIA_TYPE:  # The worker was shutting down.
            raise _unreachable(host)
        problem = Problem.model_validate_json(reply)
        if problem.code == Code.NOT_FOUND:  # An older worker lacks the route.
            detail = f"The worker on host {host} is too old for this request. Upgrade it."
            raise UnavailableError(Code.UPGRADE_IN_PROGRESS, detail)
        raise error_from_problem(problem)

    async def _probe(self, host: str, url: str) -> bool:
        """Return whether the worker answers. Any HTTP reply counts, including a 404."""
        try:
            async with self._session.get(
                f"{url}/",
                ssl=self._ca.tls,
                server_hostname=host,
                timeout=aiohttp.ClientTimeout(total=_PROBE_SECONDS),
            ):
                return True
        except (aiohttp.ClientError, OSError):
            return False


def objects_of(template: TemplateVersion, snapshot: SnapshotSource | None = None) -> list[str]:
    """Return the ids of the objects that a host may need for a template, or for its snapshot."""
    ids = [snapshot.id, snapshot.base_object, *snapshot.volumes] if snapshot else []
    return [template.disk_sha256, *filter(None, ids)]


def _as_json(message: BaseModel) -> aiohttp.Payload:
    return aiohttp.BytesPayload(message.model_dump_json().encode(), content_type="application/json")


def _unreachable(host: str) -> UnavailableError:
    detail = f"The worker on host {host} is not answering. Its sandboxes may still run."
    return UnavailableError(Code.HOST_UNREACHABLE, detail)


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Open a socket that detects a lost connection even while the host answers probes."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
        made.setsockopt(socket.IPPROTO_TCP, option, _CONNECT_SECONDS // 2)
    made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 2 * _CONNECT_SECONDS * 1000)
    return made


@asynccontextmanager
async def open_workers(
    database: Database,
    ca: WorkerCa,
    call_seconds: float,
    outage_seconds: float,
    clock: Clock,
    background: Background,
) -> AsyncIterator[Workers]:
    """Yield a client with its own connection pool."""
    # Connections are unlimited, because a long read holds a connection and must not delay a delete.
    connector = aiohttp.TCPConnector(limit=0, socket_factory=_keepalive_socket)
    timeout = aiohttp.ClientTimeout(total=call_seconds, sock_connect=_CONNECT_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield Workers(database, session, ca, HostLiveness(outage_seconds, clock, background))
