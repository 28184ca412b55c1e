"""Volumes: disks that outlive sandboxes."""

from collections.abc import AsyncGenerator
from typing import NotRequired, TypedDict

from fireyard.client.transport import Call, Transport, segment
from fireyard.model.volumes import VolumeInfo

_PATH = "/v1/volumes"


class MountOptions(TypedDict):
    """A volume to mount in a new sandbox. A volume has one writer or any number of readers."""

    name: str
    """The volume's name or id. Required."""
    path: str
    """The absolute path to mount the volume at. Required."""
    read_only: NotRequired[bool]
    """The default is False."""


class AsyncVolumes:
    """The project's volumes: disks that outlive sandboxes. Use `Client.volumes`.

    Mount a volume with `Sandbox.create(volumes=...)`. A method takes an existing volume's name or
    id, and raises `NotFoundError` if there is no such volume.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def create(self, name: str, *, size_mib: int | None = None) -> VolumeInfo:
        """Create an empty volume. The default size is 1024 MiB.

        Raises `ConflictError` if the name is taken.
        """
        body = {"name": name} | ({} if size_mib is None else {"size_mib": size_mib})
        return await self._transport.fetch(VolumeInfo, Call("POST", _PATH, json=body))

    async def clone(self, original: str, name: str) -> VolumeInfo:
        """Create the volume `name` with the contents of `original`, as of its last save.

        Raises `ConflictError` if the name is taken.
        """
        call = Call("POST", _PATH, json={"name": name, "clone_of": original})
        return await self._transport.fetch(VolumeInfo, call)

    def list(self) -> AsyncGenerator[VolumeInfo, None]:
        """Yield the project's volumes."""
        return self._transport.each(VolumeInfo, _PATH)

    async def get(self, name: str) -> VolumeInfo:
        """Return a volume's size, its last save, and the sandboxes that have it mounted."""
        return await self._transport.fetch(VolumeInfo, Call("GET", f"{_PATH}/{segment(name)}"))

    async def save(self, name: str) -> VolumeInfo:
        """Save everything written to the volume so far. The sandbox that writes it keeps running.

        Raises `UnavailableError` (`storage_failed`) if the sandbox cannot flush its disks.
        """
        call = Call("POST", f"{_PATH}/{segment(name)}/save")
        return await self._transport.fetch(VolumeInfo, call)

    async def delete(self, name: str) -> None:
        """Delete a volume and its data permanently.

        Raises `ConflictError` (`volume_in_use`) if a sandbox has the volume mounted.
        """
        await self._transport.send(Call("DELETE", f"{_PATH}/{segment(name)}"))
