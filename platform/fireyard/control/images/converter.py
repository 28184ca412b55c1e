"""Converting an image once for each project, and sharing its blocks with an earlier image."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate

from fireyard.control.images.jobs import HostJobs
from fireyard.model import limits
from fireyard.model.errors import UnavailableError
from fireyard.model.ids import derived_id, new_id
from fireyard.model.images import PullImage
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.images import build_cache, conversions
from fireyard.store.images.build_cache import Cached
from fireyard.store.storage import snapshots, stored_objects
from fireyard.store.tenancy.keys import Caller

_DEFAULT_SIZE = MachineSize(vcpus=1, memory_mib=512, disk_mib=4096)
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class ImageConverter:
    """Keeps converted images in the project's build cache, by digest."""

    database: Database
    jobs: HostJobs

    async def find(self, caller: Caller, digest: str) -> Cached | None:
        """Return the image if the project has converted it, and postpone its expiry."""
        return await build_cache.find_image(self.database, caller, _key_of(digest))

    async def convert(
        self, caller: Caller, digest: str, pull: PullImage, layers: Sequence[str] = ()
    ) -> Cached:
        """Convert the image, unless another request on any replica has done so or is doing so.

        Images that begin with the same new layers also take turns, so that the first image stores
        those layers and the others share them.
        """
        chains = list(accumulate(layers, derived_id, initial=""))[1:]
        while not (converted := await self.find(caller, digest)):
            relative = await conversions.find_relative(self.database, caller.project_id, chains)
            subject = [*chains, digest][relative.shared_layers if relative else 0]
            async with self._lease(caller, subject) as is_ours:
                if not is_ours:
                    await asyncio.sleep(_POLL_SECONDS)
                elif not await self._has_changed(caller, digest, chains, relative):
                    changes = {"relative_id": relative.disk_id if relative else None}
                    return await self._run(caller, digest, pull.model_copy(update=changes), chains)
        return converted

    async def _has_changed(
        self, caller: Caller, digest: str, chains: list[str], known: conversions.Relative | None
    ) -> bool:
        """Return whether the previous holder of the lease finished just before it was taken."""
        relative = await conversions.find_relative(self.database, caller.project_id, chains)
        return relative != known or await self.find(caller, digest) is not None

    async def _run(self, caller: Caller, digest: str, pull: PullImage, chains: list[str]) -> Cached:
        await snapshots.require_quota(self.database, caller.organisation_id)
        image = await self.jobs.import_image(caller, pull)
        disk_mib = max(_DEFAULT_SIZE.disk_mib, image.filesystem_mib + limits.MIN_DISK_MIB)
        version = TemplateVersion(
            disk_sha256=image.disk.id,
            user=image.user or "root",
            size=_DEFAULT_SIZE.model_copy(update={"disk_mib": disk_mib}),
            env=image.env or None,
            workdir=image.workdir,
            build_user=image.user,
            filesystem_mib=image.filesystem_mib,
            image_command=image.command or None,
        )
        entry = Cached(key=_key_of(digest), release=version, entrypoint=image.entrypoint)
        await stored_objects.add(self.database, "disk", caller.organisation_id, [image.disk.id])
        async with self.database.transaction() as transaction:
            await build_cache.put(transaction, caller, entry)
            await conversions.add_layers(transaction, caller.project_id, entry.key, chains)
        return entry

    @asynccontextmanager
    async def _lease(self, caller: Caller, subject: str) -> AsyncIterator[bool]:
        """Yield whether the lease was free. If so, hold the lease for the block."""
        lease = (self.database, caller.project_id, subject, holder := new_id())

        async def renew() -> None:
            while True:
                await asyncio.sleep(conversions.LEASE_SECONDS / 3)
                with suppress(UnavailableError):  # At worst, the image is converted twice.
                    await conversions.lease(*lease)

        if not await conversions.lease(*lease):
            yield False
            return
        renewing = asyncio.create_task(renew())
        try:
            yield True
        finally:
            renewing.cancel()
            with suppress(UnavailableError):
                await conversions.release(self.database, holder)


def _key_of(digest: str) -> str:
    return derived_id("image and command", digest)
