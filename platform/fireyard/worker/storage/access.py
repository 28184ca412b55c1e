"""Asking control for access to the object store. A worker has no credentials of its own."""

from http import HTTPStatus

import aiohttp

from fireyard.model.storage import (
    STORAGE_PATH,
    BeginSave,
    CommitSave,
    Kind,
    Link,
    Located,
    PackLinks,
    ReadPacks,
    SavePlan,
    StorageRequest,
    WritePack,
    sha256_in,
)
from fireyard.serving.retry import retry
from fireyard.worker.control_plane.client import ControlClient

_OUTAGE_SECONDS = 5


class ObjectAccess:
    """The requests about one object. A denial is a `PermissionError`, any failure an `OSError`."""

    def __init__(self, control: ControlClient, host: str, kind: Kind, object_id: str) -> None:
        self._control = control
        self._about = StorageRequest(host=host, kind=kind, object_id=object_id)

    async def locate(self) -> Located:
        """Return a link to the object's manifest, or to the whole object."""
        return Located.model_validate_json(await self._post("locate", self._about))

    async def links_to_read(self, keys: list[str]) -> dict[str, Link]:
        """Return a link to each of these packs."""
        reply = await self._post("read", ReadPacks(**vars(self._about), keys=keys))
        return {link.key: link for link in PackLinks.model_validate_json(reply).links}

    async def begin(
        self, parent_id: str | None, is_thorough: bool, on_behalf_of: str | None
    ) -> SavePlan:
        """Begin to save the object, or choose another parent for a save that has begun."""
        request = BeginSave(
            **vars(self._about),
            parent_id=parent_id,
            is_thorough=is_thorough,
            on_behalf_of=on_behalf_of,
        )
        return SavePlan.model_validate_json(await self._post("begin", request))

    async def link_to_write(self, key: str, size: int) -> Link:
        """Return a link that accepts this pack."""
        request = WritePack(**vars(self._about), sha256=sha256_in(key), bytes=size)
        return Link.model_validate_json(await self._post("write", request))

    async def commit(self, manifest: str) -> None:
        """Record that the manifest, and every pack that it needs, has been written."""
        await self._post("commit", CommitSave(**vars(self._about), manifest=manifest))

    async def _post(self, action: str, request: StorageRequest) -> bytes:
        try:
            return await retry(
                lambda: self._control.post(f"{STORAGE_PATH}/{action}", request),
                when=_is_outage,
                timeout=_OUTAGE_SECONDS,
                max_interval=1,
            )
        except aiohttp.ClientResponseError as error:
            kind = PermissionError if error.status == HTTPStatus.FORBIDDEN else OSError
            raise kind(error.message) from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise OSError(f"Control did not grant access to it: {error!r}") from error


def _is_outage(error: Exception) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return isinstance(error, aiohttp.ClientError)
