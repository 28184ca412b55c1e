"""Storing a snapshot, a volume version or a template disk as a change to its nearest ancestor."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from fireyard.model.storage import Kind, Link, SavePlan
from fireyard.packs.changes import find_changes, reader_of
from fireyard.packs.errors import DamagedError
from fireyard.packs.manifest import Manifest
from fireyard.packs.moves import reuse_moved_pages
from fireyard.packs.saving import ChangedFile, NewPack, Save
from fireyard.serving.concurrency import for_each
from fireyard.worker.metrics import SNAPSHOT_BYTES
from fireyard.worker.storage.transfers import SLOTS_PER_TENANT, Requester, Transfers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalCopy:
    """This host's immutable files of something that is, or is to be, in the object store."""

    kind: Kind
    id: str
    files: Mapping[str, Path]
    ancestors: Sequence["LocalCopy"] = ()
    """The possible parents, best first. Any parent gives a correct result."""
    is_stored_on_demand: bool = False
    """Several sandboxes descend from this, so the first of them to be saved stores it for all."""
    has_moves: bool = False
    """The parent has much of the same data, but at other offsets."""


class Uploader:
    """Stores local copies, one save at a time for each."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def store(
        self,
        copy: LocalCopy,
        requester: Requester,
        is_thorough: bool = True,
        on_behalf_of: str | None = None,
    ) -> bytes | None:
        """Store or repair the object. Return its new manifest, or None if it was intact."""
        async with self._locks.setdefault(copy.id, asyncio.Lock()):
            with ExitStack() as open_files:
                upload = _Upload(
                    self, self._transfers, copy, requester, is_thorough, on_behalf_of, open_files
                )
                return await upload.run()


@dataclass(frozen=True)
class _Parent:
    manifest: Manifest
    files: Mapping[str, int]


@dataclass
class _Upload:
    """One attempt to store one object."""

    uploader: Uploader
    transfers: Transfers
    copy: LocalCopy
    requester: Requester
    is_thorough: bool
    on_behalf_of: str | None
    open_files: ExitStack

    def __post_init__(self) -> None:
        self.access = self.transfers.access_to(self.copy.kind, self.copy.id)

    async def run(self) -> bytes | None:
        files = self._open(self.copy)
        plan, parent = await self._choose_parent()
        if (prefix := plan.prefix) is None:
            return None
        async with self.transfers.slot("upload", self.requester):
            save = await self.transfers.run(
                partial(self._plan, files, parent, prefix, plan.damaged)
            )
        uploaded = set(plan.uploaded)

        async def send(pack: NewPack) -> None:
            async with self.transfers.slot("upload", self.requester):
                key, content = await self.transfers.run(partial(save.build, pack))
                if key not in uploaded:
                    await self._write(key, content)

        await for_each(save.new_packs, send, SLOTS_PER_TENANT["upload"])
        async with self.transfers.slot("upload", self.requester):
            key, manifest = await self.transfers.run(save.finish)
            await self._write(key, manifest)
        await self.access.commit(key)
        return manifest

    async def _choose_parent(self) -> tuple[SavePlan, _Parent | None]:
        """Begin the save with the best ancestor that both this host and the store still have."""
        for ancestor in self.copy.ancestors:
            try:
                files = self._open(ancestor)
            except FileNotFoundError:  # The ancestor has been evicted.
                continue
            plan = await self._begin(ancestor)
            if plan.prefix is None or plan.is_repair:
                return plan, await self._parent_for_repair(plan)
            if ancestor.is_stored_on_demand and (plan.parent is None or plan.damaged):
                await self._store_shared(ancestor)
                plan = await self._begin(ancestor)
            if plan.parent and (manifest := await self._read_manifest(plan.parent, ancestor)):
                return plan, _Parent(manifest, files)
        plan = await self._begin(None)
        return plan, await self._parent_for_repair(plan)

    async def _parent_for_repair(self, plan: SavePlan) -> _Parent | None:
        """Return the object itself, if it is stored with damaged packs and an intact manifest."""
        if plan.is_repair and plan.parent:
            log.warning("repairing %s, whose pack %s is damaged", self.copy.id, plan.damaged[0])
            if manifest := await self._read_manifest(plan.parent, None):
                return _Parent(manifest, self._open(self.copy))
        return None

    async def _begin(self, parent: LocalCopy | None) -> SavePlan:
        parent_id = parent.id if parent else None
        return await self.access.begin(parent_id, self.is_thorough, self.on_behalf_of)

    async def _store_shared(self, ancestor: LocalCopy) -> None:
        # Other saves may be waiting for this one. For a boot snapshot, so may other tenants.
        requester = Requester(None if ancestor.kind == "base" else self.requester.tenant)
        with suppress(PermissionError, FileNotFoundError):  # The next ancestor is used instead.
            await self.uploader.store(ancestor, requester, on_behalf_of=self.copy.id)

    async def _read_manifest(self, link: Link, parent: LocalCopy | None) -> Manifest | None:
        async def new_link() -> Link:
            return (await self._begin(parent)).parent or link

        try:
            async with self.transfers.slot("upload", self.requester):
                data = await self.transfers.links.read(link, new_link)
                return await self.transfers.run(partial(Manifest.decode, link.key, bytes(data)))
        except DamagedError as error:
            log.warning("%s", error)
            return None

    def _plan(
        self, files: Mapping[str, int], parent: _Parent | None, prefix: str, damaged: list[str]
    ) -> Save:
        earlier, changed = parent.files if parent else {}, {}
        for name, file in files.items():
            changes, read = find_changes(file, earlier.get(name)), reader_of(file)
            if parent and self.copy.has_moves:
                stored = parent.manifest.files[name].extents
                changes = reuse_moved_pages(changes, read, stored, reader_of(earlier[name]))
            changed[name] = ChangedFile(os.fstat(file).st_size, read, changes)
        is_shared = self.copy.is_stored_on_demand or self.copy.kind == "disk"
        manifest = parent.manifest if parent else None
        return Save(
            self.copy.id, changed, manifest, prefix=prefix, is_shared=is_shared, damaged=damaged
        )

    async def _write(self, key: str, content: bytes) -> None:
        new_link = partial(self.access.link_to_write, key, len(content))
        await self.transfers.links.write(new_link, content)
        SNAPSHOT_BYTES.inc(len(content))

    def _open(self, copy: LocalCopy) -> dict[str, int]:
        """Open the files, so that evicting them cannot affect the save."""
        enter = self.open_files.enter_context
        return {name: enter(path.open("rb")).fileno() for name, path in copy.files.items()}
