"""Turning a plan into a template version, reusing as many cached steps as possible."""

import shlex
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fireyard.control.builds.attempt import BuildAttempt
from fireyard.control.builds.cache import BuildCache
from fireyard.control.builds.context import pack_written
from fireyard.control.builds.inputs import BuildInputs
from fireyard.control.builds.instructions import BuildError
from fireyard.control.builds.sandboxes import BuildSandbox, BuildSandboxes
from fireyard.control.builds.stages import Copy, Download, MakeFolder, Run, Stage, Step
from fireyard.control.builds.steps import StepRunner
from fireyard.control.guest.files import all_at_once
from fireyard.control.images.jobs import HostJobs
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import Code, ConflictError, FireyardError
from fireyard.model.ids import derived_id
from fireyard.model.templates import Start, TemplateVersion
from fireyard.store.database import Database
from fireyard.store.images import builds
from fireyard.store.images.build_cache import Cached

_UNRESTORABLE = (Code.NO_COMPATIBLE_HOST, Code.SNAPSHOT_DAMAGED)
_WITHOUT_START = (
    "\nThat command is the CMD or ENTRYPOINT, or the parent's start command. If sandboxes do not "
    "need it, build with --start ''. If it needs a variable, add --env NAME=VALUE."
)


class Builder:
    """Does the work of one build attempt."""

    def __init__(
        self,
        attempt: BuildAttempt,
        database: Database,
        inputs: BuildInputs,
        jobs: HostJobs,
        sandboxes: BuildSandboxes,
        steps: StepRunner,
    ) -> None:
        self._attempt = attempt
        self._database = database
        self._inputs = inputs
        self._jobs = jobs
        self._sandboxes = sandboxes
        self._steps = steps
        self._cache = BuildCache(database, attempt)
        self._reported: set[str] = set()

    async def build(self) -> TemplateVersion:
        """Build the template version, and check that a sandbox starts from it."""
        stage = await self._inputs.plan()
        request = self._attempt.request
        start = choose_start(stage, request)
        disk = await self._build_disk(stage) if stage.steps else stage.base
        init = request.init or (stage.parent and stage.parent.init)
        keeps_image_command = stage.command is None
        version = TemplateVersion(
            disk_sha256=disk.disk_sha256,
            filesystem_mib=disk.filesystem_mib,
            user=stage.user or stage.base.user,
            build_user=stage.user,
            size=stage.base.size,
            env=stage.env or None,
            workdir=stage.workdir,
            entrypoint=list(stage.entrypoint) or None,
            start=start,
            init=None if init == "none" else init,
            image_command=stage.base.image_command if keeps_image_command else None,
        )
        if version.image_command and not start and request.start is None and not stage.parent:
            await self._attempt.log.note(
                f"The image's own command, {shlex.join(version.image_command)[:200]}, is not "
                "started. To start it in every sandbox, build with --start-image-command."
            )
        await self._attempt.log.step("Starting a sandbox from the template")

        async def try_out() -> TemplateVersion:
            async with self._sandboxes.open(self._attempt, version):
                return version

        try:
            return await self._sandboxes.wait_for_quota(self._attempt, try_out)
        except ConflictError as error:
            cause = f"The template does not start. {error}"
            if start and start.command and request.start is None:
                cause += _WITHOUT_START
            raise BuildError(None, cause) from error

    async def _build_disk(self, stage: Stage) -> TemplateVersion:
        """Return the stage's base, with the disk that the stage's steps produce."""
        key = derived_id("disk", stage.key)
        if cached := await self._cache.find([key]):
            await self._cache.find([step.key for step in stage.steps])  # Postpones their expiry.
            await self._report_cached(stage.steps)
            return cached[key].release

        async def run_steps() -> str | None:
            async with self._run_stage(stage):
                return (await self._cache.find([stage.key]))[stage.key].snapshot_id

        snapshot_id = await self._sandboxes.wait_for_quota(self._attempt, run_steps)
        await self._attempt.log.step("Packing the template's disk")
        disk = await self._attempt.wait_for_host(
            lambda: self._jobs.pack_snapshot(self._attempt.caller, snapshot_id, stage.base)
        )
        changes = {"disk_sha256": disk.id, "filesystem_mib": stage.base.size.disk_mib}
        version = stage.base.model_copy(update=changes)
        await self._cache.put(Cached(key=key, release=version), disk)
        return version

    @asynccontextmanager
    async def _run_stage(self, stage: Stage) -> AsyncIterator[BuildSandbox]:
        """Yield a sandbox in which every step of the stage is done."""
        async with AsyncExitStack() as stack:
            sandbox, done = await self._open_from_cache(stage, stack)
            await self._report_cached(stage.steps[:done])
            for step in stage.steps[done:]:
                await self._run_step(sandbox, step)
                is_cheap = step.only_prepares or isinstance(step.action, MakeFolder)
                if step is stage.steps[-1] or not is_cheap:
                    snapshot_id = await self._steps.save(sandbox)
                    await self._cache.put(
                        Cached(key=step.key, release=stage.base, snapshot_id=snapshot_id)
                    )
            yield sandbox

    async def _open_from_cache(
        self, stage: Stage, stack: AsyncExitStack
    ) -> tuple[BuildSandbox, int]:
        """Return a sandbox at the last usable cached step, and the number of steps done."""
        cached = await self._cache.find([step.key for step in stage.steps])
        for done in range(len(stage.steps), 0, -1):
            if entry := cached.get(stage.steps[done - 1].key):
                try:
                    opening = self._sandboxes.open(self._attempt, entry.release, entry.snapshot_id)
                    return await stack.enter_async_context(opening), done
                except ConflictError as error:
                    if error.code not in _UNRESTORABLE:
                        raise
                    await self._cache.forget(entry.key)
        return await stack.enter_async_context(self._sandboxes.open(self._attempt, stage.base)), 0

    async def _run_step(self, sandbox: BuildSandbox, step: Step) -> None:
        async with AsyncExitStack() as stack:
            source = None
            if isinstance(step.copies_from, Stage):
                source = await stack.enter_async_context(self._run_stage(step.copies_from))
            if not step.only_prepares:
                await self._attempt.log.step(str(step.instruction))
            try:
                match action := step.action:
                    case Run():
                        await self._steps.run(sandbox, action)
                    case MakeFolder():
                        await self._steps.make_folder(sandbox, action)
                    case Download():
                        await self._steps.download(sandbox, action)
                    case Copy() if source:
                        await self._steps.unpack(sandbox, action, self._steps.pack(source, action))
                    case Copy() if isinstance(step.copies_from, str):
                        async with self._inputs.pack(step.copies_from, action) as tar:
                            await self._steps.unpack(sandbox, action, tar)
                    case Copy():
                        written = b"".join(pack_written(action))
                        await self._steps.unpack(sandbox, action, all_at_once(written))
            except FireyardError as error:
                if error.code == Code.DATABASE_UNAVAILABLE:
                    raise
                raise BuildError(step.instruction, error.detail) from error
        self._reported.add(step.key)
        if not step.only_prepares:
            await builds.count_steps(self._database, self._attempt.build, run=1)

    async def _report_cached(self, steps: tuple[Step, ...]) -> None:
        for step in steps:
            if step.key not in self._reported:
                if isinstance(step.copies_from, Stage):
                    await self._report_cached(step.copies_from.steps)
                self._reported.add(step.key)
                if not step.only_prepares:
                    await self._attempt.log.step(f"{step.instruction} (cached)")
                    await builds.count_steps(self._database, self._attempt.build, cached=1)


def choose_start(stage: Stage, request: BuildTemplate) -> Start | None:
    """Choose the start command: the request's, else the Dockerfile's, else the parent's.

    Replacing a command also drops the readiness check that came with that command.
    """
    start = (stage.parent and stage.parent.start) or Start()
    if stage.command is not None:
        start = Start(command=[*stage.entrypoint, *stage.command] or None)
    elif request.start_image_command:
        start = Start(command=[*stage.entrypoint, *(stage.base.image_command or ())] or None)
        if not start.command:
            raise BuildError(None, "start_image_command: the image has no CMD or ENTRYPOINT.")
    if stage.health_check is not None and (start.command or request.start):
        start = start.model_copy(update={"ready": list(stage.health_check) or None})
    if request.start == "" or (request.start and stage.health_check is None):
        start = Start()
    if request.ready is not None or request.ready_port:
        start = start.model_copy(update={"ready": None, "ready_port": None})
    asked = request.model_dump(include={"ready", "ready_port", "ready_seconds"})
    given = {name: value for name, value in (asked | {"command": request.start}).items() if value}
    start = start.model_copy(update=given)
    return start if start.command or start.ready or start.ready_port else None
