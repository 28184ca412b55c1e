"""Converting an OCI image to a template disk, with skopeo, umoci and mkfs. No image code runs."""

import base64
import hashlib
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from fireyard.model import limits
from fireyard.model.errors import InvalidRequestError, UnavailableError
from fireyard.model.fields import Model, ShellText
from fireyard.model.image_references import pinned, registry_of
from fireyard.model.images import Digest, ImportedImage, PullImage, StoredDisk
from fireyard.system import ext4
from fireyard.system.threads import in_thread
from fireyard.worker.building.public_only import public_network, resolve_public
from fireyard.worker.building.registry import Manifest, explain_failure, wrong_platform
from fireyard.worker.building.workspace import INSIDE, ToolNetwork, Workspace, too_large, unusable
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.storage.download import Download
from fireyard.worker.storage.templates import TemplateDisks
from fireyard.worker.storage.transfers import Requester, Transfers, translating_errors

_SKOPEO = ("skopeo", "--insecure-policy", "--override-os=linux", "--override-arch=amd64")
# umoci reads no zstd, and skopeo labels the plain layers of `docker save` as gzip.
_COPY = ("copy", "--quiet", "--remove-signatures", "--dest-compress-format=gzip")
_GZIP_MAGIC = b"\x1f\x8b"
_LAYOUT = f"{INSIDE}/layout:image"
_LOOPBACK = ("localhost", "127.0.0.1")
_HEADROOM_FACTOR, _HEADROOM_MIB = 1.1, 256


class _Settings(Model):
    env: Annotated[list[ShellText], Field(max_length=limits.ENV_ENTRIES)] | None = Field(
        None, alias="Env"
    )
    user: ShellText | None = Field(None, alias="User")
    workdir: ShellText | None = Field(None, alias="WorkingDir")
    entrypoint: list[ShellText] | None = Field(None, alias="Entrypoint")
    command: list[ShellText] | None = Field(None, alias="Cmd")


class _Configuration(Model):
    os: str = ""
    architecture: str = ""
    config: _Settings | None = None


