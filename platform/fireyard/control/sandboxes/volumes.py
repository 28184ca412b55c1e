"""Creating, finding, saving and deleting volumes."""

from dataclasses import dataclass

from fireyard.control.runtime.idempotency import idempotent_id
from fireyard.control.sandboxes.checks import require_no_volume_loss
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.save import save_now
from fireyard.model import limits
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, NotFoundError
from fireyard.model.fields import fingerprint
from fireyard.model.volumes import CreateVolume, MountedVolume, MountVolume
from fireyard.store.database import Database
from fireyard.store.lifecycle import sandboxes
from fireyard.store.storage import snapshots, stored_objects, volumes
from fireyard.store.storage.volumes import VolumeRow
from fireyard.store.tenancy.keys import Caller


@dataclass(frozen=True)
class Volumes:
    """Manages a project's volumes."""

    database: Database
    executor: Executor

    async def create(
        self, caller: Caller, request: CreateVolume, idempotency_key: str | None
    ) -> VolumeRow:
        """Create an empty volume, or a clone of another volume's last save."""
        database = self.database
        await snapshots.require_quota(database, caller.organisation_id)
        volume_id = idempotent_id(idempotency_key, caller.project_id, fingerprint(request))
        original = None
        if request.clone_of:
            original = await find_volume(database, caller, request.clone_of, "clone_of")
        size_mib = original.size_mib if original else request.size_mib
        await volumes.add(
            database, caller, volume_id, request.name, size_mib, original.id if original else None
        )
        found = await volumes.find(database, caller.project_id, request.name)
        if found and found.id == volume_id:
            return found
        if found:
            detail = f"The project already has a volume named {request.name!r}."
            raise ConflictError(Code.ALREADY_EXISTS, detail, "name")
        if original:  # This raises if the original was deleted meanwhile.
            await find_volume(database, caller, original.id, "clone_of")
        detail = (
            f"The project has {limits.VOLUMES_PER_PROJECT} volumes, the limit. "
            "Run `fireyard volume delete` to remove one."
        )
        raise InvalidRequestError(Code.INVALID_REQUEST, detail)

    async def save(self, caller: Caller, volume: VolumeRow) -> VolumeRow:
        """Store everything that the volume's writer has written. With no writer, do nothing."""
        writer = volume.writer and await sandboxes.find(self.database, volume.writer)
        if writer and writer.operation == "delete":
            await self.executor.await_operation(writer)
        elif writer:
            await save_now(self.database, self.executor, writer)
        if writer and (latest := await sandboxes.find(self.database, writer.id)):
            require_no_volume_loss(latest)
        return await find_volume(self.database, caller, volume.id)

    async def delete(self, caller: Caller, volume: VolumeRow) -> None:
        """Delete a volume that no sandbox has mounted."""
        if not await volumes.delete(self.database, volume.id):
            user = volume.writer or next(iter(volume.readers), None)
            who = f"Sandbox {user}" if user else "A new sandbox"
            detail = f"{who} has volume {volume.name} mounted. Delete that sandbox first."
            raise ConflictError(Code.VOLUME_IN_USE, detail)
        await stored_objects.note_disuse(self.database, caller.organisation_id)


async def find_volume(
    database: Database, caller: Caller, id_or_name: str, field: str | None = None
) -> VolumeRow:
    """Return a volume of the caller's project. An error names `field` as its cause."""
    if found := await volumes.find(database, caller.project_id, id_or_name):
        return found
    detail = f"There is no volume {id_or_name!r}. Run `fireyard volume list`."
    raise NotFoundError(Code.VOLUME_NOT_FOUND, detail, field)


async def describe_mounts(
    database: Database, caller: Caller, mounts: list[MountVolume]
) -> list[MountedVolume]:
    """Resolve the volumes that a create asks for."""
    found = [await find_volume(database, caller, mount.name, "volumes") for mount in mounts]
    if len({volume.id for volume in found}) < len(found):
        detail = "volumes: a sandbox can have each volume at only one path."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "volumes")
    return [
        MountedVolume(**vars(volume), path=mount.path, read_only=mount.read_only)
        for volume, mount in zip(found, mounts, strict=True)
    ]
