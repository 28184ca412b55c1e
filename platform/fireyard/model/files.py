"""Files in a sandbox: their descriptions, change events, and the requests that modify them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from fireyard.model.fields import GuestPath, Model, Request, UserName

OctalMode = Annotated[
    str, Field(pattern=r"^[0-7]{3,4}$", description="Permissions in octal, such as `644`.")
]


class FileEntry(Model):
    """A file, directory or link in a sandbox."""

    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: Annotated[int, Field(ge=0)] = Field(description="In bytes.")
    mode: Annotated[int, Field(ge=0, le=0o7777, description="Permission bits: 420 is 0o644.")]
    owner: str
    group: str
    modified_at: datetime
    target: str | None = Field(description="Where a symbolic link points. Null for other types.")

    @property
    def name(self) -> str:
        """The last component of `path`."""
        return self.path.rpartition("/")[2]


class FileEvent(Model):
    """A change in a watched directory."""

    type: Literal["created", "modified", "removed", "overflow"] = Field(
        description="`overflow` means that events were missed: list the directory again."
    )
    path: str = Field(description="The changed path, relative to the watched directory.")


class Unpacked(Model):
    """What was created from an uploaded archive."""

    files: Annotated[int, Field(ge=0)]
    bytes: Annotated[int, Field(ge=0)]
    skipped: Annotated[int, Field(ge=0, description="Devices and pipes, which are not created.")]


class MoveFile(Request):
    """A request to move or rename a file or directory. Missing parent directories are created."""

    source: GuestPath
    destination: GuestPath
    user: UserName | None = Field(
        None, description="The user to act as. The default is the template's user."
    )


class MakeDirectory(Request):
    """A request to create a directory and any missing parents."""

    path: GuestPath
    mode: OctalMode | None = None
    user: UserName | None = Field(
        None, description="The user to act as. The default is the template's user."
    )


class MakeSymlink(Request):
    """A request to create a symbolic link at `path` that points to `target`."""

    path: GuestPath
    target: GuestPath
    user: UserName | None = Field(
        None, description="The user to act as. The default is the template's user."
    )