class ImageImporter:
    """Resolves image references, and imports images as template disks."""

    def __init__(
        self, settings: WorkerSettings, transfers: Transfers, templates: TemplateDisks
    ) -> None:
        self._settings = settings
        self._transfers = transfers
        self._templates = templates

    async def resolve(self, request: PullImage, workspace: Workspace) -> Digest:
        """Return the digest that the image's reference points to now, and the image's layers."""
        async with self._registry_access(request, workspace) as (network, options):
            inspect = [*_SKOPEO, "inspect", "--raw", *(f"--{option}" for option in options)]

            async def read(digest: str | None) -> bytes:
                source = f"docker://{pinned(str(request.image), digest)}"
                return await workspace.run([*inspect, source], request.most_bytes, network)

            manifest = Manifest.parse(raw := await read(None))
            if manifest.manifests:
                manifest = Manifest.parse(await read(manifest.digest_for_amd64()))
        digest = f"sha256:{hashlib.sha256(raw).hexdigest()}"
        return Digest(digest=digest, layers=manifest.checked_layers())

    async def make_disk(
        self, request: PullImage, disk_id: str, requester: Requester, workspace: Workspace
    ) -> ImportedImage:
        """Build and upload a disk from a registry's image, an uploaded archive, or nothing."""
        most = request.most_bytes
        if request.upload_id:
            with translating_errors("the image's archive"):
                upload = await Download.locate(
                    self._transfers, "upload", request.upload_id, requester
                )
                await upload.into_file(workspace.path("archive"))
        if request.image or request.upload_id:
            await (self._pull if request.image else self._open_archive)(request, workspace)
            settings = await _read_settings(workspace)
            unpack = ["umoci", "raw", "unpack", "--image", _LAYOUT, f"{INSIDE}/root"]
            await workspace.run(unpack, most)
        else:
            settings = _Settings.model_validate({})
            workspace.path("root").mkdir()
        size_mib = await _size_for(workspace)
        if size_mib * limits.MIB > most:
            raise too_large(most)
        await workspace.run(ext4.mkfs_command(INSIDE / "root", INSIDE / "disk", size_mib), 2 * most)
        disk = workspace.path("disk")
        if disk.is_symlink() or not disk.is_file():
            raise unusable("The image could not be made into a disk.")
        if request.relative_id:
            with suppress(UnavailableError):  # The image is then stored whole.
                await self._templates.get(request.relative_id, requester)
        await self._templates.publish(disk, disk_id, request.relative_id, requester, has_moves=True)
        pairs = (entry.partition("=") for entry in settings.env or ())
        return ImportedImage(
            disk=StoredDisk(id=disk_id),
            filesystem_mib=size_mib,
            env={name: value for name, _, value in pairs if name},
            user=settings.user or None,
            workdir=settings.workdir or None,
            entrypoint=settings.entrypoint or [],
            command=settings.command or [],
        )

    async def _pull(self, request: PullImage, workspace: Workspace) -> None:
        async with self._registry_access(request, workspace) as (network, options):
            copy = [*_SKOPEO, *_COPY, "--retry-times=3", *(f"--src-{option}" for option in options)]
            ends = [f"docker://{request.image}", f"oci:{_LAYOUT}"]
            await workspace.run([*copy, *ends], request.most_bytes, network)

    async def _open_archive(self, request: PullImage, workspace: Workspace) -> None:
        archive = workspace.path("archive")
        if await in_thread(lambda: _is_gzip(archive)):
            archive.rename(workspace.path("archive.gz"))
            await workspace.run(["gzip", "-d", f"{INSIDE}/archive.gz"], 2 * request.most_bytes)
        failures = []
        for kind in ("oci-archive", "docker-archive"):
            try:
                ends = [f"{kind}:{INSIDE}/archive", f"oci:{_LAYOUT}"]
                await workspace.run([*_SKOPEO, *_COPY, *ends], 2 * request.most_bytes)
                return
            except InvalidRequestError as error:
                failures.append(f"As a {kind}: {error}")
        raise unusable("\n".join(["The upload is not an archive of one image.", *failures]))

    @asynccontextmanager
    async def _registry_access(
        self, request: PullImage, workspace: Workspace
    ) -> AsyncIterator[tuple[ToolNetwork, list[str]]]:
        """Yield the network and the skopeo options for reaching the image's registry.

        The password goes in a file, because other processes can read a command's arguments.
        """
        registry = registry_of(str(request.image))
        host, logins = registry.partition(":")[0], {}
        if request.login:
            pair = f"{request.login.username}:{request.login.password}".encode()
            logins[registry] = {"auth": base64.b64encode(pair).decode()}
        workspace.path("logins").write_text(json.dumps({"auths": logins}))
        options = [f"authfile={INSIDE}/logins"]
        try:
            if {registry, host} & set(self._settings.private_registries):
                yield ToolNetwork(), [*options, f"tls-verify={host not in _LOOPBACK}"]
                return
            try:
                await resolve_public(host)
            except (OSError, ValueError) as error:
                raise unusable(f"Cannot reach {host}: {error}.") from error
            async with public_network() as network:
                yield network, options
        except InvalidRequestError as error:
            raise explain_failure(request, error) from None
        finally:
            workspace.path("logins").unlink(missing_ok=True)


def _is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


async def _read_settings(workspace: Workspace) -> _Settings:
    inspect = [*_SKOPEO, "inspect", "--config", f"oci:{_LAYOUT}"]
    try:
        found = _Configuration.model_validate_json(await workspace.run(inspect, limits.GIB))
    except ValidationError as error:
        raise unusable("The image's configuration is unreadable.") from error
    if (found.os, found.architecture) != ("linux", "amd64"):
        raise wrong_platform(f"{found.os[:20]}/{found.architecture[:20]}")
    return found.config or _Settings.model_validate({})


async def _size_for(workspace: Workspace) -> int:
    """Return the smallest disk that fits the image. A sandbox's disk grows from that size."""

    async def measure(*options: str) -> int:
        du = ["du", "--summarize", *options, f"{INSIDE}/root"]
        return int((await workspace.run(du, limits.GIB)).split()[0])

    files = await measure("--inodes")
    content = await measure("--apparent-size", "--block-size=1") + files * ext4.BLOCK_BYTES
    needed = max(content, files * ext4.BYTES_PER_INODE) * _HEADROOM_FACTOR
    return max(limits.MIN_DISK_MIB, int(needed) // limits.MIB + _HEADROOM_MIB)
