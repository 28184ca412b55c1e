"""The messages with which workers turn images into template disks."""

from typing import Annotated, Generic, TypeVar

from pydantic import AfterValidator, Field

from fireyard.model import limits
from fireyard.model.fields import Model, Request, text_within
from fireyard.model.snapshots import SnapshotSource
from fireyard.model.templates import TemplateVersion

Result = TypeVar("Result")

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
    relative_id: str | None = None
    """The disk of an image that has some of the same layers. The two disks share those blocks."""


class Digest(Model):
    """The digest that an image reference currently resolves to."""

    digest: str
    layers: list[str] = []
    """The digests of the layers for linux/amd64, lowest first."""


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
