"""Creating and deleting the sandboxes in which a build runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from fireyard.control.builds.access import BUILD_LABEL
from fireyard.control.builds.attempt import BuildAttempt
from fireyard.control.sandboxes.create import Creator
from fireyard.control.sandboxes.delete import Deleter
from fireyard.model.errors import FireyardError
from fireyard.model.ids import new_id
from fireyard.model.sandboxes import CreateSandbox, SetIdle
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.images.builds import BuildRow
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.inserts import SandboxSource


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
        sandbox = await attempt.wait_for_host(
            lambda: self.creator.create(attempt.caller, request, new_id(), source)
        )
        try:
            yield BuildSandbox(sandbox.id, attempt)
        finally:
            await self.deleter.delete(sandbox)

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
