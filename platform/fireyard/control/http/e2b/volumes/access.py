"""Reaching a volume's files. No host ever mounts one, so it takes a sandbox.

That is the one that has it for writing; or, if none has, one that is made for the request.
"""

import asyncio
import posixpath
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from anyio import CancelScope

from fireyard.control.guest.client import Guest
from fireyard.control.http.e2b.common import timeouts
from fireyard.control.http.e2b.common.guest import Daemon
from fireyard.control.http.e2b.common.wire import invalid
from fireyard.control.sandboxes.sources import source_from_template
from fireyard.control.sandboxes.volumes import find_volume
from fireyard.control.wiring import Services
from fireyard.guest.framing import UNBOUND
from fireyard.model.errors import Code, ConflictError
from fireyard.model.guest_protocol.files import FileResolve
from fireyard.model.network import SetNetwork
from fireyard.model.sandboxes import CreateSandbox, SetIdle, State
from fireyard.model.volumes import MountVolume
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

VOLUME_LABEL = "fireyard-volume"

_OWN_PATH = "/volume"
_ABANDONED_SECONDS = 120
_TURN_SECONDS = 50
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Mounted:
    guest: Guest
    root: str

    @property
    def user(self) -> str:
        return UNBOUND + self.guest.user_or_default(None)

    async def locate(self, path: str, follows: bool = True) -> str:
        """Where a path of the volume is in the sandbox. No link may lead out of the volume."""
        folder, name = posixpath.split(posixpath.normpath("/" + path.lstrip("/")))
        asked = self.root + (posixpath.join(folder, name) if follows else folder)
        real = await _resolve(self.guest, asked)
        if not f"{real}/".startswith(f"{self.root}/"):
            raise invalid("path", "a link leads it out of the volume")
        return real if follows else posixpath.join(real, name).rstrip("/")

    def within(self, path: str) -> str:
        return path.removeprefix(self.root) or "/"


@asynccontextmanager
async def mounted(
    services: Services, caller: Caller, volume_id: str, writes: bool
) -> AsyncIterator[Mounted]:
    """What is written in a sandbox of its own is saved before the block is left."""
    sandbox, is_own = await _wait_for_sandbox(services, caller, volume_id, writes)
    try:
        guest = await services.guests.reach(sandbox, Daemon)
        (path,) = [volume.path for volume in sandbox.volumes if volume.id == volume_id]
        yield Mounted(guest, path if is_own else await _resolve(guest, path))
    finally:
        if is_own:
            with CancelScope(shield=True):  # A client that leaves cancels its download.
                await services.deleter.delete(sandbox)


async def _wait_for_sandbox(
    services: Services, caller: Caller, volume_id: str, writes: bool
) -> tuple[SandboxRow, bool]:
    """Requests take turns with each other, but wait for no sandbox of a user's."""
    deadline = time.monotonic() + _TURN_SECONDS
    while True:
        volume = await find_volume(services.database, caller, volume_id)
        holder_id = volume.writer or (next(iter(volume.readers), None) if writes else None)
        holder = await sandboxes.find(services.database, holder_id) if holder_id else None
        if holder is None:
            try:
                return await _make_sandbox(services, caller, volume_id, writes), True
            except ConflictError as error:
                if error.code != Code.VOLUME_IN_USE:
                    raise
        elif VOLUME_LABEL not in holder.metadata and holder.state not in (
            State.CREATING,
            State.DELETED,
        ):
            if volume.writer and holder.state == State.RUNNING and not timeouts.is_paused(holder):
                return holder, False
            how = "and is not running" if volume.writer else "for reading"
            raise ConflictError(Code.VOLUME_IN_USE, f"Sandbox {holder.id} has the volume {how}.")
        if time.monotonic() > deadline:
            raise ConflictError(Code.VOLUME_IN_USE, "Other requests are using the volume.")
        await asyncio.sleep(_RETRY_SECONDS)


async def _make_sandbox(
    services: Services, caller: Caller, volume_id: str, writes: bool
) -> SandboxRow:
    request = CreateSandbox(
        metadata={VOLUME_LABEL: volume_id},
        network=SetNetwork(mode="none"),
        credentials=[],
        volumes=[MountVolume(name=volume_id, path=_OWN_PATH, read_only=not writes)],
        idle=SetIdle(suspend_after=None, delete_after=_ABANDONED_SECONDS),
    )
    shared_base = await source_from_template(services.database, request)
    return await services.creator.create(caller, request, None, shared_base)


async def _resolve(guest: Guest, path: str) -> str:
    return (await guest.call(FileResolve(path=path, user="root"))).path
