from collections.abc import AsyncGenerator
from typing import NotRequired, TypedDict

from fireyard.client.transport import Call, Transport, segment
from fireyard.model.volumes import VolumeInfo

_PATH = "/v1/volumes"


class MountOptions(TypedDict):
    name: str
    path: str
    read_only: NotRequired[bool]


class AsyncVolumes:
    """The project's disks that outlive sandboxes. Each is known by its name or its id."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def create(self, name: str, *, size_mib: int | None = None) -> VolumeInfo:
        body = {"name": name} | ({} if size_mib is None else {"size_mib": size_mib})
        return await self._transport.fetch(VolumeInfo, Call("POST", _PATH, json=body))

    async def clone(self, original: str, name: str) -> VolumeInfo:
        """A new volume with what the original held when it was last saved."""
        call = Call("POST", _PATH, json={"name": name, "clone_of": original})
        return await self._transport.fetch(VolumeInfo, call)

    def list(self) -> AsyncGenerator[VolumeInfo, None]:
        return self._transport.each(VolumeInfo, _PATH)

    async def get(self, name: str) -> VolumeInfo:
        return await self._transport.fetch(VolumeInfo, Call("GET", f"{_PATH}/{segment(name)}"))

    async def save(self, name: str) -> VolumeInfo:
        """Make all that its writer has written durable. The writer carries on."""
        call = Call("POST", f"{_PATH}/{segment(name)}/save")
        return await self._transport.fetch(VolumeInfo, call)

    async def delete(self, name: str) -> None:
        await self._transport.send(Call("DELETE", f"{_PATH}/{segment(name)}"))
