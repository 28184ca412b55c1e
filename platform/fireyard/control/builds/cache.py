"""A project's cached images, steps and disks, as one build sees them."""

from dataclasses import dataclass

from fireyard.control.builds.attempt import BuildAttempt
from fireyard.model.images import StoredDisk
from fireyard.store.database import Database
from fireyard.store.images import build_cache
from fireyard.store.images.build_cache import Cached
from fireyard.store.storage import stored_objects


@dataclass(frozen=True)
class BuildCache:
    """Reads and writes cache entries. Finding an entry also postpones its expiry."""

    database: Database
    attempt: BuildAttempt

    async def find(self, keys: list[str]) -> dict[str, Cached]:
        """Return the entries that exist. With `no_cache`, older builds' entries are ignored."""
        build = self.attempt.build
        since = build.created_at if self.attempt.request.no_cache else None
        return await build_cache.find(self.database, self.attempt.caller, keys, since)

    async def find_image(self, key: str) -> Cached | None:
        """Return an entry that cannot be out of date, and so ignores `no_cache`."""
        return await build_cache.find_image(self.database, self.attempt.caller, key)

    async def put(self, entry: Cached, disk: StoredDisk | None = None) -> None:
        """Add an entry, and count its disk against the organisation's storage."""
        owner = self.attempt.build.organisation_id
        if disk:
            await stored_objects.add(self.database, "disk", owner, [disk.id])
        await build_cache.put(self.database, self.attempt.caller, entry)

    async def forget(self, key: str) -> None:
        """Remove an entry that can no longer be used."""
        await build_cache.forget(self.database, self.attempt.caller, key)
