"""Access to a volume's files through a sandbox, because hosts never mount volumes.

A request uses the sandbox that has the volume mounted for writing. If there is no such sandbox, the
request creates a temporary sandbox.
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
from fireyard.control.http.e2b.common.guest import EnvdGuest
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

_MOUNT_PATH = "/volume"
_ABANDONED_SECONDS = 120
_WAIT_SECONDS = 50
_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class MountedVolume:
    """A volume that is mounted at `root` in a guest."""

    guest: Guest
    root: str

    @property
    def user(self) -> str:
        """The user for file calls, who owns new files but may access any file."""
        return UNBOUND + self.guest.user_or_default(None)

    async def locate(self, path: str, follows: bool = True) -> str:
        """Return the guest's path for a path in the volume. Links may not leave the volume."""
        folder, name = posixpath.split(posixpath.normpath("/" + path.lstrip("/")))
        unresolved = self.root + (posixpath.join(folder, name) if follows else folder)
        real = await _resolve(self.guest, unresolved)
        if not f"{real}/".startswith(f"{self.root}/"):
            raise invalid("path", "a symbolic link leads out of the volume")
        return real if follows else posixpath.join(real, name).rstrip("/")

    def within(self, path: str) -> str:
        """Return the path in the volume for a guest's path."""
        return path.removeprefix(self.root) or "/"


@asynccontextmanager
async def mounted(
    services: Services, caller: Caller, volume_id: str, writes: bool
) -> AsyncIterator[MountedVolume]:
    """Make a volume's files available. A temporary sandbox's writes are saved on exit."""
    sandbox, is_temporary = await _wait_for_sandbox(services, caller, volume_id, writes)
    try:
        guest = await services.guests.reach(sandbox, EnvdGuest)
        (path,) = [volume.path for volume in sandbox.volumes if volume.id == volume_id]
        yield MountedVolume(guest, path if is_temporary else await _resolve(guest, path))
    finally:
        if is_temporary:
            with CancelScope(shield=True):  # A client's disconnection cancels its download.
                await services.deleter.delete(sandbox)


async def _wait_for_sandbox(
    services: Services, caller: Caller, volume_id: str, writes: bool
) -> tuple[SandboxRow, bool]:
    """Return a sandbox that has the volume, and whether the sandbox is temporary.

    The request waits for other requests' temporary sandboxes, but never for a user's sandbox.
    """
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        volume = await find_volume(services.database, caller, volume_id)
        holder_id = volume.writer or (next(iter(volume.readers), None) if writes else None)
        holder = await sandboxes.find(services.database, holder_id) if holder_id else None
        if holder is None:
            try:
                return await _create_sandbox(services, caller, volume_id, writes), True
            except ConflictError as error:
                if error.code != Code.VOLUME_IN_USE:
                    raise
        elif VOLUME_LABEL not in holder.metadata and holder.state not in (
            State.CREATING,
            State.DELETED,
        ):
            if volume.writer and holder.state == State.RUNNING and not timeouts.is_paused(holder):
                return holder, False
            how = "and is not running. Resume or kill" if volume.writer else "for reading. Kill"
            detail = f"Sandbox {holder.id} has the volume {how} that sandbox first."
            raise ConflictError(Code.VOLUME_IN_USE, detail)
        if time.monotonic() > deadline:
            detail = "Other requests are using the volume. Retry when they have finished."
            raise ConflictError(Code.VOLUME_IN_USE, detail)
        await asyncio.sleep(_RETRY_SECONDS)


async def _create_sandbox(
    services: Services, caller: Caller, volume_id: str, writes: bool
) -> SandboxRow:
    request = CreateSandbox(
        metadata={VOLUME_LABEL: volume_id},
        network=SetNetwork(mode="none"),
        credentials=[],
        volumes=[MountVolume(name=volume_id, path=_MOUNT_PATH, read_only=not writes)],
        idle=SetIdle(suspend_after=None, delete_after=_ABANDONED_SECONDS),
    )
    shared_template = await source_from_template(services.database, request)
    return await services.creator.create(caller, request, None, shared_template)


async def _resolve(guest: Guest, path: str) -> str:
    return (await guest.call(FileResolve(path=path, user="root"))).path
