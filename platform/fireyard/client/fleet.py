"""The operator's calls: warm pools, hosts, the autoscaler and key rotation."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import datetime
from typing import TypedDict, Unpack

from fireyard.client.periods import period
from fireyard.client.transport import Call, Transport, segment
from fireyard.model.fields import Page
from fireyard.model.fleet import FleetStatus, RollInfo, Switch
from fireyard.model.host_changes import DrainPlan, RecoveredSandbox, RollPlan
from fireyard.model.hosts import HostInfo
from fireyard.model.load import DEFAULT_LOAD_SECONDS, Grouping, Ranking, Top
from fireyard.model.objectives import Objectives
from fireyard.model.pools import PoolInfo
from fireyard.model.records import Demand
from fireyard.model.rotation import KeyStatus, PlatformKey, RotationStep


class PoolOptions(TypedDict, total=False):
    """A warm pool's settings. A size that is omitted is the template's."""

    template: str
    """The template to start VMs from. The default is `base`."""
    checkpoint: str | None
    """The id or name of a checkpoint to start VMs from, instead of a template."""
    vcpus: int | None
    memory_mib: int | None
    disk_mib: int | None
    min_size: int
    """The minimum number of VMs to keep ready. The default is 1."""
    max_size: int
    """The maximum number of VMs to keep ready. The default is 1000."""
    schedules: Sequence[Mapping[str, object]]
    """Weekly windows with a higher minimum, such as `[{"days": ["mon"], "start": "08:00", "end":
    "18:00", "time_zone": "UTC", "min_size": 50}]`.
    """


class AsyncPools:
    """Warm pools: VMs that are started in advance, to make creates fast. Use `Client.pools`.

    Every method needs an operator's key, and otherwise raises `ForbiddenError`.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def set(self, name: str, **options: Unpack[PoolOptions]) -> PoolInfo:
        """Create a pool, or replace all its settings. An omitted option returns to its default."""
        call = Call("PUT", f"/v1/pools/{segment(name)}", json=options)
        return await self._transport.fetch(PoolInfo, call)

    def list(self) -> AsyncGenerator[PoolInfo, None]:
        """Yield every pool, with its target size and how many VMs are ready."""
        return self._transport.each(PoolInfo, "/v1/pools")

    async def get(self, name: str) -> PoolInfo:
        """Return one pool. Raises `NotFoundError` if there is no such pool."""
        return await self._transport.fetch(PoolInfo, Call("GET", f"/v1/pools/{segment(name)}"))

    async def delete(self, name: str) -> None:
        """Delete a pool and its unclaimed VMs. Sandboxes that came from the pool keep running.

        Raises `ConflictError` (`pool_is_declared`) if the stack file or the settings define the
        pool.
        """
        await self._transport.send(Call("DELETE", f"/v1/pools/{segment(name)}"))


