from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from fireyard.model.fields import GuestPath, Model, Request, UserName

OctalMode = Annotated[str, Field(pattern=r"^[0-7]{3,4}$", description="Octal, as for chmod.")]


class FileEntry(Model):
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: Annotated[int, Field(ge=0)]
    mode: Annotated[int, Field(ge=0, le=0o7777, description="Permission bits: 420 is 0o644.")]
    owner: str
    group: str
    modified_at: datetime
    target: str | None = Field(description="Where a symbolic link points.")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class FileEvent(Model):
    type: Literal["created", "modified", "removed", "overflow"] = Field(
        description="`overflow` means that events were missed: list the directory again."
    )
    path: str = Field(description="Relative to the watched directory.")


class Unpacked(Model):
    files: Annotated[int, Field(ge=0)]
    bytes: Annotated[int, Field(ge=0)]
    skipped: Annotated[int, Field(ge=0, description="Devices and pipes, which are not created.")]


class MoveFile(Request):
    source: GuestPath
    destination: GuestPath
    user: UserName | None = None


class MakeDirectory(Request):
    path: GuestPath
    mode: OctalMode | None = None
    user: UserName | None = None


class MakeSymlink(Request):
    path: GuestPath
    target: GuestPath
    user: UserName | None = None
