"""From an OCI image to a template's disk, with skopeo, umoci and mkfs. None of its code runs."""

import base64
import hashlib
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationError

from fireyard.model import limits
from fireyard.model.errors import InvalidRequestError
from fireyard.model.fields import Model, ShellText
from fireyard.model.images import Digest, ImportedImage, PullImage, pinned, registry_of
from fireyard.objects import ObjectStore, download
from fireyard.system import ext4
from fireyard.system.threads import in_thread
from fireyard.worker.building.public_only import public_network, resolve_public
from fireyard.worker.building.workshop import INSIDE, Network, Workshop, too_large, unusable
from fireyard.worker.settings import WorkerSettings
from fireyard.worker.templates import publish_disk

_SKOPEO = ("skopeo", "--insecure-policy", "--override-os=linux", "--override-arch=amd64")
# umoci reads no zstd, and skopeo labels the plain layers of `docker save` as gzip.
_COPY = ("copy", "--quiet", "--remove-signatures", "--dest-compress-format=gzip")
_GZIP_MAGIC = b"\x1f\x8b"
_LAYOUT = f"{INSIDE}/layout:image"
_LOOPBACK = ("localhost", "127.0.0.1")
_SPARE_SHARE, _SPARE_MIB = 1.1, 256


class _Settings(Model):
    env: Annotated[list[ShellText], Field(max_length=limits.ENV_ENTRIES)] | None = Field(
        None, alias="Env"
    )
    user: ShellText | None = Field(None, alias="User")
    workdir: ShellText | None = Field(None, alias="WorkingDir")
    entrypoint: list[ShellText] | None = Field(None, alias="Entrypoint")


class _Configuration(Model):
    os: str = ""
    architecture: str = ""
    config: _Settings | None = None


class Images:
    def __init__(self, settings: WorkerSettings, objects: ObjectStore) -> None:
        self._settings = settings
        self._objects = objects

    async def resolve(self, order: PullImage, workshop: Workshop) -> Digest:
        async with self._reaching(order, workshop) as (network, options):
            inspect = [*_SKOPEO, "inspect", "--raw", *(f"--{option}" for option in options)]
            source = f"docker://{pinned(str(order.image))}"
            manifest = await workshop.run([*inspect, source], order.most_bytes, network)
        return Digest(digest=f"sha256:{hashlib.sha256(manifest).hexdigest()}")

    async def make_disk(self, order: PullImage, workshop: Workshop) -> ImportedImage:
        most = order.most_bytes
        if order.image or order.upload_object:
            await (self._pull if order.image else self._open_archive)(order, workshop)
            settings = await _read_settings(workshop)
            unpack = ["umoci", "raw", "unpack", "--image", _LAYOUT, f"{INSIDE}/root"]
            await workshop.run(unpack, most)
        else:
            settings = _Settings.model_validate({})
            workshop.path("root").mkdir()
        size_mib = await _size_for(workshop)
        if size_mib * limits.MIB > most:
            raise too_large(most)
        await workshop.run(ext4.mkfs_command(INSIDE / "root", INSIDE / "disk", size_mib), 2 * most)
        disk, worker_dir = workshop.path("disk"), self._settings.worker_dir
        if disk.is_symlink() or not disk.is_file():
            raise unusable("It could not be made into a disk.")
        pairs = (entry.partition("=") for entry in settings.env or ())
        return ImportedImage(
            disk=await in_thread(
                lambda: publish_disk(disk, workshop.folder, self._objects, worker_dir)
            ),
            filesystem_mib=size_mib,
            env={name: value for name, _, value in pairs if name},
            user=settings.user or None,
            workdir=settings.workdir or None,
            entrypoint=settings.entrypoint or [],
        )

    async def _pull(self, order: PullImage, workshop: Workshop) -> None:
        async with self._reaching(order, workshop) as (network, options):
            copy = [*_SKOPEO, *_COPY, "--retry-times=3", *(f"--src-{option}" for option in options)]
            ends = [f"docker://{order.image}", f"oci:{_LAYOUT}"]
            await workshop.run([*copy, *ends], order.most_bytes, network)

    async def _open_archive(self, order: PullImage, workshop: Workshop) -> None:
        archive = workshop.path("archive")
        await in_thread(lambda: download(self._objects, str(order.upload_object), archive))
        if await in_thread(lambda: _is_gzip(archive)):
            archive.rename(workshop.path("archive.gz"))
            await workshop.run(["gzip", "-d", f"{INSIDE}/archive.gz"], 2 * order.most_bytes)
        complaints = []
        for kind in ("oci-archive", "docker-archive"):
            try:
                ends = [f"{kind}:{INSIDE}/archive", f"oci:{_LAYOUT}"]
                await workshop.run([*_SKOPEO, *_COPY, *ends], 2 * order.most_bytes)
                return
            except InvalidRequestError as error:
                complaints.append(f"As a {kind}: {error}")
        raise unusable("\n".join(["It is not an archive of one image.", *complaints]))

    @asynccontextmanager
    async def _reaching(
        self, order: PullImage, workshop: Workshop
    ) -> AsyncIterator[tuple[Network, list[str]]]:
        """Yields skopeo's options too. A password is in no argument, where others could see it."""
        registry = registry_of(str(order.image))
        host, logins = registry.partition(":")[0], {}
        if order.login:
            pair = f"{order.login.username}:{order.login.password}".encode()
            logins[registry] = {"auth": base64.b64encode(pair).decode()}
        workshop.path("logins").write_text(json.dumps({"auths": logins}))
        options = [f"authfile={INSIDE}/logins"]
        try:
            if {registry, host} & set(self._settings.private_registries):
                yield Network(), [*options, f"tls-verify={host not in _LOOPBACK}"]
                return
            try:
                await resolve_public(host)
            except (OSError, ValueError) as error:
                raise unusable(f"Cannot reach {host}: {error}.") from error
            async with public_network() as network:
                yield network, options
        finally:
            workshop.path("logins").unlink(missing_ok=True)


def _is_gzip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC


async def _read_settings(workshop: Workshop) -> _Settings:
    inspect = [*_SKOPEO, "inspect", "--config", f"oci:{_LAYOUT}"]
    try:
        found = _Configuration.model_validate_json(await workshop.run(inspect, limits.GIB))
    except ValidationError as error:
        raise unusable("Its configuration is unreadable.") from error
    if (found.os, found.architecture) != ("linux", "amd64"):
        raise unusable(f"It is for {found.os[:20]}/{found.architecture[:20]}, not linux/amd64.")
    return found.config or _Settings.model_validate({})


async def _size_for(workshop: Workshop) -> int:
    """The least that will do. A sandbox's disk grows from there."""

    async def measure(*options: str) -> int:
        du = ["du", "--summarize", *options, f"{INSIDE}/root"]
        return int((await workshop.run(du, limits.GIB)).split()[0])

    files = await measure("--inodes")
    content = await measure("--apparent-size", "--block-size=1") + files * ext4.BLOCK_BYTES
    needed = max(content, files * ext4.BYTES_PER_INODE) * _SPARE_SHARE
    return max(limits.MIN_DISK_MIB, int(needed) // limits.MIB + _SPARE_MIB)
