"""Templates and their builds."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypedDict, Unpack, cast

from fireyard.client.contexts import (
    find_ignore_file,
    name_in_context,
    pack_context,
    read_dockerfile,
)
from fireyard.client.files import RetryableBody
from fireyard.client.network import Network
from fireyard.client.transport import Call, Transport, segment
from fireyard.model.builds import BuildInfo, Init, LogEntry
from fireyard.model.errors import BuildFailedError, Code, NotFoundError
from fireyard.model.templates import TemplateInfo

LocalPath = str | os.PathLike[str]

_PATH = "/v1/templates"
_SOURCES = ("image", "archive", "parent", "checkpoint", "dockerfile", "dockerfile_text", "recipe")


class BuildOptions(TypedDict, total=False):
    """How to build a template.

    Give one source: `image`, `archive`, `parent`, `checkpoint`, `dockerfile`, `dockerfile_text`
    or `recipe`. With only `context`, the source is the file named Dockerfile in that folder. With
    only `compose`, the source is the template `docker`.
    """

    image: str | None
    """An image in a registry, such as `python:3.13-slim`."""
    archive: LocalPath | None
    """The path of an OCI archive, or of an archive from `docker save`."""
    parent: str | None
    """An existing template to build on."""
    checkpoint: str | None
    """The id or name of a checkpoint, whose files the template gets."""
    dockerfile: LocalPath | None
    """The path of a Dockerfile."""
    dockerfile_text: str | None
    """The text of a Dockerfile."""
    recipe: str | None
    """A recipe that ships with Fireyard: `browser`, `code-interpreter-v1` or `docker`."""

    context: LocalPath | None
    """The folder or tar that COPY reads from. The default is the Dockerfile's folder."""
    compose: Sequence[LocalPath] | None
    """Compose files, whose project is healthy in every new sandbox. The default `context` is the
    first file's folder.
    """
    args: Mapping[str, str] | None
    """Values for the Dockerfile's ARG instructions."""
    target: str | None
    """The Dockerfile stage to build. The default is the last stage."""
    steps: Sequence[Mapping[str, object]] | None
    """Steps to run after the source, such as `[{"run": "pip install numpy"}]`. A step has one of
    `run`, `files`, `env`, `workdir` and `user`.
    """
    logins: Mapping[str, Mapping[str, str]] | None
    """Registry logins, such as `{"ghcr.io": {"username": "...", "password": "..."}}`."""
    init: Init | None
    """`systemd` boots the image's systemd, and `auto` does so if the image has it. The default is
    the parent's, or else `none`.
    """
    start_image_command: bool
    """Use the source image's own ENTRYPOINT and CMD as the start command."""
    start: str | Sequence[str] | None
    """A command that is already running in every new sandbox."""
    ready: str | Sequence[str] | None
    """A command that is repeated until it succeeds, to show that `start` is ready."""
    ready_port: int | None
    """A port that `start` listens on once it is ready."""
    ready_seconds: int | None
    """How long `start` may take to become ready. The default is 60."""
    vcpus: int | None
    """With `memory_mib` and `disk_mib`, the default size of the template's sandboxes."""
    memory_mib: int | None
    disk_mib: int | None
    network: Network | None
    """The network policy for the steps. The default is the organisation's, or no network."""
    credentials: Sequence[str] | None
    """The names of the credentials that the steps may use. The default is all in scope."""
    tags: Sequence[str] | None
    """More tags to give the new template version."""
    shared: bool
    """Make the template available to every organisation. Needs an operator's key."""
    no_cache: bool
    """Run every step, even if its result is cached."""
    timeout: int | None
    """Seconds until the build is stopped and fails. The default is 3600."""


