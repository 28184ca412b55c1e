"""What a build starts from: templates, images and contexts."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fireyard.control.builds import reading
from fireyard.control.builds.attempt import BuildAttempt
from fireyard.control.builds.cache import BuildCache
from fireyard.control.builds.instructions import BuildError, Instruction
from fireyard.control.builds.readers import Readers
from fireyard.control.builds.stages import Copy, Stage
from fireyard.control.builds.template_names import scope_of
from fireyard.control.builds.uploads import Uploads
from fireyard.control.images.converter import ImageConverter
from fireyard.control.images.jobs import HostJobs
from fireyard.control.images.logins import RegistryLogins
from fireyard.control.sandboxes.checkpoint import find_checkpoint
from fireyard.control.sandboxes.sources import find_template, size_for
from fireyard.model import limits
from fireyard.model.errors import InvalidRequestError, NotFoundError
from fireyard.model.ids import derived_id
from fireyard.model.image_references import check_reference, pinned, registry_of
from fireyard.model.images import Digest, PullImage
from fireyard.model.templates import TemplateVersion, without_default_tag
from fireyard.store.database import Database
from fireyard.store.images import templates
from fireyard.store.images.build_cache import Cached
from fireyard.store.storage import snapshots

# A plan parses the Dockerfile again, and then expands its variables.
_PLAN_CPU_SECONDS = 2 * limits.DOCKERFILE_CPU_SECONDS
_SCRATCH = "scratch"


class BuildInputs:
    """Looks up the templates, images and context files that one build attempt needs."""

    def __init__(
        self,
        attempt: BuildAttempt,
        database: Database,
        uploads: Uploads,
        readers: Readers,
        jobs: HostJobs,
        converter: ImageConverter,
        logins: RegistryLogins,
    ) -> None:
        self._attempt = attempt
        self._database = database
        self._uploads = uploads
        self._readers = readers
        self._jobs = jobs
        self._converter = converter
        self._logins = logins
        self._cache = BuildCache(database, attempt)
        self._object_keys: dict[str, str] = {}

    async def plan(self) -> Stage:
        """Plan the build in a reader process, and look up each input that the plan needs."""
        known = reading.Known()
        request = self._attempt.request.model_copy(update={"logins": {}})
        job = partial(reading.try_to_plan, request, self._attempt.build.id, known)
        owner = self._attempt.build.organisation_id
        while True:
            (result,) = await self._readers.read_dockerfile(owner, job, _PLAN_CPU_SECONDS)
            if isinstance(result, Stage):
                return result
            if isinstance(result, reading.NeedsBase):
                try:
                    known.bases[result.name] = await self._base(result.name, result.instruction)
                except (InvalidRequestError, NotFoundError) as error:
                    raise BuildError(result.instruction, str(error)) from error
                continue
            for upload, copies in result.by_upload.items():
                for sources, found in zip(copies, await self._hash(upload, copies), strict=True):
                    known.fingerprints[upload, sources] = found

    @asynccontextmanager
    async def pack(self, upload: str, copy: Copy) -> AsyncIterator[AsyncIterator[bytes]]:
        """Yield the tar of the files that `copy` takes from the upload."""
        job = partial(reading.pack_files, *await self._locate(upload), copy)
        async with self._readers.read_context(self._attempt.build.organisation_id, job) as tar:
            yield tar

    async def _base(self, name: str, instruction: Instruction) -> Stage:
        await self._attempt.log.step(str(instruction) if instruction.keyword == "FROM" else name)
        if self._attempt.request.checkpoint:
            saved = await self._disk_of_checkpoint(name)
            return self._as_stage(saved, tuple(saved.entrypoint or ()), parent=saved)
        if template := await self._find_template(name):
            return self._as_stage(template, tuple(template.entrypoint or ()), parent=template)
        image = await self._import(name, instruction)
        return self._as_stage(image.release, tuple(image.entrypoint))

    async def _hash(self, upload: str, copies: list[reading.Sources]) -> list[reading.Fingerprint]:
        try:
            job = partial(reading.fingerprint_files, *await self._locate(upload), copies)
            async with self._readers.read_context(
                self._attempt.build.organisation_id, job
            ) as found:
                return [fingerprint async for fingerprint in found]
        except (InvalidRequestError, NotFoundError) as error:
            return [error] * len(copies)  # The plan blames the first COPY from this upload.

    async def _locate(self, upload: str) -> tuple[str, str]:
        """Return the object store and the upload's key, which stays the same for the build."""
        if upload not in self._object_keys:
            found = await self._uploads.find(self._attempt.build.project_id, upload)
            self._object_keys[upload] = found.key
        return self._uploads.store_location, self._object_keys[upload]

    def _as_stage(
        self,
        version: TemplateVersion,
        entrypoint: tuple[str, ...] = (),
        parent: TemplateVersion | None = None,
    ) -> Stage:
        request = self._attempt.request
        # Steps run under systemd too, unless they have yet to install it.
        init = None if (request.init or version.init) in (None, "none") else "auto"
        size = size_for(version, request)
        changes = {"start": None, "entrypoint": None, "size": size, "init": init}
        return Stage(
            base=version.model_copy(update=changes),
            env=version.env or {},
            user=version.build_user,
            workdir=version.workdir,
            entrypoint=entrypoint,
            parent=parent,
        )

    async def _disk_of_checkpoint(self, name: str) -> TemplateVersion:
        """Return the checkpoint's template version, with the checkpoint's disk and size."""
        attempt = self._attempt
        checkpoint = await find_checkpoint(self._database, attempt.caller, name)
        key = derived_id("checkpoint", checkpoint.snapshot_id)
        if (cached := await self._cache.find_image(key)) and not cached.snapshot_id:
            return cached.release
        await snapshots.require_quota(self._database, attempt.build.organisation_id)
        # This entry keeps the snapshot, in case the checkpoint is deleted during the job.
        held = Cached(key=key, release=checkpoint.release, snapshot_id=checkpoint.snapshot_id)
        await self._cache.put(held)
        disk = await attempt.wait_for_host(
            partial(self._jobs.pack_snapshot, attempt.caller, held.snapshot_id, held.release)
        )
        version = checkpoint.release.model_copy(
            update={
                "disk_sha256": disk.id,
                "size": checkpoint.size,
                "filesystem_mib": checkpoint.disk_mib,
            }
        )
        await self._cache.put(Cached(key=key, release=version), disk)
        return version

    async def _find_template(self, name: str) -> TemplateVersion | None:
        """Return the template that FROM names, or None if FROM names an image.

        FROM never refers to the template that is being built. A shared template is built only on
        other shared templates, because only operators can change those.
        """
        request = self._attempt.request
        project_id = scope_of(self._attempt.build.project_id, request.shared)
        if request.parent:
            return (await find_template(self._database, name, project_id, "parent")).release
        is_itself = without_default_tag(name) == without_default_tag(request.name)
        if request.dockerfile is None or (is_itself and request.shared):
            return None
        found = await templates.resolve(self._database, name, None if is_itself else project_id)
        return found.release if found else None

    async def _import(self, name: str, instruction: Instruction) -> Cached:
        attempt, request, caller = self._attempt, self._attempt.request, self._attempt.caller
        most_bytes = (request.disk_mib or 0) * limits.MIB or limits.IMAGE_BYTES
        pull = PullImage(most_bytes=min(most_bytes, limits.IMAGE_BYTES))
        source = Digest(digest=request.archive or _SCRATCH)
        if request.archive:
            upload = await self._uploads.find(attempt.build.project_id, request.archive)
            pull = pull.model_copy(update={"upload_id": upload.object_id})
        elif name != _SCRATCH:
            try:
                login = request.logins.get(registry_of(check_reference(name)))
            except ValueError as error:
                raise BuildError(instruction, f"{error}, and no template has that name.") from error
            login = login or await self._logins.find(caller, name)
            pull = pull.model_copy(update={"image": name, "login": login})
            # Ask the registry every time, so that the cache never bypasses its access control.
            source = await attempt.wait_for_host(partial(self._jobs.resolve_image, caller, pull))
            pull = pull.model_copy(update={"image": pinned(name, source.digest)})
        if cached := await self._converter.find(caller, source.digest):
            return cached
        await attempt.log.note(f"Importing {pull.image or source.digest}")
        convert = partial(self._converter.convert, caller, source.digest, pull, source.layers)
        return await attempt.wait_for_host(convert)
