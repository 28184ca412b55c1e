"""The checks that a host must pass when it joins during a roll (status `on_trial`).

The host must run a new sandbox. The first host with a given CPU and kernel must also restore a
snapshot, with a live process in it, from each older CPU and kernel. Firecracker does not guarantee
that snapshots load across host kernels.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from fireyard.control.fleet.unrestorable import CANARY_CHECKPOINT
from fireyard.control.guest import commands
from fireyard.control.guest.access import GuestAccess
from fireyard.control.guest.streams import Streams
from fireyard.control.sandboxes.checkpoint import Checkpoints
from fireyard.control.sandboxes.create import Creator
from fireyard.control.sandboxes.delete import Deleter
from fireyard.control.sandboxes.sources import source_from_template
from fireyard.control.scheduling.rank import no_capacity_error, room_for
from fireyard.control.scheduling.scheduler import HOST_DECLINED, Scheduler
from fireyard.model.commands import RunCommand
from fireyard.model.errors import Code, FireyardError
from fireyard.model.hosts import SnapshotCompatibility
from fireyard.model.network import NetworkPolicy
from fireyard.model.sandboxes import CreateSandbox
from fireyard.model.snapshots import SnapshotTraits
from fireyard.store.database import Database
from fireyard.store.fleet import host_status
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle.inserts import NewSandbox, SandboxSource
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import checkpoints, snapshots
from fireyard.store.storage.checkpoints import CheckpointRow
from fireyard.store.tenancy import organisations

log = logging.getLogger(__name__)

_REQUEST = CreateSandbox(metadata={"fireyard": "roll-trial"}, lifetime=1800)
_COMMAND_SECONDS = 60
_SMOKE = "echo written >~/trial && sync && grep -q written ~/trial"
_START_TICKING = """
    head -c 8M /dev/urandom | tee /dev/shm/in-memory >~/on-disk
    sha256sum /dev/shm/in-memory ~/on-disk >~/sums
    while :; do echo >>/dev/shm/ticks; sleep 0.1; done
"""
_AWAIT_TICK = """
    ticks() { cat /dev/shm/ticks 2>/dev/null | wc -l; }
    before=$(ticks); until [ "$(ticks)" -gt "$before" ]; do sleep 0.1; done
    sha256sum --check --quiet ~/sums
