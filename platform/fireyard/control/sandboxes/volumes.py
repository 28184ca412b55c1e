"""Making, finding, saving and deleting volumes."""

from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.steps.volume_saves import require_no_loss
from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, NotFoundError
from fireyard.model.fields import fingerprint
from fireyard.model.ids import derived_id, new_id
from fireyard.model.volumes import CreateVolume, MountedVolume, MountVolume
from fireyard.store.database import Database
from fireyard.store.leadership import require_no_replica_older_than
from fireyard.store.lifecycle import sandboxes
from fireyard.store.storage import snapshots, stored_objects, volumes
from fireyard.store.storage.volumes import VolumeRow
from fireyard.store.tenancy.keys import Caller

_KNOWN_SINCE_SCHEMA = 5


class Volumes:
    def __init__(self, database: Database, operations: Executor) -> None:
        self._database = database
        self._operations = operations

    async def create(
        self, caller: Caller, request: CreateVolume, idempotency_key: str | None
    ) -> VolumeRow:
        database = self._database
        await require_no_replica_older_than(database, _KNOWN_SINCE_SCHEMA, "volumes")
        await snapshots.require_quota(database, caller.organisation_id)
        volume_id = derived_id(caller.project_id, fingerprint(request), idempotency_key or new_id())
        like = await self.find(caller, request.clone_of, "clone_of") if request.clone_of else None
        size_mib = like.size_mib if like else request.size_mib
        await volumes.add(
            database, caller, volume_id, request.name, size_mib, like.id if like else None
        )
        found = await volumes.find(database, caller.project_id, request.name)
        if found and found.id == volume_id:
            return found
        if found:
            detail = f"The project already has a volume named {request.name!r}."
            raise ConflictError(Code.ALREADY_EXISTS, detail, "name")
        if like:
            await self.find(caller, like.id, "clone_of")
        detail = f"The project has {limits.VOLUMES_PER_PROJECT} volumes, the limit. Delete one."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail)

    async def find(self, caller: Caller, id_or_name: str, field: str | None = None) -> VolumeRow:
        if found := await volumes.find(self._database, caller.project_id, id_or_name):
            return found
        raise NotFoundError(Code.VOLUME_NOT_FOUND, f"There is no volume {id_or_name!r}.", field)

    async def describe_mounts(
        self, caller: Caller, asked: list[MountVolume]
    ) -> list[MountedVolume]:
        found = [await self.find(caller, mount.name, "volumes") for mount in asked]
        if len({volume.id for volume in found}) < len(found):
            detail = "volumes: a sandbox can have each volume at only one path."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "volumes")
        return [
            MountedVolume(**vars(volume), path=mount.path, read_only=mount.read_only)
            for volume, mount in zip(found, asked, strict=True)
        ]

    async def save(self, caller: Caller, volume: VolumeRow) -> VolumeRow:
        """Save all that the volume's writer has written. With no writer, that is already done."""
        writer = volume.writer and await sandboxes.find(self._database, volume.writer)
        if writer and writer.operation == "delete":
            await self._operations.see_through(writer)
        elif writer:
            await self._operations.save(writer)
        if writer and (latest := await sandboxes.find(self._database, writer.id)):
            require_no_loss(latest)
        return await self.find(caller, volume.id)

    async def delete(self, caller: Caller, volume: VolumeRow) -> None:
        if not await volumes.delete(self._database, volume.id):
            user = volume.writer or next(iter(volume.readers), "that was just made")
            detail = f"Sandbox {user} has volume {volume.name}. Delete that sandbox first."
            raise ConflictError(Code.VOLUME_IN_USE, detail)
        await stored_objects.note_disuse(self._database, caller.organisation_id)
