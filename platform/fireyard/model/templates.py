"""Templates. A template is a name whose tags point to immutable template versions.

Field names and file names call a template version a `release`.
"""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from fireyard.model import limits
from fireyard.model.fields import Model, Request, TemplateReference
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import MachineSize

DISK_FILE = "root.ext4"
PACKED_DISK_FILE = "disk.ext4.zst"
RELEASE_FILE = "release.json"
DEFAULT_TAG = "latest"
DEFAULT_READY_SECONDS = 60


class Start(Model):
    """A template's start command, which is already running and ready in every new sandbox."""

    command: str | list[str] | None = Field(
        None, description="Shell text, or a program and its arguments."
    )
    ready: str | list[str] | None = Field(
        None, description="A command that succeeds once the start command is ready."
    )
    ready_port: int | None = Field(
        None, description="A port that the start command listens on once it is ready."
    )
    ready_seconds: int = Field(
        DEFAULT_READY_SECONDS, description="How long the start command may take to become ready."
    )


class TemplateVersion(Model):
    """An immutable version of a template: a disk in the object store, and how to run it."""

    format_version: Literal[1] = 1
    disk_sha256: str
    """The id of the disk. It is a hash only for `base`, and for what release 0.1.0 built."""
    user: str
    size: MachineSize
    # A field that is None is left out of the id, so adding an optional field changes no id.
    env: dict[str, str] | None = None
    workdir: str | None = None
    start: Start | None = None
    build_user: str | None = None
    """The user for the build steps of a child template. None means root."""
    entrypoint: list[str] | None = None
    """The ENTRYPOINT that precedes the CMD of a child template."""
    filesystem_mib: int | None = None
    init: Literal["systemd", "auto"] | None = None
    """`auto` means systemd, if the disk has it."""
    image_command: list[str] | None = None
    """The CMD of the image that the template came from, which is started only on request."""

    @property
    def id(self) -> str:
        """A hash of the version's content."""
        return derived_id(self.model_dump_json(exclude_none=True))

    @property
    def needs_own_boot(self) -> bool:
        """Whether sandboxes start with processes running, which no generic VM can have."""
        return bool(self.start or self.init)

    @property
    def boot_id(self) -> str:
        """An id that is equal for versions that can share a boot snapshot."""
        return self.id if self.needs_own_boot else self.disk_sha256

    @property
    def min_disk_mib(self) -> int:
        """The smallest disk that fits. The filesystem can grow at boot, but cannot shrink."""
        return self.filesystem_mib or limits.MIN_DISK_MIB


@dataclass(frozen=True)
class BuiltTemplate:
    """A template version in a local folder, not yet published."""

    release: TemplateVersion
    disk: Path

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the template version that a build left in `folder`."""
        release = TemplateVersion.model_validate_json((folder / RELEASE_FILE).read_bytes())
        return cls(release, folder / PACKED_DISK_FILE)


class TagTemplate(Request):
    """A request to point a tag at a template version."""

    target: TemplateReference = Field(
        description="The template version to point at: `name`, `name:tag` or `name@id`."
    )
    shared: bool = Field(
        False, description="Make the tag available to every organisation. Needs an operator's key."
    )


class TemplateInfo(Model):
    """One tag of a template, and the template version that the tag points to."""

    name: str
    tag: str | None = Field(description="Null if the template was requested as `name@id`.")
    release_id: str = Field(description="The id of the template version.")
    shared: bool = Field(
        description="True if every organisation can use the template; false if only the project "
        "can."
    )
    vcpus: int
    memory_mib: int
    disk_mib: int
    min_disk_mib: int = Field(
        description="The smallest disk that a sandbox of this template can have."
    )
    user: str = Field(description="The default user of commands and file calls.")
    workdir: str | None = Field(
        description="The default working directory. Null means the user's home."
    )
    env: dict[str, str]
    start: Start | None
    init: str = Field("none", description="The init system: `systemd`, `auto` or `none`.")
    entrypoint: list[str] = Field([], description="The image's or Dockerfile's ENTRYPOINT.")
    created_at: datetime


def without_default_tag(reference: str) -> str:
    """Remove `:latest` from a template reference."""
    return reference.removesuffix(f":{DEFAULT_TAG}")


def bare_name(reference: str) -> str:
    """Return the name in a template reference, without a tag or a version."""
    return reference.partition("@")[0].partition(":")[0]
