"""Sharing this host's connections, threads and memory between transfers.

A slot covers one pack, so a large transfer makes way for others many times a second. Uploads,
downloads and background work each have their own slots, and tenants take turns for each kind.
"""

import asyncio
import errno
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

import aiohttp

from fireyard.model.errors import Code, ConflictError, UnavailableError
from fireyard.model.storage import Kind
from fireyard.packs.errors import DamagedError
from fireyard.serving.fair_queue import FairQueue
from fireyard.system.files import begin_folder, commit_folder, remove_tree
from fireyard.system.threads import in_thread
from fireyard.worker.control_plane.client import ControlClient
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.access import ObjectAccess
from fireyard.worker.storage.links import LinkClient

Result = TypeVar("Result")
Direction = Literal["upload", "download"]

SLOTS_PER_TENANT = {"download": 16, "upload": 8, "background": 3}
_SLOTS = {"download": 24, "upload": 12, "background": 4}
# Background work waits this long, before each pack, for the host's downloads to end.
_YIELD_SECONDS = 0.5


@dataclass(frozen=True)
class Requester:
    """Whose share of the slots a transfer uses. The default is the platform's own."""

    tenant: Hashable = None
    is_background: bool = False


class Transfers:
    """The slots, threads and clients that every upload and download on this host uses."""

    def __init__(self, settings: WorkerSettings, session: aiohttp.ClientSession) -> None:
        self._host = settings.host_name
        self._control = ControlClient(settings, session)
        # Transfers would fill the default executor, which every other operation needs.
        self._threads = ThreadPoolExecutor(2 * sum(_SLOTS.values()), "transfer")
        self.links = LinkClient(session, self._threads)
        self._queues = {
            name: FairQueue(
                slots,
                slots_per_tenant=SLOTS_PER_TENANT[name],
                waiting_per_tenant=settings.max_sandboxes * SLOTS_PER_TENANT["download"],
                when_full=self._too_many,
            )
            for name, slots in _SLOTS.items()
        }
        self._downloads = 0
        self._has_no_downloads = asyncio.Event()
        self._has_no_downloads.set()

    def access_to(self, kind: Kind, object_id: str) -> ObjectAccess:
        """Return the means to ask control for links to an object."""
        return ObjectAccess(self._control, self._host, kind, object_id)

    @asynccontextmanager
    async def slot(self, direction: Direction, requester: Requester) -> AsyncIterator[None]:
        """Hold one of the requester's slots for the block."""
        queue = "background" if requester.is_background else direction
        if requester.is_background:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_no_downloads.wait(), _YIELD_SECONDS)
        self._count_downloads(queue == "download")
        try:
            async with self._queues[queue].slot(requester.tenant):
                yield
        finally:
            self._count_downloads(-(queue == "download"))

    async def run(self, work: Callable[[], Result]) -> Result:
        """Run blocking work in a transfer thread."""
        return await in_thread(work, self._threads)

    @asynccontextmanager
    async def new_folder(self, path: Path, requester: Requester) -> AsyncIterator[Path]:
        """Yield a folder to fill, which is renamed to `path` once it is complete and synced."""
        partial = await self.run(lambda: begin_folder(path))
        try:
            yield partial
            async with self.slot("download", requester):
                await self.run(lambda: commit_folder(partial, path))
        finally:
            await self.run(lambda: remove_tree(partial))

    def _count_downloads(self, change: int) -> None:
        self._downloads += change
        if self._downloads:
            self._has_no_downloads.clear()
        else:
            self._has_no_downloads.set()

    def _too_many(self) -> UnavailableError:
        detail = f"Your organisation has too many transfers waiting on host {self._host}."
        return UnavailableError(Code.HOST_BUSY, f"{detail} Try again.")


@contextmanager
def translating_errors(subject: str) -> Iterator[None]:
    """Turn the errors of a transfer into the API's errors. `subject` is what was being moved."""
    try:
        yield
    except DamagedError as error:
        detail = f"{error} Restore it from a backup, and run `fireyard storage verify`."
        raise ConflictError(Code.SNAPSHOT_DAMAGED, detail) from error
    except OSError as error:
        if error.errno == errno.ENOSPC:
            detail = f"A disk has no room for {subject}. Try again later."
            raise UnavailableError(Code.NO_CAPACITY, detail) from error
        cause = str(error).removeprefix("The object store failed. ")
        raise UnavailableError(Code.STORAGE_FAILED, f"The object store failed. {cause}") from error
