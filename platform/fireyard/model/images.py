"""OCI image references, and the messages with which workers turn images into template disks."""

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
    """Return `image` if it is a valid image reference, and otherwise raise ValueError."""
    if len(image) > _REFERENCE_CHARACTERS or not _REFERENCE.fullmatch(image):
        raise ValueError(f"{image[:100]!r} is not an image name like ghcr.io/team/app:1.2")
    return image


def registry_of(image: str) -> str:
    """Return the registry that an image reference names. The default is docker.io."""
    first, slash, _ = image.partition("/")
    is_host = slash and ("." in first or ":" in first or first == "localhost")
    return first.lower() if is_host else _DOCKER_HUB


def pinned(image: str, digest: str | None = None) -> str:
    """Return `repository@digest`, using `digest` or else the reference's own digest.

    If there is no digest, return the reference unchanged.
    """
    parts = _REFERENCE.fullmatch(image)
    if parts and (digest := digest or parts["digest"]):
        return f"{parts['repository']}@{digest}"
    return image


ImageReference = Annotated[str, AfterValidator(check_reference)]
_Secret = Annotated[str, Field(min_length=1), AfterValidator(text_within(limits.CREDENTIAL_BYTES))]


class Login(Request):
    """A user name and password for an image registry."""

    username: _Secret
    password: _Secret = Field(repr=False)


class PullImage(Model):
    """A request to import an image from a registry or from an upload.

    With neither `image` nor `upload_id`, the result is the empty image (`FROM scratch`).
    """

    image: str | None = None
    login: Login | None = None
    upload_id: str | None = None
    most_bytes: int = limits.IMAGE_BYTES
    """The maximum size of the image."""


class Digest(Model):
    """The digest that an image reference currently resolves to."""

    digest: str


class StoredDisk(Model):
    """A template disk that a job has stored."""

    id: str


class ImportedImage(Model):
    """An image that was turned into a disk, with the settings from its OCI configuration."""

    disk: StoredDisk
    filesystem_mib: int
    env: dict[str, str]
    user: str | None
    workdir: str | None
    entrypoint: list[str]
    command: list[str] = []


class PackSnapshot(Model):
    """A request to turn the disk of a build's snapshot into a template disk."""

    source: SnapshotSource
    release: TemplateVersion


class JobStatus(Model, Generic[Result]):
    """The status of a worker's job that may take longer than one call."""

    result: Result | None
    """None while the job runs. Send the same request again to keep waiting."""
