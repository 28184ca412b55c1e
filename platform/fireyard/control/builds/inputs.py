"""What a build starts from: templates, images and contexts."""

import asyncio
import re
from functools import partial
from typing import IO, cast

from fireyard.control.builds.context import Context
from fireyard.control.builds.instructions import BuildError, Instruction
from fireyard.control.builds.site import Site
from fireyard.control.builds.stages import Stage
from fireyard.control.origins import find_template, size_for
from fireyard.control.template_names import scope_of
from fireyard.model import limits
from fireyard.model.ids import derived_id
from fireyard.model.images import (
    Digest,
    ImportedImage,
    PullImage,
    check_reference,
    pinned,
    registry_of,
)
from fireyard.model.sandboxes import MachineSize
from fireyard.model.templates import Release, without_default_tag
from fireyard.store import build_cache, snapshots, templates
from fireyard.store.build_cache import Cached

_IMAGE_SIZE = MachineSize(vcpus=1, memory_mib=512, disk_mib=4096)
_SCRATCH = "scratch"


class BuildInputs:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._database = site.services.database
        self._contexts: dict[str, Context] = {}

    async def base(self, name: str, instruction: Instruction) -> Stage:
        await self._site.log.step(str(instruction) if instruction.keyword == "FROM" else name)
        if template := await self._find_template(name):
            return self._as_stage(template, tuple(template.entrypoint or ()), parent=template)
        image = await self._import(await self._describe_pull(name, instruction))
        return self._as_stage(image.release, tuple(image.entrypoint))

    async def fingerprint(self, upload: str, sources: list[str]) -> str:
        return await asyncio.to_thread((await self.context(upload)).fingerprint, sources)

    async def context(self, upload: str) -> Context:
        if upload not in self._contexts:
            services = self._site.services
            found = await services.uploads.find(self._site.build.project_id, upload)
            opener = partial(services.objects.open, found.key)
            self._contexts[upload] = await asyncio.to_thread(
                Context, lambda: cast(IO[bytes], opener())
            )
        return self._contexts[upload]

    def _as_stage(
        self, release: Release, entrypoint: tuple[str, ...] = (), parent: Release | None = None
    ) -> Stage:
        size = size_for(release, self._site.request)
        return Stage(
            base=release.model_copy(update={"start": None, "entrypoint": None, "size": size}),
            env=release.env or {},
            user=release.build_user,
            workdir=release.workdir,
            entrypoint=entrypoint,
            parent=parent,
        )

    async def _find_template(self, name: str) -> Release | None:
        """A Dockerfile's FROM never means the very template that it is to replace.

        What everyone is to share rests only on what is shared, which only operators can change.
        """
        request = self._site.request
        project_id = scope_of(self._site.build.project_id, request.shared)
        if request.parent:
            return (await find_template(self._database, name, project_id, "parent")).release
        is_itself = without_default_tag(name) == without_default_tag(request.name)
        if request.dockerfile is None or (is_itself and request.shared):
            return None
        found = await templates.resolve(self._database, name, None if is_itself else project_id)
        return found.release if found else None

    async def _describe_pull(self, name: str, instruction: Instruction) -> PullImage:
        site, request = self._site, self._site.request
        most_bytes = (request.disk_mib or 0) * limits.MIB or limits.IMAGE_BYTES
        order = PullImage(most_bytes=min(most_bytes, limits.IMAGE_BYTES))
        if request.archive:
            upload = await site.services.uploads.find(site.build.project_id, request.archive)
            return order.model_copy(update={"upload_object": upload.key})
        if name == _SCRATCH:
            return order
        try:
            login = request.logins.get(registry_of(check_reference(name)))
        except ValueError as error:
            raise BuildError(instruction, f"{error}, and no template has it either.") from error
        order = order.model_copy(update={"image": name, "login": login})
        # The registry is asked each time, so the cache grants nothing that it would not.
        resolved = await site.run_job("resolve-image", order, Digest)
        return order.model_copy(update={"image": pinned(name, resolved.digest)})

    async def _import(self, order: PullImage) -> Cached:
        site = self._site
        source = site.request.archive or re.sub(".*@", "", order.image or _SCRATCH)
        key = derived_id("image", source)
        if cached := await build_cache.find(self._database, site.build, [key]):
            return cached[key]
        await snapshots.require_quota(self._database, site.build.organisation_id)
        await site.log.note(f"Making a disk of {order.image or source}")
        image = await site.run_job("import-image", order, ImportedImage)
        disk_mib = max(_IMAGE_SIZE.disk_mib, image.filesystem_mib + limits.MIN_DISK_MIB)
        release = Release(
            disk_sha256=image.disk.sha256,
            user=image.user or "root",
            size=_IMAGE_SIZE.model_copy(update={"disk_mib": disk_mib}),
            env=image.env or None,
            workdir=image.workdir,
            build_user=image.user,
            filesystem_mib=image.filesystem_mib,
        )
        entry = Cached(key=key, release=release, entrypoint=image.entrypoint)
        await site.keep(entry, image.disk)
        return entry
