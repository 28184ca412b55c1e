"""Downloading one stored object into a new folder, over many connections at once."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Self, TypeVar

from fireyard.model.storage import LINKS_PER_REQUEST, Kind, Link, Located
from fireyard.packs.errors import DamagedError
from fireyard.packs.loading import Load, PackRange
from fireyard.packs.manifest import PACK_BYTES, Manifest
from fireyard.serving.concurrency import for_each
from fireyard.system.files import reflink
from fireyard.worker.storage.access import ObjectAccess
from fireyard.worker.storage.manifests import keep_pack_manifest, read_pack_manifest
from fireyard.worker.storage.transfers import SLOTS_PER_TENANT, Requester, Transfers

Result = TypeVar("Result")
FindAncestors = Callable[[list[str]], Iterable[Path]]
"""Given the ids of an object's ancestors, returns the local folders that may hold them."""

_AT_ONCE = SLOTS_PER_TENANT["download"]


class Download:
    """An object that control has located. Use `into_files` for a manifest, or else `into_file`."""

    def __init__(
        self, transfers: Transfers, access: ObjectAccess, located: Located, requester: Requester
    ) -> None:
        self.key = located.link.key
        self.is_manifest = located.is_manifest
        self._transfers = transfers
        self._access = access
        self._link = located.link
        self._requester = requester

    @classmethod
    async def locate(
        cls, transfers: Transfers, kind: Kind, object_id: str, requester: Requester
    ) -> Self:
        """Ask control where the object is."""
        access = transfers.access_to(kind, object_id)
        return cls(transfers, access, await access.locate(), requester)

    async def into_files(
        self,
        folder: Path,
        names: Sequence[str],
        find_ancestors: FindAncestors,
        has_moves: bool = False,
    ) -> None:
        """Write the manifest's files, downloading only what no local ancestor has.

        With `has_moves`, that includes the data that an ancestor has at other offsets.
        """
        transfers = self._transfers
        with ExitStack() as open_files:
            async with transfers.slot("download", self._requester):
                data = bytes(await transfers.links.read(self._link, self._locate_again))
                plan = partial(
                    self._plan, data, folder, names, find_ancestors, has_moves, open_files
                )
                load = await transfers.run(plan)
            for first in range(0, len(load.needed), LINKS_PER_REQUEST):
                batch = load.needed[first : first + LINKS_PER_REQUEST]
                links = await self._access.links_to_read([needed.key for needed in batch])
                await for_each(batch, partial(self._load_pack, load, links), _AT_ONCE)
        await transfers.run(partial(keep_pack_manifest, folder, data))

    async def into_file(self, path: Path) -> None:
        """Copy a whole object to a new file. The caller verifies the content."""
        transfers, has_ended = self._transfers, False

        async def copy(start: int) -> None:
            nonlocal has_ended
            async with transfers.slot("download", self._requester):
                end = start + PACK_BYTES
                data = await transfers.links.read(self._link, self._locate_again, start, end)
                has_ended |= len(data) < PACK_BYTES
                await transfers.run(partial(_write_at, path, start, data))

        path.touch(exist_ok=False)
        await copy(0)
        starts = takewhile(lambda _: not has_ended, count(PACK_BYTES, PACK_BYTES))
        await for_each(starts, copy, _AT_ONCE)

    async def run(self, work: Callable[[], Result]) -> Result:
        """Run blocking work for this download, in one of the requester's slots."""
        async with self._transfers.slot("download", self._requester):
            return await self._transfers.run(work)

    def _plan(
        self,
        data: bytes,
        folder: Path,
        names: Sequence[str],
        find_ancestors: FindAncestors,
        has_moves: bool,
        open_files: ExitStack,
    ) -> Load:
        manifest = Manifest.decode(self.key, data)
        if manifest.files.keys() != set(names):
            raise DamagedError(self.key, "it has the wrong files")
        start_from, originals = None, {}
        for ancestor in find_ancestors(manifest.ancestors):
            if start_from := _copy_files(ancestor, folder, names):
                with suppress(FileNotFoundError):  # The ancestor has just been evicted.
                    originals = {
                        name: open_files.enter_context((ancestor / name).open("rb")).fileno()
                        for name in (names if has_moves else ())
                    }
                break
        files = {}
        for name in names:
            files[name] = os.open(folder / name, os.O_WRONLY | os.O_CREAT, 0o644)
            open_files.callback(os.close, files[name])
        return Load(manifest, files, start_from, originals)

    async def _load_pack(self, load: Load, links: dict[str, Link], needed: PackRange) -> None:
        async def new_link() -> Link:
            return (await self._access.links_to_read([needed.key]))[needed.key]

        transfers = self._transfers
        async with transfers.slot("download", self._requester):
            data = await transfers.links.read(links[needed.key], new_link, needed.start, needed.end)
            await transfers.run(partial(load.write, needed, data))

    async def _locate_again(self) -> Link:
        link = (await self._access.locate()).link
        if link.key != self.key:
            raise OSError(f"{self.key} was replaced during the download. Try again.")
        self._link = link
        return link


def _copy_files(ancestor: Path, folder: Path, names: Sequence[str]) -> Manifest | None:
    """Reflink an ancestor's files, and return its manifest. Return None if it is not here."""
    try:
        manifest = read_pack_manifest(ancestor)
        for name in manifest.files.keys() & names:
            reflink(ancestor / name, folder / name)
    except (FileNotFoundError, DamagedError):
        for name in names:
            (folder / name).unlink(missing_ok=True)
        return None
    return manifest


def _write_at(path: Path, offset: int, data: bytes | bytearray) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
