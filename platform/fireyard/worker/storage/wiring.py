"""Builds the objects with which a worker stores and fetches data."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.cache import FolderCache
from fireyard.worker.storage.snapshots import LocalSnapshots
from fireyard.worker.storage.templates import TemplateDisks
from fireyard.worker.storage.transfers import Transfers
from fireyard.worker.storage.upload import Uploader
from fireyard.worker.storage.volumes import VolumeImages


@dataclass(frozen=True)
class HostStorage:
    """Each kind of data that a host keeps, and the transfers that they share."""

    transfers: Transfers
    templates: TemplateDisks
    volumes: VolumeImages
    snapshots: LocalSnapshots


@asynccontextmanager
async def open_storage(settings: WorkerSettings) -> AsyncIterator[HostStorage]:
    """Yield the host's storage, with a connection pool of its own."""
    # The transfers' slots limit the connections.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        transfers = Transfers(settings, session)
        shared = (settings.worker_dir, FolderCache(settings), transfers, Uploader(transfers))
        templates, volumes = TemplateDisks(*shared), VolumeImages(*shared)
        snapshots = LocalSnapshots(*shared, templates, volumes)
        yield HostStorage(transfers, templates, volumes, snapshots)
