"""A backup's index, backup.json, which lists every file of the backup with its checksum.

A backup consists of exactly the files that its index lists. Replacing the index is therefore the
one step that turns the previous backup into the next.
"""

import hashlib
import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, ValidationError

from fireyard.model import limits
from fireyard.model.fields import Model
from fireyard.system.files import sha256_of, write_atomically
from fireyard.system.programs import HostError

INDEX_FILE = "backup.json"
OBJECTS_FOLDER = "objects"
STATE_FOLDER = "state"
DUMP_FILE = "database.dump"
INDEX_BYTES = 256 * limits.MIB

_FORMAT_VERSION = 1
_NO_CHECKSUM = "0" * 64
_VERSION_FIELD = re.compile(rb'\{\s*"format_version": *([0-9]{1,9})')

# No part of a path begins with a dot, so a path cannot leave its folder.
_RelativePath = Annotated[str, Field(pattern=r"^[\w-][\w.-]*(/[\w-][\w.-]*)*$")]


class Content(Model):
    """The size and the checksum of one file."""

    bytes: NonNegativeInt
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Content":
        """Read the file, and return its size and checksum."""
        return cls(bytes=path.stat().st_size, sha256=sha256_of(path))

    def find_problem(self, path: Path) -> str | None:
        """Read the file, and say how it differs from this content. Return None if it is equal."""
        try:
            if (size := path.stat().st_size) < self.bytes:
                return f"is truncated: it has {size:,} of {self.bytes:,} bytes"
            is_intact = size == self.bytes and path.is_file() and sha256_of(path) == self.sha256
        except (FileNotFoundError, NotADirectoryError):
            return "is missing"
        except OSError as error:
            return f"cannot be read: {error.strerror}"
        return None if is_intact else "is altered: its checksum is wrong"


class Index(Model):
    """The description of one complete backup."""

    format_version: Literal[1] = 1
    checksum: str = _NO_CHECKSUM
    """The SHA-256 of the index's own bytes, with this value written as zeros."""
    id: Annotated[str, Field(pattern=r"^[a-z0-9]+$")]
    """Names the folder in `state/` that holds this backup's dump and platform files."""
    created_at: datetime
    platform_id: str
    fireyard_version: str
    schema_version: int
    postgres_version: int
    """The major version of the pg_dump that wrote the dump."""
    dump: Content
    platform_files: dict[_RelativePath, Content]
    """By path in the data folder."""
    objects: dict[_RelativePath, Content]
    """By key in the object store."""

    @property
    def dump_path(self) -> Path:
        """Return the path of the dump in the backup's folder."""
        return Path(STATE_FOLDER, self.id, DUMP_FILE)

    def list_copies(self) -> dict[Path, tuple[Path, Content]]:
        """Map each file's path in the backup to its path in a data folder. The dump has none."""
        return {
            Path(STATE_FOLDER, self.id, name): (Path(name), content)
            for name, content in self.platform_files.items()
        } | {
            Path(OBJECTS_FOLDER, key): (Path(OBJECTS_FOLDER, key), content)
            for key, content in self.objects.items()
        }

    def list_files(self) -> dict[Path, Content]:
        """Return every file but the index, by its path in the backup's folder."""
        copies = {path: content for path, (_, content) in self.list_copies().items()}
        return {self.dump_path: self.dump} | copies

    def count_bytes(self) -> int:
        """Return the total size of the files."""
        contents = (self.dump, *self.platform_files.values(), *self.objects.values())
        return sum(content.bytes for content in contents)


def write_index(folder: Path, index: Index) -> None:
    """Replace the folder's index atomically."""
    text = index.model_copy(update={"checksum": _NO_CHECKSUM}).model_dump_json(indent=1) + "\n"
    if len(text) > INDEX_BYTES:
        raise HostError(
            f"The platform has too many objects to back up: the index would exceed "
            f"{INDEX_BYTES // limits.MIB} MiB. Delete unneeded checkpoints, then try again."
        )
    checksum = hashlib.sha256(text.encode()).hexdigest()
    write_atomically(folder / INDEX_FILE, text.replace(_NO_CHECKSUM, checksum, 1))


def read_index(folder: Path) -> Index:
    """Return the folder's index. Raise HostError if it is missing, damaged or too new."""
    path = folder / INDEX_FILE
    if not path.is_file():
        raise HostError(
            f"{folder} holds no complete backup: {INDEX_FILE} is missing. Check the folder's name."
        )
    with path.open("rb") as file:
        content = file.read(min(path.stat().st_size, INDEX_BYTES))
        is_too_large = bool(file.read(1))
    if (version := _VERSION_FIELD.match(content)) and int(version[1]) > _FORMAT_VERSION:
        raise HostError(
            f"{path} has format version {int(version[1])}, and this Fireyard reads version "
            f"{_FORMAT_VERSION}. Install the release that made the backup."
        )
    damaged = HostError(f"{path} is truncated or altered. Use another backup folder.")
    try:
        index = Index.model_validate_json(content)
    except ValidationError:
        raise damaged from None
    summed = content.replace(index.checksum.encode(), _NO_CHECKSUM.encode(), 1)
    if is_too_large or hashlib.sha256(summed).hexdigest() != index.checksum:
        raise damaged
    return index