class AsyncFleet:
    """The hosts and their autoscaler. Use `Client.fleet`.

    Every method needs an operator's key, and otherwise raises `ForbiddenError`. A drain, a roll or
    a rotation continues after its method returns: poll `host`, `status` or `keys` to follow it.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def status(self) -> FleetStatus:
        """Return the hosts, the pools, the free memory, the alerts and the autoscaler's state."""
        return await self._transport.fetch(FleetStatus, Call("GET", "/v1/fleet"))

    async def top(
        self,
        by: Grouping = "sandbox",
        *,
        sort: Ranking = "cpu",
        host: str | None = None,
        organisation: str | None = None,
        seconds: int = DEFAULT_LOAD_SECONDS,
        limit: int = 20,
    ) -> Top:
        """Return the hosts, tenants or sandboxes that have used the most in the last `seconds`."""
        query = {"by": by, "sort": sort, "seconds": seconds, "limit": limit}
        call = Call("GET", "/v1/fleet/top", query | {"host": host, "organisation": organisation})
        return await self._transport.fetch(Top, call)

    async def objectives(self) -> Objectives:
        """Return the service level objectives, with what is left of their error budgets."""
        return await self._transport.fetch(Objectives, Call("GET", "/v1/fleet/objectives"))

    def demand(
        self, *, since: datetime, until: datetime | None = None
    ) -> AsyncGenerator[Demand, None]:
        """Yield the number and memory of all sandboxes at each minute, oldest first."""
        return self._transport.each(Demand, "/v1/fleet/demand", **period(since, until))

    async def set_floor(self, hosts: int, *, until: datetime) -> FleetStatus:
        """Keep at least `hosts` hosts until the time `until`. A naive time is local time.

        Raises `InvalidRequestError` if `hosts` is above the host groups' maximum.
        """
        return await self._scale(floor={"hosts": hosts, "until": until.astimezone().isoformat()})

    async def remove_floor(self) -> FleetStatus:
        """Remove the minimum fleet size that `set_floor` set."""
        return await self._scale(floor=None)

    async def switch(
        self, *, growing: Switch | None = None, retiring: Switch | None = None
    ) -> FleetStatus:
        """Set the autoscaler's switches to `"on"`, `"off"` or `"dry-run"`. None keeps a switch.

        `growing` controls launching hosts. `retiring` controls draining and terminating hosts
        automatically.
        """
        return await self._scale(growing=growing, retiring=retiring)

    async def host(self, name: str) -> HostInfo:
        """Return one host. Raises `NotFoundError` if there is no such host."""
        return await self._transport.fetch(HostInfo, Call("GET", f"/v1/hosts/{segment(name)}"))

    async def cordon(self, host: str) -> HostInfo:
        """Stop placing sandboxes on a host. The sandboxes that are already there keep running."""
        return await self._act_on_host(host, "cordon")

    async def uncordon(self, host: str) -> HostInfo:
        """Put a host back in service, which also stops a drain that an operator started.

        Raises `ConflictError` (`host_is_ending`) if the host is being terminated.
        """
        return await self._act_on_host(host, "uncordon")

    async def drain(self, host: str, *, retire: bool = False) -> HostInfo:
        """Start moving a host's sandboxes to other hosts, with their processes still running.

        Afterwards the host is cordoned or, with `retire=True`, terminated.
        """
        return await self._act_on_host(host, "drain", {"retire": retire})

    async def plan_drain(self, host: str) -> DrainPlan:
        """Predict where `drain` would move each of a host's sandboxes. Nothing changes."""
        call = Call("GET", f"/v1/hosts/{segment(host)}/drain-plan")
        return await self._transport.fetch(DrainPlan, call)

    async def recover(
        self, host: str, *, from_disk: bool = False, dry_run: bool = False
    ) -> list[RecoveredSandbox]:
        """Return a fenced host's sandboxes to their last saves, and report what each has lost.

        `from_disk=True` also boots the failed sandboxes whose disks still exist. Check each
        result's `outcome`, because one failure does not stop the other recoveries.

        Raises `ConflictError` (`host_not_fenced`) if the host is silent but not fenced.
        """
        body = {"from_disk": from_disk, "dry_run": dry_run}
        call = Call("POST", f"/v1/hosts/{segment(host)}/recover", json=body)
        return (await self._transport.fetch(Page[RecoveredSandbox], call)).items

    async def plan_roll(self, *, batch: int = 1) -> RollPlan:
        """Predict which hosts `roll` would replace, and whose sandboxes would move."""
        call = Call("GET", "/v1/fleet/roll-plan", {"batch": batch})
        return await self._transport.fetch(RollPlan, call)

    async def roll(self, *, batch: int = 1) -> RollInfo:
        """Start replacing every host, `batch` hosts at a time. New hosts are launched first.

        Raises `ConflictError` (`roll_in_progress`) if an earlier roll has not ended. After an
        `UnavailableError`, check `status`: the roll may have started.
        """
        call = Call("POST", "/v1/fleet/roll", json={"batch": batch}, is_repeatable=False)
        return await self._transport.fetch(RollInfo, call)

    async def pause_roll(self) -> RollInfo:
        """Pause the current roll, so that no further batch starts."""
        return await self._change_roll(state="paused")

    async def resume_roll(
        self, *, batch: int | None = None, may_strand: bool | None = None
    ) -> RollInfo:
        """Resume a paused roll, or retry a failed roll.

        `may_strand=True` continues even if the new hosts cannot restore existing snapshots. Those
        sandboxes can then be resumed only from disk.
        """
        return await self._change_roll(state="running", batch=batch, may_strand=may_strand)

    async def cancel_roll(self) -> RollInfo:
        """End the current roll, and keep the hosts that have not been replaced."""
        return await self._change_roll(state="cancelled")

    async def keys(self) -> KeyStatus:
        """Return the fingerprints of the platform's keys and CAs, and a rotation's progress."""
        return await self._transport.fetch(KeyStatus, Call("GET", "/v1/fleet/keys"))

    async def rotate(self, key: PlatformKey, *, step: RotationStep | None = None) -> KeyStatus:
        """Rotate one of the platform's keys or CAs.

        `link-authority` is the worker CA, and `guest-authority` is the egress CA. Only the egress
        CA takes `step`: `"begin"` (the default) and later `"finish"`, or `"now"` for both at once.

        After an `UnavailableError`, check `keys`: the rotation may have happened.
        """
        path = f"/v1/fleet/keys/{segment(key)}/rotate"
        call = Call("POST", path, json={"step": step}, is_repeatable=False)
        return await self._transport.fetch(KeyStatus, call)

    async def _scale(self, **changes: object) -> FleetStatus:
        return await self._transport.fetch(FleetStatus, Call("PATCH", "/v1/fleet", json=changes))

    async def _act_on_host(
        self, host: str, action: str, body: Mapping[str, object] | None = None
    ) -> HostInfo:
        call = Call("POST", f"/v1/hosts/{segment(host)}/{action}", json=body)
        return await self._transport.fetch(HostInfo, call)

    async def _change_roll(self, **changes: object) -> RollInfo:
        return await self._transport.fetch(RollInfo, Call("PATCH", "/v1/fleet/roll", json=changes))
