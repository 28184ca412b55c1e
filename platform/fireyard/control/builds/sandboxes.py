"""Creating and deleting the sandboxes in which a build runs."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from fireyard.control.builds.attempt import BuildAttempt
from fireyard.control.builds.instructions import BuildError
from fireyard.control.sandboxes.create import Creator
from fireyard.control.sandboxes.delete import Deleter
from fireyard.model.builds import BUILD_LABEL
from fireyard.model.errors import Code, FireyardError, RateLimitError
from fireyard.model.ids import new_id
from fireyard.model.plurals import counted
from fireyard.model.sandboxes import CreateSandbox, MachineSize, SetIdle
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.images.builds import BuildRow
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.inserts import SandboxSource
from fireyard.store.tenancy import organisations

Result = TypeVar("Result")

_QUOTA_RETRY_SECONDS = (1, 5)


class _QuotaFullError(Exception):
    """A build's sandbox did not fit. `sizes` has that sandbox, and the others that were open."""

    def __init__(self, size: MachineSize) -> None:
        self.sizes = [size]


@dataclass(frozen=True)
class BuildSandbox:
    """A sandbox, and the build attempt that owns it."""

    id: str
    attempt: BuildAttempt


@dataclass(frozen=True)
class BuildSandboxes:
    """Creates sandboxes that are labelled with their build, so that leftovers can be found."""

    database: Database
    creator: Creator
    deleter: Deleter

    @asynccontextmanager
    async def open(
        self, attempt: BuildAttempt, version: TemplateVersion, snapshot_id: str | None = None
    ) -> AsyncIterator[BuildSandbox]:
        """Create a sandbox from a template version or a snapshot, and delete it after the block."""
        request = CreateSandbox(
            metadata=_label(attempt.build),
            network=attempt.request.network,
            credentials=attempt.request.credentials,
            idle=SetIdle(suspend_after=None),
            checkpoint_every=None,
            lifetime=attempt.request.timeout,  # The sandbox expires even if every delete fails.
        )
        await templates.add_version(self.database, version)
        name = attempt.build.name
        source = SandboxSource(name, version.id, version, version.size, {}, snapshot_id)
        try:
            sandbox = await attempt.wait_for_host(
                lambda: self.creator.create(attempt.caller, request, new_id(), source)
            )
        except RateLimitError as error:
            if error.code != Code.QUOTA_EXCEEDED:
                raise
            raise _QuotaFullError(version.size) from error
        try:
            yield BuildSandbox(sandbox.id, attempt)
        except _QuotaFullError as full:
            full.sizes.append(version.size)
            raise
        finally:
            await self.deleter.delete(sandbox)

    async def wait_for_quota(
        self, attempt: BuildAttempt, work: Callable[[], Awaitable[Result]]
    ) -> Result:
        """Repeat `work` while a sandbox that it opens would exceed the organisation's quota.

        The work holds no sandbox while it waits, so builds that each need two cannot deadlock.
        """
        has_logged = False
        while True:
            try:
                return await work()
            except _QuotaFullError as full:
                quota = await organisations.find(self.database, attempt.caller.organisation)
                if not (quota and quota.can_ever_fit(full.sizes)):
                    need = f"The build needs {counted(len(full.sizes), 'sandbox')} at once."
                    raise BuildError(None, f"{need} {full.__cause__}") from full
                if not has_logged:
                    has_logged = True
                    await attempt.log.note(f"Waiting for quota. {full.__cause__}")
            await asyncio.sleep(random.uniform(*_QUOTA_RETRY_SECONDS))

    async def delete_leftovers(self, build: BuildRow) -> None:
        """Try to delete the sandboxes that an attempt left behind, or that failed to start."""
        with suppress(FireyardError):
            leftovers = await sandboxes.list_labelled(
                self.database, build.project_id, _label(build)
            )
            for sandbox in leftovers:
                await self.deleter.delete(sandbox)


def _label(build: BuildRow) -> dict[str, str]:
    return {BUILD_LABEL: build.id}
