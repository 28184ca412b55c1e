"""Volumes: disks that outlive sandboxes. Each saved state of one is an immutable version."""

import posixpath
from datetime import datetime
from itertools import permutations
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fireyard.model import limits
from fireyard.model.fields import GuestPath, Model, Name, Request

VOLUME_FORMAT = 1

_DEFAULT_SIZE_MIB = 1024
_MACHINE_FOLDERS = ("/.fireyard", "/dev", "/proc", "/sys")


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _check_path(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("must be an absolute path")
    path = posixpath.normpath("/" + path.lstrip("/"))
    if path in ("/", "/etc") or any(_is_within(path, folder) for folder in _MACHINE_FOLDERS):
        raise ValueError(f"the sandbox itself needs {path}")
    return path


class MountVolume(Request):
    name: Name = Field(description="Its name, or its id.")
    path: Annotated[GuestPath, AfterValidator(_check_path)]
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
    id: str
    name: str
    path: str
    size_mib: int
    read_only: bool
    is_copy: bool = Field(
        False, description="It came with a fork or a checkpoint. No change reaches the volume."
    )

    @property
    def is_written_back(self) -> bool:
        return not (self.read_only or self.is_copy)


class CreateVolume(Request):
    name: Name
    size_mib: Annotated[int, Field(ge=limits.MIN_VOLUME_MIB, le=limits.MAX_DISK_MIB)] = (
        _DEFAULT_SIZE_MIB
    )
    clone_of: Name | None = Field(None, description="A volume to copy, as it was last saved.")

    @model_validator(mode="after")
    def _a_clone_has_no_size(self) -> Self:
        if self.clone_of and "size_mib" in self.model_fields_set:
            raise ValueError("a clone has the size of its original; leave `size_mib` out")
        return self


class VolumeInfo(Model):
    id: str
    name: str
    project: str
    size_mib: int
    stored_bytes: int = Field(description="Its last saved version, which clones may share.")
    writer: str | None = Field(description="The sandbox that has it for writing.")
    readers: list[str]
    created_at: datetime
    saved_at: datetime | None


class Drive(Model):
    """A volume, as a worker is told of it."""

    path: str
    size_mib: int
    read_only: bool
    version: str | None
    """None if nothing has ever been saved to it."""


class Versions(Model):
    """What is on each of a VM's volume drives, in order."""

    ids: list[str]
    has_lost_writes: bool = False
    """True if a write to one of the VM's disks has failed."""
    is_unflushed: bool = False
    """True if the VM ended without a flush, so the drives hold only what had reached them."""


class StoredVersions(Model):
    bytes: dict[str, int]


def volume_object(version: str) -> str:
    return f"volumes/v{VOLUME_FORMAT}/{version}"
