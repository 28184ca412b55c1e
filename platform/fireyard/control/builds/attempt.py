"""One attempt at a build, and what all its parts need: sandboxes, hosts and the cache."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel

from fireyard.control.builds.access import BUILD_LABEL
from fireyard.control.builds.log import BuildLog
from fireyard.control.scheduling.rank import no_capacity_error
from fireyard.control.wiring import Services
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.ids import new_id
from fireyard.model.images import PackedDisk
from fireyard.model.sandboxes import CreateSandbox, SetIdle
from fireyard.model.templates import TemplateVersion
from fireyard.store.images import build_cache, templates
from fireyard.store.images.build_cache import Cached
from fireyard.store.images.builds import BuildRow
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.inserts import SandboxSource
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import stored_objects
from fireyard.store.tenancy.keys import Caller

Result = TypeVar("Result")
Message = TypeVar("Message", bound=BaseModel)

_RETRY_SECONDS = 2
_PASSING = (Code.NO_CAPACITY, Code.HOST_BUSY, Code.HOST_UNREACHABLE)


@dataclass(frozen=True)
class Site:
    services: Services
    build: BuildRow
    request: BuildTemplate
    """With its recipe filled in, and its logins."""
    caller: Caller
    log: BuildLog

    @asynccontextmanager
    async def sandbox(
        self, release: TemplateVersion, snapshot_id: str | None = None
    ) -> AsyncIterator[SandboxRow]:
        """Its lifetime ends it, should nothing else."""
        request = CreateSandbox(
            metadata=_label(self.build),
            network=self.request.network,
            credentials=self.request.credentials,
            idle=SetIdle(suspend_after=None),
            lifetime=self.request.timeout,
        )
        await templates.add_release(self.services.database, release)
        origin = SandboxSource(self.build.name, release.id, release, release.size, {}, snapshot_id)
        sandbox = await self._patiently(
            lambda: self.services.creator.create(self.caller, request, new_id(), origin)
        )
        try:
            yield sandbox
        finally:
            await self.services.deleter.delete(sandbox)

    async def run_job(
        self, name: str, order: BaseModel, kind: type[Message], near: str | None = None
    ) -> Message:
        async def attempt() -> Message:
            hosts = [
                host for host in await self.services.scheduler.list_hosts() if host.takes_sandboxes
            ]
            if not hosts:
                raise no_capacity_error("No host is ready.")
            host = min(hosts, key=lambda host: (host.name != near, random.random()))
            return await self.services.workers.run_job(
                host, name, order, kind, self.build.organisation_id
            )

        return await self._patiently(attempt)

    async def find_cached(self, keys: list[str]) -> dict[str, Cached]:
        since = self.build.created_at if self.request.no_cache else None
        return await build_cache.find(self.services.database, self.build, keys, since)

    async def keep(self, entry: Cached, disk: PackedDisk | None = None) -> None:
        database, owner = self.services.database, self.build.organisation_id
        if disk:
            await stored_objects.add(database, "disk", owner, [disk.sha256])
            await stored_objects.note_stored(database, owner, {disk.sha256: disk.bytes})
        await build_cache.put(database, self.build, entry)

    async def _patiently(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """The build's own time limit ends the wait."""
        has_said_so = False
        while True:
            try:
                return await attempt()
            except UnavailableError as error:
                if error.code not in _PASSING:
                    raise
                if not has_said_so:
                    has_said_so = True
                    await self.log.note(f"Waiting. {error}")
            await asyncio.sleep(_RETRY_SECONDS)


async def delete_sandboxes(services: Services, build: BuildRow) -> None:
    """Those that an attempt left behind, or that failed as they were made."""
    with suppress(FireyardError):
        for sandbox in await sandboxes.list_labelled(
            services.database, build.project_id, _label(build)
        ):
            await services.deleter.delete(sandbox)


def _label(build: BuildRow) -> dict[str, str]:
    return {BUILD_LABEL: build.id}