"""
# These errors are not the new host's fault, so the checks are retried later.
_TRANSIENT = (
    *(*HOST_DECLINED, Code.QUOTA_EXCEEDED, Code.TOO_MANY_STREAMS, Code.STORAGE_FAILED),
    *(Code.HOST_UNREACHABLE, Code.DATABASE_UNAVAILABLE, Code.GATEWAY_UNREACHABLE),
    *(Code.SANDBOX_NOT_FOUND, Code.SANDBOX_DELETED, Code.CHECKPOINT_NOT_FOUND),
)


class CanaryFailedError(Exception):
    """The host failed a check, and must not take sandboxes."""


@dataclass(frozen=True)
class Canary:
    """Checks new hosts. A `FireyardError` from a check means that it should be retried later."""

    database: Database
    scheduler: Scheduler
    creator: Creator
    deleter: Deleter
    checkpoints: Checkpoints
    guests: GuestAccess
    streams: Streams

    async def check_new_sandbox(self, host: HostRow) -> None:
        """Check that the host can run a new sandbox."""
        source = await source_from_template(self.database, _REQUEST)
        async with _blaming(host, "run a new sandbox"), self._sandbox(host, source) as sandbox:
            await self._run(sandbox, _SMOKE)

    async def check_old_snapshots(self, host: HostRow, old_hosts: list[HostRow]) -> None:
        """Check that the host can restore every kind of snapshot that the old hosts can."""
        dependants = await snapshots.count_dependants(self.database, CANARY_CHECKPOINT)
        kinds_in_use = {_kind_of(group.traits) for group in dependants}
        kinds_in_use |= {_kind_of(other.loads) for other in await self.scheduler.list_hosts()}
        for checkpoint in await checkpoints.list_for_platform(self.database, CANARY_CHECKPOINT):
            if _kind_of(checkpoint.traits) not in kinds_in_use:
                await checkpoints.delete(self.database, checkpoint.id)
            elif any(old.can_load(checkpoint.traits) for old in old_hosts):
                await self._restore(host, checkpoint)
            else:  # No old host loads this kind, so a failure loses nothing.
                with suppress(CanaryFailedError):
                    await self._restore(host, checkpoint)
        for old in old_hosts:
            if not await self._is_proven(host, old.loads.host_kernel, old.loads.cpu_model):
                alike = [other for other in old_hosts if other.loads == old.loads]
                checkpoint = await self._make_checkpoint(alike)
                await self._restore(host, checkpoint)
                # A checkpoint from an older kernel is kept: the next roll could not make another.
                if old.loads.host_kernel == host.loads.host_kernel:
                    await checkpoints.delete(self.database, checkpoint.id)

    async def has_checkpoint_from(self, host: HostRow) -> bool:
        """Return whether a checkpoint is kept with which a later host can prove itself."""
        kept = await checkpoints.list_for_platform(self.database, CANARY_CHECKPOINT)
        return any(
            _kind_of(checkpoint.traits) == _kind_of(host.loads) and host.can_load(checkpoint.traits)
            for checkpoint in kept
        )

    async def keep_checkpoint_from(self, host: HostRow) -> None:
        """Make that checkpoint now, because the next host may join when no old host is left."""
        try:
            await self._make_checkpoint([host])
        except FireyardError as error:
            log.warning("host %s stays until it makes a checkpoint: %r", host.name, error.detail)

    async def _is_proven(self, host: HostRow, kernel: str, cpu_model: str) -> bool:
        return cpu_model == host.loads.cpu_model and await host_status.is_proven_in_this_roll(
            self.database, kernel, host.loads
        )

    async def _restore(self, host: HostRow, checkpoint: CheckpointRow) -> None:
        traits = checkpoint.traits
        if await self._is_proven(host, traits.host_kernel, traits.cpu_model):
            return
        task = f"restore a snapshot from {traits}"
        if not host.model_copy(update={"proven_kernels": [traits.host_kernel]}).can_load(traits):
            raise CanaryFailedError(
                f"Host {host.name} cannot {task}: it has another CPU, or lacks that VMM."
            )
        async with _blaming(host, task), self._sandbox(host, checkpoint.source) as sandbox:
            await self._run(sandbox, _AWAIT_TICK)
        await host_status.record_proof(self.database, traits.host_kernel, host.loads)

    async def _make_checkpoint(self, alike: list[HostRow]) -> CheckpointRow:
        source = await source_from_template(self.database, _REQUEST)
        usable = [old for old in alike if old.is_ready and old.pressure == "none"]
        emptiest = max(usable, key=lambda old: room_for(old, source.size), default=None)
        if emptiest is None:
            raise no_capacity_error("No old host is ready to make a snapshot.")
        async with self._sandbox(emptiest, source) as sandbox:
            guest = await self.guests.reach(sandbox)
            await commands.start(guest, RunCommand(command=_START_TICKING), {}, None)
            await self._run(sandbox, _AWAIT_TICK)
            return await self.checkpoints.create(guest.sandbox, CANARY_CHECKPOINT, None)

    @asynccontextmanager
    async def _sandbox(self, host: HostRow, source: SandboxSource) -> AsyncIterator[SandboxRow]:
        """Lend a sandbox of the operator's organisation. It expires if this replica dies first."""
        owners = await organisations.find_operator_ids(self.database)
        new = NewSandbox(*owners, _REQUEST, source, NetworkPolicy(), None, fingerprint="")
        sandbox = await self.creator.create_on(new, host)
        assert sandbox is not None, "the create has no idempotency key to conflict with"
        try:
            yield sandbox
        finally:
            await self.deleter.delete(sandbox)

    async def _run(self, sandbox: SandboxRow, script: str) -> None:
        async def never() -> bool:
            return False

        async def always_allowed() -> None:
            pass

        guest = await self.guests.reach(sandbox)
        async with self.streams.lease(guest, always_allowed) as stream:
            request = RunCommand(command=script, timeout=_COMMAND_SECONDS)
            command = await commands.start(guest, request, {}, None, stream)
            events = commands.follow(stream, command.id, offset=0)
            result = await commands.collect(stream, command.id, events, None, has_client_left=never)
        if result.exit_code != 0:
            stderr = result.stderr.strip()[:200]
            raise FireyardError(
                Code.GUEST_ERROR, f"A check exited with {result.exit_code}. {stderr}"
            )


@asynccontextmanager
async def _blaming(host: HostRow, task: str) -> AsyncIterator[None]:
    """Turn an error that is not transient into a failure of the host."""
    try:
        yield
    except FireyardError as error:
        if error.code in _TRANSIENT:
            raise
        raise CanaryFailedError(f"Host {host.name} failed to {task}. {error}") from error


def _kind_of(traits: SnapshotTraits | SnapshotCompatibility) -> tuple[str, str]:
    return traits.cpu_model, traits.host_kernel
