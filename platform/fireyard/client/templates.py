import asyncio
import hashlib
import os
import tempfile
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypedDict, Unpack, cast

from fireyard.client.contexts import pack_context, read_text
from fireyard.client.files import Body
from fireyard.client.network import Network
from fireyard.client.transport import Call, Transport, segment
from fireyard.model.builds import BuildInfo, LogEntry
from fireyard.model.errors import BuildFailedError, Code, NotFoundError
from fireyard.model.templates import TemplateInfo

LocalPath = str | os.PathLike[str]

_PATH = "/v1/templates"
_SOURCES = ("image", "archive", "parent", "dockerfile", "dockerfile_text", "recipe")


class BuildOptions(TypedDict, total=False):
    """Give one source. With only a `context`, it is the file named Dockerfile there."""

    image: str | None
    archive: LocalPath | None
    """An OCI archive, or one from `docker save`."""
    parent: str | None
    dockerfile: LocalPath | None
    dockerfile_text: str | None
    recipe: str | None
    """One that ships with Fireyard, such as `browser`."""

    context: LocalPath | None
    """A folder, or a tar of one. By default, the Dockerfile's folder."""
    args: Mapping[str, str] | None
    target: str | None
    steps: Sequence[Mapping[str, object]] | None
    """To follow the source, such as [{"run": "pip install numpy"}, {"workdir": "/app"}]."""
    logins: Mapping[str, Mapping[str, str]] | None
    """By registry, such as {"ghcr.io": {"username": "...", "password": "..."}}."""
    start: str | Sequence[str] | None
    ready: str | Sequence[str] | None
    ready_port: int | None
    ready_seconds: int | None
    vcpus: int | None
    memory_mib: int | None
    disk_mib: int | None
    network: Network | None
    credentials: Sequence[str] | None
    tags: Sequence[str] | None
    shared: bool
    no_cache: bool
    timeout: int | None


class AsyncTemplates:
    """What sandboxes start from. Each is known as `name`, `name:tag` or `name@release`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def build(
        self,
        name: str,
        *,
        on_log: Callable[[LogEntry], object] | None = None,
        **options: Unpack[BuildOptions],
    ) -> BuildInfo:
        """Build it, and wait. If it fails, this raises BuildFailedError."""
        build = await self.start_build(name, **options)
        async for entry in self.log(build.id):
            if on_log:
                on_log(entry)
        return await self.wait(build.id)

    async def start_build(self, name: str, **options: Unpack[BuildOptions]) -> BuildInfo:
        """It goes on whether or not anyone waits for it."""
        body: dict[str, object] = {k: v for k, v in options.items() if v is not None}
        context, dockerfile = options.get("context"), options.get("dockerfile")
        if context is not None and not body.keys() & _SOURCES:
            dockerfile = Path(context, "Dockerfile")
        if dockerfile is not None:
            body["dockerfile"] = read_text(dockerfile := Path(dockerfile))
            context = dockerfile.parent if context is None else context
        elif "dockerfile_text" in body:
            body["dockerfile"] = body.pop("dockerfile_text")
        if context is not None:
            body["context"] = await self._upload_context(Path(context), dockerfile)
        if archive := options.get("archive"):
            body["archive"] = await self.upload(archive)
        call = Call("POST", "/v1/builds", json={"name": name, **body})
        return await self._transport.fetch(BuildInfo, call)

    def log(self, build_id: str) -> AsyncGenerator[LogEntry, None]:
        """From its start until the build ends."""
        return self._transport.each(LogEntry, f"{_path_of_build(build_id)}/log", wait=True)

    async def wait(self, build_id: str) -> BuildInfo:
        """Raises BuildFailedError unless it ends with a release."""
        while (build := await self.get_build(build_id)).status == "building":
            async for _ in self.log(build_id):
                pass
        if build.status != "ready":
            detail = f"Build {build.id} of {build.name}: {build.status}. {build.error or ''}"
            raise BuildFailedError(Code.BUILD_FAILED, detail.strip())
        return build

    async def get_build(self, build_id: str) -> BuildInfo:
        return await self._transport.fetch(BuildInfo, Call("GET", _path_of_build(build_id)))

    def list_builds(self, template: str | None = None) -> AsyncGenerator[BuildInfo, None]:
        """Newest first."""
        return self._transport.each(BuildInfo, "/v1/builds", template=template)

    async def cancel_build(self, build_id: str) -> BuildInfo:
        call = Call("POST", f"{_path_of_build(build_id)}/cancel")
        return await self._transport.fetch(BuildInfo, call)

    async def prune(self) -> None:
        """Forget the project's cached steps, images and uploads."""
        await self._transport.send(Call("DELETE", "/v1/build-cache"))

    async def upload(self, path: LocalPath) -> str:
        """Returns its SHA-256, by which a build's request can name it."""
        with open(path, "rb") as file:
            return await self._send(file)

    def list(self, name: str | None = None) -> AsyncGenerator[TemplateInfo, None]:
        """One for each tag."""
        return self._transport.each(TemplateInfo, _PATH, name=name)

    async def get(self, reference: str) -> TemplateInfo:
        call = Call("GET", f"{_PATH}/{segment(reference)}")
        return await self._transport.fetch(TemplateInfo, call)

    async def tag(self, target: str, name: str, *, shared: bool = False) -> TemplateInfo:
        """Make `name`, or `name:tag`, mean the release that `target` now does."""
        call = Call("PUT", f"{_PATH}/{segment(name)}", json={"target": target, "shared": shared})
        return await self._transport.fetch(TemplateInfo, call)

    async def delete(self, name: str, *, shared: bool = False) -> None:
        """One tag; or, by a bare name, all of them."""
        await self._transport.send(Call("DELETE", f"{_PATH}/{segment(name)}", {"shared": shared}))

    async def _upload_context(self, context: Path, dockerfile: Path | None) -> str:
        if context.is_file():
            return await self.upload(context)
        with tempfile.TemporaryFile() as packed:
            await asyncio.to_thread(pack_context, context, dockerfile, packed)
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
        body = Body(file)
        await self._transport.send(Call("PUT", path, content=body.from_start, headers=body.headers))
        return digest.hexdigest()


def _path_of_build(build_id: str) -> str:
    return f"/v1/builds/{segment(build_id)}"
