"""Running a recorded build to its outcome.

The replica that runs a build renews a lease on it. If the lease expires, the leader starts another
attempt.
"""

import asyncio
import json
import logging
from contextlib import suppress
from dataclasses import dataclass

from fireyard.control.builds.attempt import BuildAttempt
from fireyard.control.builds.builder import Builder
from fireyard.control.builds.inputs import BuildInputs
from fireyard.control.builds.instructions import BuildError
from fireyard.control.builds.log import BuildLog
from fireyard.control.builds.readers import Readers
from fireyard.control.builds.sandboxes import BuildSandboxes
from fireyard.control.builds.steps import StepRunner
from fireyard.control.builds.template_names import names_of, scope_of
from fireyard.control.builds.uploads import Uploads
from fireyard.control.images.converter import ImageConverter
from fireyard.control.images.jobs import HostJobs
from fireyard.control.images.logins import RegistryLogins
from fireyard.control.runtime.background import Background, until_first_ends
from fireyard.control.secrets.vault import Vault
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.images import Login
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.images import builds, templates
from fireyard.store.images.builds import BuildRow, Outcome
from fireyard.store.tenancy import keys
from fireyard.store.tenancy.keys import Caller

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 5
_RENEW_SECONDS = 1


@dataclass(frozen=True)
class BuildRunner:
    """Starts and cancels builds, and records how each build ends."""

    database: Database
    background: Background
    vault: Vault
    uploads: Uploads
    readers: Readers
    jobs: HostJobs
    converter: ImageConverter
    logins: RegistryLogins
    sandboxes: BuildSandboxes
    steps: StepRunner

    def start(self, build: BuildRow) -> None:
        """Run the build's current attempt in the background."""
        self.background.start(self._run(build))

    async def cancel(self, build: BuildRow) -> None:
        """Cancel a build, unless it has ended. Its replica stops at the next lease renewal."""
        if await builds.finish(self.database, build, Outcome(status="cancelled")):
            await self.sandboxes.delete_leftovers(build)

    async def _run(self, build: BuildRow) -> None:
        await until_first_ends(self._attempt(build), self._renew_lease(build))
        latest = await builds.find(self.database, build.id)
        if latest and latest.finished_at:
            await self.sandboxes.delete_leftovers(build)

    async def _renew_lease(self, build: BuildRow) -> None:
        """Return once the build has ended, or another attempt has taken over.

        This also ends a build whose API key no longer works.
        """
        while True:
            await asyncio.sleep(_RENEW_SECONDS)
            with suppress(UnavailableError):
                if not await builds.renew(self.database, build):
                    return
                try:
                    await self._find_caller(build)
                except BuildError as error:
                    failure = Outcome(status="failed", error=str(error))
                    await builds.finish(self.database, build, failure)
                    return

    async def _find_caller(self, build: BuildRow) -> Caller:
        if (caller := await keys.find_caller(self.database, build.key_id)) is None:
            raise BuildError(None, "The API key that started the build was revoked.")
        if caller.suspension:
            raise BuildError(None, f"An operator suspended organisation {caller.organisation}.")
        return caller

    async def _attempt(self, build: BuildRow) -> None:
        """Build, and record the outcome. A database outage leaves the build to a later attempt."""
        failure = Outcome(status="failed")
        try:
            async with asyncio.timeout(build.request.timeout - build.age_seconds):
                version = await self._builder(await self._begin_attempt(build)).build()
            return await self._publish(build, version)
        except TimeoutError:
            seconds = build.request.timeout
            cause = f"The build did not finish within {seconds} seconds. Raise its `timeout`."
        except BuildError as error:
            cause = str(error)
            if failed := error.instruction:
                failure = Outcome(status="failed", failed_line=failed.line, failed_step=failed.step)
        except (FireyardError, OSError) as error:
            if getattr(error, "code", None) == Code.DATABASE_UNAVAILABLE:
                raise
            cause = str(error)
        except Exception:
            log.exception("build %s failed", build.id)
            cause = "Fireyard failed unexpectedly. The server's log has the cause."
        await self.sandboxes.delete_leftovers(build)
        await builds.finish(self.database, build, failure.model_copy(update={"error": cause}))
        return None

    async def _begin_attempt(self, build: BuildRow) -> BuildAttempt:
        build_log = BuildLog(self.database, build)
        if build.attempt > _MAX_ATTEMPTS:
            detail = f"The build was interrupted {_MAX_ATTEMPTS} times. Start a new build."
            raise BuildError(None, detail)
        if build.attempt > 1:
            await build_log.note("The build was interrupted. Continuing from the last cached step.")
            await self.sandboxes.delete_leftovers(build)
        caller, request = await self._find_caller(build), build.request
        if build.sealed_logins:
            decrypted = json.loads(await self.vault.decrypt(build.id, build.sealed_logins))
            logins = {registry: Login(**login) for registry, login in decrypted.items()}
            request = request.model_copy(update={"logins": logins})
        return BuildAttempt(build, request, caller, build_log)

    def _builder(self, attempt: BuildAttempt) -> Builder:
        inputs = BuildInputs(
            attempt,
            self.database,
            self.uploads,
            self.readers,
            self.jobs,
            self.converter,
            self.logins,
        )
        return Builder(attempt, self.database, inputs, self.jobs, self.sandboxes, self.steps)

    async def _publish(self, build: BuildRow, version: TemplateVersion) -> None:
        await self._find_caller(build)
        outcome = Outcome(status="ready", release_id=version.id)
        async with self.database.transaction() as transaction:
            if await builds.finish(transaction, build, outcome):
                scope = scope_of(build.project_id, build.shared)
                for name in names_of(build.request):
                    await templates.tag(transaction, scope, name, version.id, build.key_id)
