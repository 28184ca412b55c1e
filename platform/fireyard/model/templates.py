"""Templates: names that move, for releases that never change."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from fireyard.model import limits
from fireyard.model.fields import Model, Request, TemplateReference
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import MachineSize

PACKED_DISK_FILE = "disk.ext4.zst"
RELEASE_FILE = "release.json"
DEFAULT_TAG = "latest"
DEFAULT_READY_SECONDS = 60


class Start(Model):
    """What is running, and has been seen to work, before any sandbox is made."""

    command: str | list[str] | None = None
    ready: str | list[str] | None = None
    ready_port: int | None = None
    ready_seconds: int = DEFAULT_READY_SECONDS


class TemplateVersion(Model):
    """An immutable template: a disk in the object store, and how to run it."""

    format_version: Literal[1] = 1
    disk_sha256: str
    user: str
    size: MachineSize
    # What is None is no part of the id.
    env: dict[str, str] | None = None
    workdir: str | None = None
    start: Start | None = None
    build_user: str | None = None
    """Whom the steps of a template that is built on it run as, if not root."""
    entrypoint: list[str] | None = None
    """What goes before the CMD of a template that is built on it."""
    filesystem_mib: int | None = None

    @property
    def id(self) -> str:
        return derived_id(self.model_dump_json(exclude_none=True))

    @property
    def boot_id(self) -> str:
        """Releases that have the same one boot to the same machine."""
        return self.id if self.start else self.disk_sha256

    @property
    def min_disk_mib(self) -> int:
        """A filesystem grows as it boots, and never shrinks."""
        return self.filesystem_mib or limits.MIN_DISK_MIB

    @property
    def disk_object(self) -> str:
        return disk_object(self.disk_sha256)


@dataclass(frozen=True)
class BuiltTemplate:
    """A release in a folder, not yet published."""

    release: TemplateVersion
    disk: Path

    @classmethod
    def read(cls, folder: Path) -> Self:
        release = TemplateVersion.model_validate_json((folder / RELEASE_FILE).read_bytes())
        return cls(release, folder / PACKED_DISK_FILE)


class TagTemplate(Request):
    target: TemplateReference = Field(description="What the name is to mean from now on.")
    shared: bool = Field(False, description="For every organisation. It takes an operator's key.")


class TemplateInfo(Model):
    name: str
    tag: str | None = Field(description="Null if it was asked for by its release.")
    release_id: str
    shared: bool = Field(description="Every organisation has it. Otherwise it is the project's.")
    vcpus: int
    memory_mib: int
    disk_mib: int
    min_disk_mib: int
    user: str
    workdir: str | None
    env: dict[str, str]
    start: Start | None
    created_at: datetime


def without_default_tag(reference: str) -> str:
    return reference.removesuffix(f":{DEFAULT_TAG}")


def bare_name(reference: str) -> str:
    return reference.partition("@")[0].partition(":")[0]


def disk_object(sha256: str) -> str:
    return f"templates/v1/{sha256}.ext4.zst"
