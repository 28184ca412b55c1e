"""Carrying out a stage's steps, from the last that is cached, and making a release of it."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from fireyard.control.builds.attempt import Site
from fireyard.control.builds.context import pack_written
from fireyard.control.builds.inputs import BuildInputs
from fireyard.control.builds.instructions import BuildError
from fireyard.control.builds.machine import Machine
from fireyard.control.builds.stages import Copy, MakeFolder, Run, Stage, Step
from fireyard.control.guest.files import all_at_once
from fireyard.model.builds import BuildTemplate
from fireyard.model.errors import Code, ConflictError, FireyardError
from fireyard.model.ids import derived_id
from fireyard.model.images import PackedDisk, PackSnapshot
from fireyard.model.templates import Start, TemplateVersion
from fireyard.store.images import build_cache, builds
from fireyard.store.images.build_cache import Cached
from fireyard.store.storage import snapshots

_UNLOADABLE = (Code.NO_COMPATIBLE_HOST, Code.SNAPSHOT_DAMAGED)


class Builder:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._database = site.services.database
        self._inputs = BuildInputs(site)
        self._reported: set[str] = set()

    async def build(self) -> TemplateVersion:
        stage = await self._inputs.plan()
        disk = await self._disk_of(stage) if stage.steps else stage.base
        release = TemplateVersion(
            disk_sha256=disk.disk_sha256,
            filesystem_mib=disk.filesystem_mib,
            user=stage.user or stage.base.user,
            build_user=stage.user,
            size=stage.base.size,
            env=stage.env or None,
            workdir=stage.workdir,
            entrypoint=list(stage.entrypoint) or None,
            start=choose_start(stage, self._site.request),
        )
        await self._site.log.step("Starting a sandbox from it")
        try:
            async with self._site.sandbox(release):
                return release
        except ConflictError as error:
            raise BuildError(None, f"The template does not start. {error}") from error

    async def _disk_of(self, stage: Stage) -> TemplateVersion:
        site, key = self._site, derived_id("disk", stage.key)
        if cached := await site.find_cached([key]):
            await site.find_cached([step.key for step in stage.steps])  # They stay as long.
            await self._report_cached(stage.steps)
            return cached[key].release
        async with self._machine_at(stage):
            snapshot_id = (await site.find_cached([stage.key]))[stage.key].snapshot_id
        await site.log.step("Making the release")
        source = await snapshots.find(self._database, snapshot_id)
        assert source is not None, "the cache holds it for as long as the project is building"
        order = PackSnapshot(source=source, release=stage.base)
        disk = await site.run_job("pack-snapshot", order, PackedDisk, near=source.host)
        changes = {"disk_sha256": disk.sha256, "filesystem_mib": stage.base.size.disk_mib}
        release = stage.base.model_copy(update=changes)
        await site.keep(Cached(key=key, release=release), disk)
        return release

    @asynccontextmanager
    async def _machine_at(self, stage: Stage) -> AsyncIterator[Machine]:
        """A sandbox in which all its steps have been done."""
        async with AsyncExitStack() as stack:
            machine, done = await self._resume(stage, stack)
            await self._report_cached(stage.steps[:done])
            for step in stage.steps[done:]:
                await self._do(machine, step)
                if step is stage.steps[-1] or not isinstance(step.action, MakeFolder):
                    snapshot_id = await machine.save()
                    await self._site.keep(
                        Cached(key=step.key, release=stage.base, snapshot_id=snapshot_id)
                    )
            yield machine

    async def _resume(self, stage: Stage, stack: AsyncExitStack) -> tuple[Machine, int]:
        """Returns how many of the steps it has done, too."""
        site = self._site
        cached = await site.find_cached([step.key for step in stage.steps])
        for done in range(len(stage.steps), 0, -1):
            if entry := cached.get(stage.steps[done - 1].key):
                try:
                    opening = site.sandbox(entry.release, entry.snapshot_id)
                    return Machine(site, await stack.enter_async_context(opening)), done
                except ConflictError as error:
                    if error.code not in _UNLOADABLE:
                        raise
                    await build_cache.forget(self._database, site.build, entry.key)
        return Machine(site, await stack.enter_async_context(site.sandbox(stage.base))), 0

    async def _do(self, machine: Machine, step: Step) -> None:
        async with AsyncExitStack() as stack:
            other = None
            if isinstance(step.copies_from, Stage):
                other = await stack.enter_async_context(self._machine_at(step.copies_from))
            await self._site.log.step(str(step.instruction))
            try:
                match step.action:
                    case Run():
                        await machine.run(step.action)
                    case MakeFolder():
                        await machine.make_folder(step.action)
                    case Copy() if other:
                        await machine.unpack(step.action, other.pack(step.action))
                    case Copy() if isinstance(step.copies_from, str):
                        async with self._inputs.pack(step.copies_from, step.action) as tar:
                            await machine.unpack(step.action, tar)
                    case Copy():
                        written = b"".join(pack_written(step.action))
                        await machine.unpack(step.action, all_at_once(written))
            except FireyardError as error:
                if error.code == Code.DATABASE_UNAVAILABLE:
                    raise
                raise BuildError(step.instruction, error.detail) from error
        self._reported.add(step.key)
        await builds.count_steps(self._database, self._site.build, run=1)

    async def _report_cached(self, steps: tuple[Step, ...]) -> None:
        for step in steps:
            if step.key not in self._reported:
                if isinstance(step.copies_from, Stage):
                    await self._report_cached(step.copies_from.steps)
                self._reported.add(step.key)
                await self._site.log.step(f"{step.instruction} (cached)")
                await builds.count_steps(self._database, self._site.build, cached=1)


def choose_start(stage: Stage, request: BuildTemplate) -> Start | None:
    """The request's word, then the Dockerfile's, then the parent's. Checks go with commands."""
    start = (stage.parent and stage.parent.start) or Start()
    if stage.command is not None:
        start = Start(command=[*stage.entrypoint, *stage.command] or None)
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
