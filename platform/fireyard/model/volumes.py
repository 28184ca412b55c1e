"""Volumes: disks that outlive sandboxes. Each save of a volume is an immutable version."""

import posixpath
from datetime import datetime
from itertools import permutations
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fireyard.model import limits
from fireyard.model.fields import GuestPath, Model, Name, Request

_DEFAULT_SIZE_MIB = 1024
_MACHINE_FOLDERS = ("/.fireyard", "/dev", "/proc", "/sys")


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _check_path(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("must be an absolute path")
    path = posixpath.normpath("/" + path.lstrip("/"))
    if path in ("/", "/etc") or any(_is_within(path, folder) for folder in _MACHINE_FOLDERS):
        raise ValueError(f"the sandbox itself needs {path}; mount the volume at another path")
    return path


class MountVolume(Request):
    """A volume to mount in a new sandbox. A volume has one writer or any number of readers."""

    name: Name = Field(description="The volume's name or id.")
    path: Annotated[GuestPath, AfterValidator(_check_path)] = Field(
        description="The absolute path to mount the volume at."
    )
    read_only: bool = False


def _check_mounts(mounts: list[MountVolume]) -> list[MountVolume]:
    for one, other in permutations(mounts, 2):
        if _is_within(one.path, other.path):
            raise ValueError(f"the paths {other.path} and {one.path} overlap")
    return mounts


Mounts = Annotated[
    list[MountVolume], Field(max_length=limits.VOLUMES_PER_SANDBOX), AfterValidator(_check_mounts)
]


class MountedVolume(Model):
    """A volume that is mounted in a sandbox."""

    id: str
    name: str
    path: str
    size_mib: int
    read_only: bool
    is_copy: bool = Field(
        False,
        description="Whether this is a private copy from a fork or a checkpoint. Writes to a copy "
        "never reach the volume.",
    )

    @property
    def is_written_back(self) -> bool:
        """Whether the sandbox's writes are saved to the volume."""
        return not (self.read_only or self.is_copy)


class CreateVolume(Request):
    """A request to create an empty volume, or a clone of another volume."""

    name: Name
    size_mib: Annotated[int, Field(ge=limits.MIN_VOLUME_MIB, le=limits.MAX_DISK_MIB)] = (
        _DEFAULT_SIZE_MIB
    )
    clone_of: Name | None = Field(
        None, description="The name or id of a volume to copy, as of that volume's last save."
    )

    @model_validator(mode="after")
    def _check_clone_has_no_size(self) -> Self:
        if self.clone_of and "size_mib" in self.model_fields_set:
            raise ValueError("a clone has the size of its original; leave `size_mib` out")
        return self


class VolumeInfo(Model):
    """A named disk that belongs to a project and outlives sandboxes."""

    id: str
    name: str
    project: str
    size_mib: int
    stored_bytes: int = Field(
        description="The compressed size of the last save, which clones may share."
    )
    writer: str | None = Field(
        description="The id of the sandbox that has the volume mounted for writing."
    )
    readers: list[str] = Field(
        description="The ids of the sandboxes that have the volume mounted read-only."
    )
    created_at: datetime
    saved_at: datetime | None = Field(
        description="The time of the last save. Later writes are lost if the writer's host is lost."
    )


class Drive(Model):
    """A volume for a worker to attach to a VM."""

    path: str
    size_mib: int
    read_only: bool
    version: str | None
    """The id of the version to attach. None if the volume has never been saved."""


class Versions(Model):
    """The id of the volume version on each of a VM's volume drives, in order."""

    ids: list[str]
    has_lost_writes: bool = False
    """True if a write to one of the VM's disks has failed."""
    is_unflushed: bool = False
    """True if the VM ended without a flush, so the drives hold only what had reached them."""
