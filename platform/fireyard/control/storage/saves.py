"""Beginning and committing the save of one object. The caller has already checked access."""

from dataclasses import dataclass

from fireyard.control.storage.bucket import Bucket
from fireyard.control.storage.damage import find_damaged
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.ids import new_id
from fireyard.model.storage import SavePlan, new_packs_prefix
from fireyard.objects import ObjectStore
from fireyard.packs.errors import DamagedError
from fireyard.packs.manifest import list_pack_keys
from fireyard.store.database import Database
from fireyard.store.storage import packs, stored_objects
from fireyard.store.storage.stored_objects import StoredObject


@dataclass(frozen=True)
class Saves:
    """Keeps the database ahead of the object store, so that a crash at any step leaks nothing."""

    database: Database
    bucket: Bucket

    async def begin(
        self, stored: StoredObject, parent_id: str | None, is_thorough: bool
    ) -> SavePlan:
        """Open a prefix for the object's new packs, unless the object is stored and intact."""
        if stored.manifest:
            await stored_objects.prolong(self.database, stored.id)
            plan = await self._plan_from(stored, is_thorough)
            if not plan.damaged:
                return SavePlan(prefix=None)
            prefix = await self._open_prefix(stored, None)
            return plan.model_copy(update={"prefix": prefix, "is_repair": True})
        prefix = await self._open_prefix(stored, parent_id)
        plan = SavePlan(prefix=None)
        # Read the parent only now that it cannot be removed.
        if parent_id and (parent := await stored_objects.find(self.database, parent_id)):
            await stored_objects.prolong(self.database, parent.id)
            plan = await self._plan_from(parent, is_thorough)
        was_open = prefix == stored.prefix
        uploaded = await self.bucket.call(lambda objects: objects.list(prefix)) if was_open else {}
        return plan.model_copy(update={"prefix": prefix, "uploaded": list(uploaded)})

    async def commit(self, stored: StoredObject, manifest: str) -> None:
        """Record the object as stored, after checking that its manifest's packs all exist."""
        if (prefix := stored.prefix) is None:
            if stored.manifest is None:
                raise _not_stored(stored, "its save has not begun")
            return
        listed = await self.bucket.call(lambda objects: objects.list(prefix))
        if manifest not in listed:
            raise _not_stored(stored, f"{manifest} is missing")
        try:
            keys = {manifest, *await self.bucket.call(lambda store: _packs_of(store, manifest))}
        except DamagedError as error:
            raise _not_stored(stored, f"its manifest is unusable: {error.cause}") from error
        source = stored.id if stored.manifest else stored.parent_id
        inherited = await packs.list_of(self.database, source)
        if (
            lacking := keys
            - listed.keys()
            - {pack.key for pack in inherited if not pack.is_damaged}
        ):
            raise _not_stored(stored, f"{min(lacking)} is missing or damaged")
        is_paid_by_nobody = stored.kind == "base" or (stored.kind == "disk" and stored.is_free)
        async with self.database.transaction() as transaction:
            await stored_objects.lock_organisation(transaction, stored.organisation_id)
            if not await packs.close_prefix(transaction, stored):
                raise _not_stored(stored, "its save was ended by another request")
            await packs.add(
                transaction, listed, None if is_paid_by_nobody else stored.organisation_id
            )
            await packs.set_manifest(transaction, stored, manifest, keys)

    async def _open_prefix(self, stored: StoredObject, parent_id: str | None) -> str:
        new_prefix = new_packs_prefix(new_id())
        if prefix := await packs.begin_save(self.database, stored.id, parent_id, new_prefix):
            return prefix
        raise _not_stored(stored, "it has just been removed")

    async def _plan_from(self, parent: StoredObject, is_thorough: bool) -> SavePlan:
        if (manifest := parent.manifest) is None:
            return SavePlan(prefix=None)
        # After a restore of the database, an unused object may be one that was already collected.
        is_thorough |= parent.is_unused
        damaged = await find_damaged(self.database, self.bucket, parent.id, is_thorough)
        if manifest in damaged:
            return SavePlan(prefix=None, damaged=damaged)
        link = await self.bucket.sign(lambda objects: objects.link_to_read(manifest))
        return SavePlan(prefix=None, parent=link, damaged=damaged)


def _packs_of(objects: ObjectStore, manifest: str) -> list[str]:
    with objects.open(manifest) as content:
        return list_pack_keys(manifest, content.read())


def _not_stored(stored: StoredObject, cause: str) -> UnavailableError:
    detail = f"The {stored.kind} {stored.id} was not stored, because {cause}. Try again."
    return UnavailableError(Code.STORAGE_FAILED, detail)
