"""What a host that joins during a roll must show before it takes sandboxes.

It must run a new sandbox. The first of its kind must also restore a snapshot from each older
kind, with a process alive in it, because Firecracker promises nothing across host kernels.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fireyard.control.fleet.unrestorable import WITNESS
from fireyard.control.guest import commands
from fireyard.control.scheduling.rank import no_capacity_error, room_for
from fireyard.control.wiring import Services
from fireyard.model.commands import RunCommand
from fireyard.model.errors import Code, FireyardError
from fireyard.model.hosts import SnapshotCompatibility
from fireyard.model.network import NetworkPolicy
from fireyard.model.sandboxes import CreateSandbox
from fireyard.model.snapshots import SnapshotTraits
from fireyard.store.fleet import host_status
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle.inserts import NewSandbox, SandboxSource
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import checkpoints, snapshots
from fireyard.store.storage.checkpoints import CheckpointRow
from fireyard.store.tenancy import organisations

_REQUEST = CreateSandbox(metadata={"fireyard": "roll-trial"}, lifetime=1800)
_COMMAND_SECONDS = 60
_SMOKE = "echo written >~/trial && sync && grep -q written ~/trial"
_BEGIN_WITNESS = """
    head -c 8M /dev/urandom | tee /dev/shm/in-memory >~/on-disk
    sha256sum /dev/shm/in-memory ~/on-disk >~/sums
    while :; do echo >>/dev/shm/ticks; sleep 0.1; done
"""
_AWAIT_TICK = """
    ticks() { cat /dev/shm/ticks 2>/dev/null | wc -l; }
    before=$(ticks); until [ "$(ticks)" -gt "$before" ]; do sleep 0.1; done
    sha256sum --check --quiet ~/sums
"""
# These say nothing of the host that is on trial.
_PASSING = (
    *(Code.NO_CAPACITY, Code.QUOTA_EXCEEDED, Code.TOO_MANY_STREAMS, Code.STORAGE_FAILED),
    *(Code.HOST_UNREACHABLE, Code.DATABASE_UNAVAILABLE, Code.GATEWAY_UNREACHABLE),
    *(Code.SANDBOX_NOT_FOUND, Code.SANDBOX_DELETED, Code.CHECKPOINT_NOT_FOUND),
)


class TrialFailedError(Exception):
    pass


class Trial:
    """Its steps raise `FireyardError` if the trial should only be tried again later."""

    def __init__(self, services: Services, host: HostRow) -> None:
        self._services = services
        self._host = host

    async def smoke(self) -> None:
        origin = await self._services.origins.of_template(_REQUEST)
        async with self._judged("run a new sandbox"), self._sandbox(self._host, origin) as sandbox:
            await self._run(sandbox, _SMOKE)

    async def prove(self, old_hosts: list[HostRow]) -> None:
        """Against each kind of old host, and each older kind whose snapshots those can load."""
        database = self._services.database
        dependants = await snapshots.count_dependants(database, WITNESS)
        kinds_in_use = {_kind_of(group.traits) for group in dependants}
        kinds_in_use |= {_kind_of(host.loads) for host in await self._services.list_hosts()}
        for witness in await checkpoints.list_for_platform(database, WITNESS):
            if _kind_of(witness.traits) not in kinds_in_use:
                await checkpoints.delete(database, witness.id)
            elif any(host.can_load(witness.traits) for host in old_hosts):
                await self._restore(witness)
            else:  # Its kind has no host to lose, and may gain one.
                with suppress(TrialFailedError):
                    await self._restore(witness)
        for old in old_hosts:
            if not await self._is_proven(old.loads.host_kernel, old.loads.cpu_model):
                witness = await self._make_witness([h for h in old_hosts if h.loads == old.loads])
                await self._restore(witness)
                # Another kind's is kept, as no host of that kind will be left for the next roll.
                if old.loads.host_kernel == self._host.loads.host_kernel:
                    await checkpoints.delete(database, witness.id)

    async def _is_proven(self, kernel: str, cpu_model: str) -> bool:
        loads = self._host.loads
        return cpu_model == loads.cpu_model and await host_status.is_proven_in_this_roll(
            self._services.database, kernel, loads
        )

    async def _restore(self, witness: CheckpointRow) -> None:
        traits = witness.traits
        if await self._is_proven(traits.host_kernel, traits.cpu_model):
            return
        task = f"restore a snapshot from {traits}"
        if not self._host.model_copy(update={"proven_kernels": [traits.host_kernel]}).can_load(
            traits
        ):
            raise TrialFailedError(
                f"Host {self._host.name} cannot {task}: it has another CPU, or lacks that VMM."
            )
        async with self._judged(task), self._sandbox(self._host, witness.origin) as sandbox:
            await self._run(sandbox, _AWAIT_TICK)
        await host_status.record_proof(
            self._services.database, traits.host_kernel, self._host.loads
        )

    async def _make_witness(self, alike: list[HostRow]) -> CheckpointRow:
        origin = await self._services.origins.of_template(_REQUEST)
        usable = [old for old in alike if old.is_ready and old.pressure == "none"]
        roomiest = max(usable, key=lambda old: room_for(old, origin.size), default=None)
        if roomiest is None:
            raise no_capacity_error("No old host is ready to make a snapshot.")
        async with self._sandbox(roomiest, origin) as sandbox:
            guest = await self._services.reach_guest(sandbox)
            await commands.start(guest, RunCommand(command=_BEGIN_WITNESS), {}, None)
            await self._run(sandbox, _AWAIT_TICK)
            return await self._services.checkpoints.create(guest.sandbox, WITNESS, None)

    @asynccontextmanager
    async def _judged(self, task: str) -> AsyncIterator[None]:
        try:
            yield
        except FireyardError as error:
            if error.code in _PASSING:
                raise
            raise TrialFailedError(f"Host {self._host.name} failed to {task}. {error}") from error

    @asynccontextmanager
    async def _sandbox(self, host: HostRow, origin: SandboxSource) -> AsyncIterator[SandboxRow]:
        """It is the operator's. Its lifetime ends it, should this replica die first."""
        owners = await organisations.find_operator_ids(self._services.database)
        new = NewSandbox(*owners, _REQUEST, origin, NetworkPolicy(), None, fingerprint="")
        sandbox = await self._services.lifecycle.create_on(new, host)
        assert sandbox is not None, "it has no idempotency key"
        try:
            yield sandbox
        finally:
            await self._services.lifecycle.delete(sandbox)

    async def _run(self, sandbox: SandboxRow, script: str) -> None:
        async def never() -> bool:
            return False

        async def always_allowed() -> None:
            pass

        guest = await self._services.reach_guest(sandbox)
        async with self._services.streams.lease(guest, always_allowed) as stream:
            request = RunCommand(command=script, timeout=_COMMAND_SECONDS)
            command = await commands.start(guest, request, {}, None, stream)
            result = await commands.collect(stream, command.id, has_client_left=never)
        if result.exit_code != 0:
            said = result.stderr.strip()[:200]
            raise FireyardError(Code.GUEST_ERROR, f"A check exited with {result.exit_code}. {said}")


def _kind_of(traits: SnapshotTraits | SnapshotCompatibility) -> tuple[str, str]:
    return traits.cpu_model, traits.host_kernel
