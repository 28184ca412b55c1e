"""OCI images: their names, and what control and workers say about making disks of them."""

import re
from typing import Annotated, Generic, TypeVar

from pydantic import AfterValidator, Field

from fireyard.model import limits
from fireyard.model.fields import Model, Request, text_within
from fireyard.model.snapshots import SnapshotSource
from fireyard.model.templates import TemplateVersion

Result = TypeVar("Result")

_DOCKER_HUB = "docker.io"
_REFERENCE = re.compile(
    r"(?P<repository>[A-Za-z0-9][\w.-]*(:\d{1,5}(?=/))?(/[a-z0-9][a-z0-9._-]*)*)"
    r"(:\w[\w.-]{0,127})?(@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_REFERENCE_CHARACTERS = 500


def check_reference(image: str) -> str:
    if len(image) > _REFERENCE_CHARACTERS or not _REFERENCE.fullmatch(image):
        raise ValueError(f"{image[:100]!r} is not an image's name, like ghcr.io/team/app:1.2")
    return image


def registry_of(image: str) -> str:
    first, slash, _ = image.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    return first.lower() if is_host else _DOCKER_HUB


def pinned(image: str, digest: str | None = None) -> str:
    """By its digest alone, if it has one or is given one."""
    parts = _REFERENCE.fullmatch(image)
    if parts and (digest := digest or parts["digest"]):
        return f"{parts['repository']}@{digest}"
    return image


ImageReference = Annotated[str, AfterValidator(check_reference)]
_Secret = Annotated[str, Field(min_length=1), AfterValidator(text_within(limits.CREDENTIAL_BYTES))]


class Login(Request):
    username: _Secret
    password: _Secret = Field(repr=False)


class PullImage(Model):
    """From a registry, or from an upload. With neither, it is the empty image."""

    image: str | None = None
    login: Login | None = None
    upload_object: str | None = None
    most_bytes: int = limits.IMAGE_BYTES


class Digest(Model):
    digest: str


class PackedDisk(Model):
    sha256: str
    bytes: int


class ImportedImage(Model):
    disk: PackedDisk
    filesystem_mib: int
    env: dict[str, str]
    user: str | None
    workdir: str | None
    entrypoint: list[str]


class PackSnapshot(Model):
    source: SnapshotSource
    release: TemplateVersion


class JobStatus(Model, Generic[Result]):
    """Of work that may outlast a call. Without a result, the same order is to be sent again."""

    result: Result | None
