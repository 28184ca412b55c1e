from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import datetime
from typing import TypedDict, Unpack

from fireyard.client.transport import Call, Transport, segment
from fireyard.model.fleet import FleetStatus, RollInfo, Switch
from fireyard.model.hosts import HostInfo
from fireyard.model.pools import PoolInfo
from fireyard.model.rotation import KeyStatus, PlatformKey, RotationStep


class PoolOptions(TypedDict, total=False):
    template: str
    checkpoint: str | None
    vcpus: int | None
    memory_mib: int | None
    disk_mib: int | None
    min_size: int
    max_size: int
    schedules: Sequence[Mapping[str, object]]
    """Such as {"days": ["mon"], "start": "08:00", "end": "18:00", "min_size": 50}."""


class AsyncPools:
    """VMs that are started before anyone asks for them. For operators."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def set(self, name: str, **options: Unpack[PoolOptions]) -> PoolInfo:
        """Make a pool, or replace all its settings."""
        call = Call("PUT", f"/v1/pools/{segment(name)}", json=options)
        return await self._transport.fetch(PoolInfo, call)

    def list(self) -> AsyncGenerator[PoolInfo, None]:
        return self._transport.each(PoolInfo, "/v1/pools")

    async def get(self, name: str) -> PoolInfo:
        return await self._transport.fetch(PoolInfo, Call("GET", f"/v1/pools/{segment(name)}"))

    async def delete(self, name: str) -> None:
        await self._transport.send(Call("DELETE", f"/v1/pools/{segment(name)}"))


class AsyncFleet:
    """The hosts and their autoscaler. For operators. No call waits for what it begins."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def status(self) -> FleetStatus:
        return await self._transport.fetch(FleetStatus, Call("GET", "/v1/fleet"))

    async def set_floor(self, hosts: int, *, until: datetime) -> FleetStatus:
        """Keep at least this many hosts. A time with no zone is this machine's."""
        return await self._scale(floor={"hosts": hosts, "until": until.astimezone().isoformat()})

    async def remove_floor(self) -> FleetStatus:
        return await self._scale(floor=None)

    async def switch(
        self, *, growing: Switch | None = None, retiring: Switch | None = None
    ) -> FleetStatus:
        return await self._scale(growing=growing, retiring=retiring)

    async def host(self, name: str) -> HostInfo:
        return await self._transport.fetch(HostInfo, Call("GET", f"/v1/hosts/{segment(name)}"))

    async def cordon(self, host: str) -> HostInfo:
        return await self._steer(host, "cordon")

    async def uncordon(self, host: str) -> HostInfo:
        return await self._steer(host, "uncordon")

    async def drain(self, host: str, *, retire: bool = False) -> HostInfo:
        """Move its sandboxes to other hosts. With `retire`, it is then terminated."""
        return await self._steer(host, "drain", {"retire": retire})

    async def roll(self, *, batch: int = 1) -> RollInfo:
        """Replace every host, new before old."""
        call = Call("POST", "/v1/fleet/roll", json={"batch": batch}, is_repeatable=False)
        return await self._transport.fetch(RollInfo, call)

    async def pause_roll(self) -> RollInfo:
        return await self._change_roll(state="paused")

    async def resume_roll(
        self, *, batch: int | None = None, may_strand: bool | None = None
    ) -> RollInfo:
        """Go on with one that is paused, or try again one that has failed."""
        return await self._change_roll(state="running", batch=batch, may_strand=may_strand)

    async def cancel_roll(self) -> RollInfo:
        return await self._change_roll(state="cancelled")

    async def keys(self) -> KeyStatus:
        """The platform's own secrets, by fingerprint, and who has yet to take them up."""
        return await self._transport.fetch(KeyStatus, Call("GET", "/v1/fleet/keys"))

    async def rotate(self, key: PlatformKey, *, step: RotationStep | None = None) -> KeyStatus:
        """Replace one of them. Only `guest-authority` has steps."""
        path = f"/v1/fleet/keys/{segment(key)}/rotate"
        call = Call("POST", path, json={"step": step}, is_repeatable=False)
        return await self._transport.fetch(KeyStatus, call)

    async def _scale(self, **changes: object) -> FleetStatus:
        return await self._transport.fetch(FleetStatus, Call("PATCH", "/v1/fleet", json=changes))

    async def _steer(
        self, host: str, action: str, body: Mapping[str, object] | None = None
    ) -> HostInfo:
        call = Call("POST", f"/v1/hosts/{segment(host)}/{action}", json=body)
        return await self._transport.fetch(HostInfo, call)

    async def _change_roll(self, **changes: object) -> RollInfo:
        return await self._transport.fetch(RollInfo, Call("PATCH", "/v1/fleet/roll", json=changes))