class AsyncTemplates:
    """Templates, the disk images that sandboxes start from. Use `Client.templates`.

    Refer to a template as `name`, as `name:tag`, or as `name@id` for one template version. A method
    raises `NotFoundError` if the template or build that it names does not exist.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def build(
        self,
        name: str,
        *,
        on_log: Callable[[LogEntry], object] | None = None,
        **options: Unpack[BuildOptions],
    ) -> BuildInfo:
        """Build a template named `name` or `name:tag`, and wait for the build to finish.

        `on_log` is called with each log entry, in the caller's thread.

        Raises `BuildFailedError` if the build fails or is cancelled, `InvalidRequestError` if the
        Dockerfile is invalid, and `OSError` if a local file cannot be read.
        """
        build = await self.start_build(name, **options)
        async for entry in self.log(build.id):
            if on_log:
                on_log(entry)
        return await self.wait(build.id)

    async def start_build(self, name: str, **options: Unpack[BuildOptions]) -> BuildInfo:
        """Upload any local files and start a build, without waiting for the build to finish.

        The options are those of `build`. Follow the build with `log` or `wait`.
        """
        body: dict[str, object] = {k: v for k, v in options.items() if v is not None}
        context, dockerfile = options.get("context"), options.get("dockerfile")
        if compose := options.get("compose"):
            context = Path(compose[0]).parent if context is None else context
            body["compose"] = [name_in_context(Path(file), Path(context)) for file in compose]
        elif context is not None and not body.keys() & _SOURCES:
            dockerfile = Path(context, "Dockerfile")
        if dockerfile is not None:
            body["dockerfile"] = read_dockerfile(dockerfile := Path(dockerfile))
            context = dockerfile.parent if context is None else context
        elif "dockerfile_text" in body:
            body["dockerfile"] = body.pop("dockerfile_text")
        if context is not None:
            # A .dockerignore is for one image, and often lists the files that Compose reads.
            ignore_file = None if compose else find_ignore_file(Path(context), dockerfile)
            body["context"] = await self._upload_context(Path(context), ignore_file)
        if archive := options.get("archive"):
            body["archive"] = await self.upload(archive)
        call = Call("POST", "/v1/builds", json={"name": name, **body})
        return await self._transport.fetch(BuildInfo, call)

    def log(self, build_id: str) -> AsyncGenerator[LogEntry, None]:
        """Yield a build's log from the beginning, and follow the log until the build ends."""
        return self._transport.each(LogEntry, f"{_path_of_build(build_id)}/log", wait=True)

    async def wait(self, build_id: str) -> BuildInfo:
        """Wait for a build to finish. Raises `BuildFailedError` if it fails or is cancelled."""
        while (build := await self.get_build(build_id)).status == "building":
            async for _ in self.log(build_id):
                pass
        if build.status != "ready":
            detail = f"Build {build.id} of {build.name}: {build.status}. {build.error or ''}"
            raise BuildFailedError(Code.BUILD_FAILED, detail.strip())
        return build

    async def get_build(self, build_id: str) -> BuildInfo:
        """Return a build's current status."""
        return await self._transport.fetch(BuildInfo, Call("GET", _path_of_build(build_id)))

    def list_builds(self, template: str | None = None) -> AsyncGenerator[BuildInfo, None]:
        """Yield builds, newest first. `template` keeps only the builds of that template."""
        return self._transport.each(BuildInfo, "/v1/builds", template=template)

    async def cancel_build(self, build_id: str) -> BuildInfo:
        """Stop a build. The steps that have finished stay in the cache."""
        call = Call("POST", f"{_path_of_build(build_id)}/cancel")
        return await self._transport.fetch(BuildInfo, call)

    async def prune(self) -> None:
        """Empty the project's build cache of steps, images and uploads.

        Raises `ConflictError` (`build_in_progress`) while the project has a running build.
        """
        await self._transport.send(Call("DELETE", "/v1/build-cache"))

    async def upload(self, path: LocalPath) -> str:
        """Upload a context tar or an image archive, and return its SHA-256.

        `build` uploads its own files, so this is only needed for a build that is requested over
        HTTP.
        """
        with open(path, "rb") as file:
            return await self._send(file)

    def list(self, name: str | None = None) -> AsyncGenerator[TemplateInfo, None]:
        """Yield one entry for each tag of the project's templates and the shared templates.

        `name` keeps only the tags of that template.
        """
        return self._transport.each(TemplateInfo, _PATH, name=name)

    async def get(self, reference: str) -> TemplateInfo:
        """Return the template version that `reference` currently points to."""
        call = Call("GET", f"{_PATH}/{segment(reference)}")
        return await self._transport.fetch(TemplateInfo, call)

    async def tag(self, target: str, name: str, *, shared: bool = False) -> TemplateInfo:
        """Point `name` or `name:tag` at the template version that `target` currently points to.

        `shared=True` sets the tag for every organisation, and needs an operator's key.
        """
        call = Call("PUT", f"{_PATH}/{segment(name)}", json={"target": target, "shared": shared})
        return await self._transport.fetch(TemplateInfo, call)

    async def delete(self, name: str, *, shared: bool = False) -> None:
        """Delete the tag `name:tag`, or every tag of `name`. Existing sandboxes are not affected.

        `shared=True` deletes a shared template, and needs an operator's key.
        """
        await self._transport.send(Call("DELETE", f"{_PATH}/{segment(name)}", {"shared": shared}))

    async def _upload_context(self, context: Path, ignore_file: Path | None) -> str:
        if context.is_file():
            return await self.upload(context)
        with tempfile.TemporaryFile() as packed:
            await asyncio.to_thread(pack_context, context, ignore_file, packed)
            packed.seek(0)
            return await self._send(cast(BinaryIO, packed))

    async def _send(self, file: BinaryIO) -> str:
        digest = hashlib.sha256()
        while part := await asyncio.to_thread(file.read, 1 << 20):
            digest.update(part)
        path = f"/v1/uploads/{digest.hexdigest()}"
        with suppress(NotFoundError):
            await self._transport.send(Call("GET", path))
            return digest.hexdigest()
        file.seek(0)
        body = RetryableBody(file)
        await self._transport.send(Call("PUT", path, content=body.from_start, headers=body.headers))
        return digest.hexdigest()


def _path_of_build(build_id: str) -> str:
    return f"/v1/builds/{segment(build_id)}"
