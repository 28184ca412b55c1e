"""Keeping this host's gateway in sync with the host's sandboxes.

The worker opens a sandbox's listening sockets, passes them to the gateway, and keeps no copy. So a
guest's connections are refused while the gateway is down, and keep working while the worker is
down.
"""

import asyncio
import errno
import logging
import math
import os
import socket
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fireyard.model.errors import Code, UnavailableError
from fireyard.model.gateway import (
    Attachment,
    EgressSettings,
    GatewayHello,
    GatewayReport,
    GatewayRequest,
    HostCa,
)
from fireyard.serving.local_link import LocalLink, socket_address
from fireyard.serving.retry import retry
from fireyard.system.files import write_atomically
from fireyard.worker.egress.decision_queue import DecisionQueue
from fireyard.worker.network import listeners_in, namespace_of
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.vmm.vm import Vm

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1


@dataclass
class _Shard:
    """The connection to one gateway process, and what that process is known to have."""

    link: LocalLink
    namespaces: dict[str, int]
    unsent_journal_file: int | None
    attached: dict[str, Attachment] = field(default_factory=dict)
    authority: HostCa | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class GatewayLink:
    """Tracks each sandbox's wanted egress settings, and sends them to the gateway's processes."""

    def __init__(self, settings: WorkerSettings) -> None:
        self.decisions = DecisionQueue()
        self.denials: Counter[str] = Counter()
        """How many attempts the gateway has denied to each attached sandbox."""
        self._settings = settings
        self._wanted: dict[str, tuple[Path, Attachment]] = {}
        self._shards: list[_Shard | None] = [None]
        # One file for each shard, in which unreported decisions survive a crash of the gateway.
        self._journal_files: dict[int, int] = defaultdict(lambda: os.memfd_create("decisions"))
        # The host's CA is kept on disk, so that egress works after a restart even if control is
        # down.
        self._ca_file = settings.worker_dir / "gateway-authority.json"
        self._ca: HostCa | None = None
        with suppress(FileNotFoundError):
            self._ca = HostCa.model_validate_json(self._ca_file.read_bytes())

    @property
    def is_connected(self) -> bool:
        """Whether every gateway process is connected."""
        return all(self._shards)

    async def serve(self) -> None:
        """Accept connections from gateway processes, until cancelled.

        Adopt every VM first, because the gateway is told to drop the sandboxes that are not
        attached.
        """
        with self._listen() as listener:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                    tasks.create_task(self._accept(LocalLink(connection)))

    async def set_ca(self, authority: HostCa) -> None:
        """Save the CA with which this host's gateway signs certificates, and send it on."""
        write_atomically(self._ca_file, authority.model_dump_json())
        self._ca = authority
        await self.synchronise()

    async def attach(self, vm: Vm, settings: EgressSettings) -> None:
        """Give a VM network access under `settings`, at once or when the gateway reconnects."""
        try:
            path = namespace_of(vm)
            namespace = path.stat().st_ino
        except OSError:
            return  # The VMM has died, which the guest channel reports.
        self._wanted[vm.id] = (
            path,
            Attachment(sandbox_id=vm.id, namespace=namespace, settings=settings),
        )
        await self._sync_sandbox(vm.id)

    async def require_in_force(self, sandbox_id: str) -> None:
        """Wait until no gateway serves the sandbox under outdated settings, or raise on timeout."""
        unreachable = UnavailableError(
            Code.GATEWAY_UNREACHABLE,
            f"The gateway on host {self._settings.host_name} is not answering.",
        )

        async def confirm() -> None:
            if not (await self._sync_sandbox(sandbox_id) or self._is_unserved(sandbox_id)):
                raise unreachable

        try:
            # Unlike the timeout of `retry`, this timeout also interrupts an attempt.
            async with asyncio.timeout(self._settings.gateway_call_seconds):
                await retry(
                    confirm,
                    when=lambda error: error is unreachable,
                    timeout=math.inf,
                    interval=_RETRY_SECONDS,
                )
        except TimeoutError:
            raise unreachable from None

    async def detach(self, sandbox_id: str) -> None:
        """Take away a sandbox's network access."""
        self.denials.pop(sandbox_id, None)
        if self._wanted.pop(sandbox_id, None):
            await self._sync_sandbox(sandbox_id)

    async def synchronise(self) -> None:
        """Resend whatever the gateway has missed, and collect the gateway's decisions."""

        async def synchronise_one(shard: _Shard) -> None:
            await self._exchange(shard, None)
            for sandbox_id in shard.namespaces.keys() | self._wanted.keys():
                if self._shard_of(sandbox_id) is shard and not self._is_in_sync(shard, sandbox_id):
                    await self._exchange(shard, sandbox_id)

        await asyncio.gather(*map(synchronise_one, filter(None, self._shards)))

    def _listen(self) -> socket.socket:
        address = socket_address(self._settings.gateway_socket)
        listener = socket.socket(socket.AF_UNIX)
        if is_file := not address.startswith("\0"):
            Path(address).unlink(missing_ok=True)
        listener.bind(address)
        if is_file:
            os.chown(address, self._settings.gateway_uid, -1)
        listener.listen()
        listener.setblocking(False)
        return listener

    async def _accept(self, link: LocalLink) -> None:
        try:
            if link.peer_uid != self._settings.gateway_uid:
                raise PermissionError(f"uid {link.peer_uid} is not the gateway's")
            async with asyncio.timeout(self._settings.gateway_call_seconds):
                hello, _ = await link.receive(GatewayHello)
        except OSError as error:
            log.warning("refused a gateway: %r", error)
            return link.close()
        if hello.shards != len(self._shards):
            self._shards = [None] * hello.shards
        journal_file = self._journal_files[hello.shard] if hello.wants_journal_file else None
        self._shards[hello.shard] = _Shard(link, dict(hello.namespaces), journal_file)
        log.info("gateway process %d of %d connected", hello.shard + 1, hello.shards)
        return await self.synchronise()

    def _shard_of(self, sandbox_id: str) -> _Shard | None:
        return self._shards[zlib.crc32(sandbox_id.encode()) % len(self._shards)]

    def _is_in_sync(self, shard: _Shard, sandbox_id: str) -> bool:
        if sandbox_id in self._wanted:
            return shard.attached.get(sandbox_id) is self._wanted[sandbox_id][1]
        return sandbox_id not in shard.namespaces

    def _is_unserved(self, sandbox_id: str) -> bool:
        """Return whether no process has the sandbox's listening sockets open.

        A gateway that has died has closed its listeners, and every connection with them.
        """
        try:
            with listeners_in(self._wanted[sandbox_id][0]):
                return True
        except KeyError:
            return True
        except OSError as error:
            return error.errno != errno.EADDRINUSE

    async def _sync_sandbox(self, sandbox_id: str) -> bool:
        shard = self._shard_of(sandbox_id)
        if shard and not self._is_in_sync(shard, sandbox_id):
            # A caller that gives up must not leave half an exchange on the link.
            await asyncio.shield(self._exchange(shard, sandbox_id))
        return shard is not None and self._is_in_sync(shard, sandbox_id)

    async def _exchange(self, shard: _Shard, sandbox_id: str | None) -> None:
        async with shard.lock:
            if sandbox_id is None:
                await self._send(shard, GatewayRequest())
            elif sandbox_id in self._wanted:
                await self._attach(shard, *self._wanted[sandbox_id])
            elif await self._send(shard, GatewayRequest(detach=[sandbox_id])):
                shard.namespaces.pop(sandbox_id, None)
                shard.attached.pop(sandbox_id, None)

    async def _attach(self, shard: _Shard, path: Path, attachment: Attachment) -> None:
        request, sandbox_id = GatewayRequest(attach=attachment), attachment.sandbox_id
        if shard.namespaces.get(sandbox_id) == attachment.namespace:
            is_done = await self._send(shard, request)
        else:
            try:
                with listeners_in(path) as listeners:
                    is_done = await self._send(shard, request, listeners)
            except OSError:  # An earlier gateway still has the ports, or the VM has just died.
                return
        if is_done:
            shard.namespaces[sandbox_id] = attachment.namespace
            shard.attached[sandbox_id] = attachment

    async def _send(
        self, shard: _Shard, request: GatewayRequest, sockets: Sequence[socket.socket] = ()
    ) -> bool:
        if (authority := self._ca) is not shard.authority:
            request = request.model_copy(update={"authority": authority})
        descriptors = [listener.fileno() for listener in sockets]
        if shard.unsent_journal_file is not None:
            request = request.model_copy(update={"has_journal_file": True})
            descriptors.append(shard.unsent_journal_file)
        try:
            async with asyncio.timeout(self._settings.gateway_call_seconds):
                await shard.link.send(request, descriptors)
                report, _ = await shard.link.receive(GatewayReport)
        except OSError as error:
            if any(known is shard for known in self._shards):
                log.warning("lost a gateway process: %r", error)
            self._shards = [None if known is shard else known for known in self._shards]
            shard.link.close()
            return False
        shard.authority, shard.unsent_journal_file = authority, None
        self.decisions.add(report.decisions)
        for sandbox_id in report.decisions.keys() & self._wanted.keys():
            decisions = report.decisions[sandbox_id]
            self.denials[sandbox_id] += sum(it.count for it in decisions if not it.is_allowed)
        return True
