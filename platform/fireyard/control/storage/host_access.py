"""Answering workers, which reach the object store only through the links that control signs.

Control grants a host the objects of an operation before it asks the host to carry the operation
out. A link to read leads to one pack. A link to write accepts only one exact content, under the
prefix of one unfinished save, so no link can alter what is already stored.
"""

from dataclasses import dataclass

from fireyard.control.storage.bucket import Bucket
from fireyard.control.storage.saves import Saves
from fireyard.model.errors import Code, ForbiddenError
from fireyard.model.storage import (
    BeginSave,
    CommitSave,
    Link,
    Located,
    PackLinks,
    ReadPacks,
    SavePlan,
    StorageRequest,
    WritePack,
    own_key,
    pack_key,
)
from fireyard.store.database import Database
from fireyard.store.storage import grants, packs, stored_objects
from fireyard.store.storage.stored_objects import StoredObject


@dataclass(frozen=True)
class HostAccess:
    """Checks each request against the host's grants. The host is already authenticated."""

    database: Database
    bucket: Bucket
    saves: Saves

    async def locate(self, request: StorageRequest) -> Located:
        """Return a link to the object's manifest, or else to the whole object."""
        await self._require_grant(request.host, request.object_id)
        stored = await stored_objects.find(self.database, request.object_id)
        manifest = stored.manifest if stored and stored.kind == request.kind else None
        key = manifest or own_key(request.kind, request.object_id)
        link = await self.bucket.sign(lambda objects: objects.link_to_read(key))
        return Located(link=link, is_manifest=manifest is not None)

    async def read(self, request: ReadPacks) -> PackLinks:
        """Return links to packs of the object."""
        await self._require_grant(request.host, request.object_id)
        keys = await packs.list_keys_among(self.database, request.object_id, request.keys)
        if set(keys) != set(request.keys):
            raise _denied(request.host, request.object_id)
        links = await self.bucket.sign(lambda objects: list(map(objects.link_to_read, keys)))
        return PackLinks(links=links)

    async def begin(self, request: BeginSave) -> SavePlan:
        """Begin to save an object. A parent that the host has never had is ignored."""
        if request.on_behalf_of:
            await self._admit_ancestor(request, request.on_behalf_of)
        stored = await self._find_writable(request)
        parent_id = request.parent_id if await self._may_inherit(request, stored) else None
        return await self.saves.begin(stored, parent_id, request.is_thorough)

    async def write(self, request: WritePack) -> Link:
        """Return a link through which the host can add one pack to its unfinished save."""
        await self._require_grant(request.host, request.object_id, to_write=True)
        if not (prefix := await packs.continue_save(self.database, request.object_id)):
            raise _denied(request.host, request.object_id)
        key = pack_key(prefix, request.sha256)
        return await self.bucket.sign(
            lambda objects: objects.link_to_write(key, request.sha256, request.bytes)
        )

    async def commit(self, request: CommitSave) -> None:
        """Finish a save."""
        await self.saves.commit(await self._find_writable(request), request.manifest)

    async def _admit_ancestor(self, request: BeginSave, descendant_id: str) -> None:
        """Let a host store the boot snapshot, or the fork's snapshot, that a save descends from."""
        host, ancestor_id = request.host, request.object_id
        await self._require_grant(host, descendant_id, to_write=True)
        descendant = await stored_objects.find(self.database, descendant_id)
        if not (
            descendant
            and request.kind in ("base", "snapshot", "volume")
            and await stored_objects.may_be_ancestor(self.database, ancestor_id)
        ):
            raise _denied(host, ancestor_id)
        owner = descendant.organisation_id
        is_new = await stored_objects.add_ancestor(self.database, request.kind, owner, ancestor_id)
        earlier = await grants.use(self.database, host, ancestor_id)
        if is_new or (earlier and earlier.may_write):
            await grants.give(self.database, host, [ancestor_id], may_write=True)

    async def _may_inherit(self, request: BeginSave, child: StoredObject) -> bool:
        if not (request.parent_id and request.parent_id != child.id):
            return False
        parent = await stored_objects.find(self.database, request.parent_id)
        if parent is None or not await grants.use(self.database, request.host, parent.id):
            return False
        # Only a template, and its boot snapshots, can be shared between organisations.
        return parent.organisation_id == child.organisation_id or parent.kind in ("disk", "base")

    async def _find_writable(self, request: StorageRequest) -> StoredObject:
        await self._require_grant(request.host, request.object_id, to_write=True)
        stored = await stored_objects.find(self.database, request.object_id)
        if stored is None or stored.kind != request.kind:
            raise _denied(request.host, request.object_id)
        return stored

    async def _require_grant(self, host: str, object_id: str, to_write: bool = False) -> None:
        grant = await grants.use(self.database, host, object_id)
        if grant is None or grant.has_expired or (to_write and not grant.may_write):
            raise _denied(host, object_id)


def _denied(host: str, object_id: str) -> ForbiddenError:
    detail = f"Host {host} has no operation in progress that needs this access to {object_id}."
    return ForbiddenError(Code.FORBIDDEN, detail)
