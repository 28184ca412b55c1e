"""Calls that inspect, change, transfer and watch files.

The agent acts as `user`. A relative path starts at that user's home.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from fireyard.model.fields import Model
from fireyard.model.files import FileEntry, FileEvent
from fireyard.model.guest_protocol.call import Call, DataReply, EmptyReply


class DetailedFileEntry(FileEntry):
    """A file with its numeric owner, all its times, its labels and where it links to."""

    uid: NonNegativeInt
    gid: NonNegativeInt
    accessed_at: datetime
    changed_at: datetime
    real_path: str | None
    leads_to: Literal["file", "directory"] | None
    labels: dict[str, str]


class Listing(Model):
    """One page of a directory. `position` starts the next page, and is None on the last."""

    items: list[FileEntry]
    position: int | None


class DetailedListing(Model):
    """A `Listing` with detailed entries."""

    items: list[DetailedFileEntry]
    position: int | None


class ResolvedPath(Model):
    """An absolute path with no symbolic links."""

    path: str


class OpenedDownload(FileEntry, DataReply):
    """A file to download. `data` is the whole content if that fits in one window."""


class WatchEvent(FileEvent):
    """A change to a file. `cause` is finer than `type`; `guest/watches.py` has its values."""

    cause: str


class WatchEvents(Model):
    """Changes under the watched directory `root`."""

    root: str
    events: Annotated[list[WatchEvent], Field(max_length=10_000)]


@dataclass(frozen=True, kw_only=True)
class FileDescribe(Call[FileEntry], method="file.describe"):
    """Get a file's metadata, without following a final symbolic link."""

    path: str
    user: str


@dataclass(frozen=True, kw_only=True)
class FileDescribeInDetail(Call[DetailedFileEntry], method="file.describe"):
    """Like `FileDescribe`, with a detailed entry."""

    path: str
    user: str
    in_detail: bool = field(default=True, init=False)


@dataclass(frozen=True, kw_only=True)
class FileList(Call[Listing], method="file.list"):
    """List one page of a directory. The first page is at `position` 0."""

    path: str
    user: str
    position: int
    limit: int


@dataclass(frozen=True, kw_only=True)
class FileListInDetail(Call[DetailedListing], method="file.list"):
    """Like `FileList`, with detailed entries."""

    path: str
    user: str
    position: int
    limit: int
    in_detail: bool = field(default=True, init=False)


@dataclass(frozen=True, kw_only=True)
class FileResolve(Call[ResolvedPath], method="file.resolve"):
    """Resolve `~` and symbolic links in a path, which need not exist."""

    path: str
    user: str


@dataclass(frozen=True, kw_only=True)
class FileChange(Call[EmptyReply], method="file.change"):
    """Change a file's owner and mode, and add labels. None leaves a value as it is."""

    path: str
    user: str
    uid: int | None
    gid: int | None
    mode: int | None
    labels: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class FileMakeDirectory(Call[FileEntry], method="file.make_directory"):
    """Create a directory and its parents, unless they exist."""

    path: str
    mode: int | None
    user: str


@dataclass(frozen=True, kw_only=True)
class FileMakeSymlink(Call[FileEntry], method="file.make_symlink"):
    """Create or replace a symbolic link at `path`."""

    path: str
    target: str
    user: str


@dataclass(frozen=True, kw_only=True)
class FileMove(Call[FileEntry], method="file.move"):
    """Move a file or directory, across filesystems if necessary."""

    source: str
    destination: str
    user: str


@dataclass(frozen=True, kw_only=True)
class FileRemove(Call[EmptyReply], method="file.remove"):
    """Remove a file or directory."""

    path: str
    user: str
    recursive: bool


@dataclass(frozen=True, kw_only=True)
class DownloadOpen(Call[OpenedDownload], method="download.open"):
    """Open a file for reading. The agent keeps no stream for a file that fits in the reply."""

    stream: str
    lease_seconds: float
    path: str
    user: str


@dataclass(frozen=True, kw_only=True)
class DownloadRead(Call[DataReply], method="download.read"):
    """Read one window of an open download."""

    stream: str
    offset: int
    length: int


@dataclass(frozen=True, kw_only=True)
class UploadOpen(Call[EmptyReply], method="upload.open"):
    """Start an upload. If `size` is given, the call fails when the disk lacks that much room."""

    stream: str
    lease_seconds: float
    path: str
    user: str
    mode: int | None
    size: int | None


@dataclass(frozen=True, kw_only=True)
class UploadWrite(Call[EmptyReply], method="upload.write"):
    """Write one window of an open upload."""

    stream: str
    offset: int
    data: bytes = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class UploadCommit(Call[FileEntry], method="upload.commit"):
    """Write the last window of an upload, and put the file in place."""

    stream: str
    offset: int
    data: bytes = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class WatchOpen(Call[EmptyReply], method="watch.open"):
    """Start watching a directory."""

    stream: str
    lease_seconds: float
    path: str
    user: str
    recursive: bool


@dataclass(frozen=True, kw_only=True)
class WatchRead(Call[WatchEvents], method="watch.read"):
    """Acknowledge the events before `offset`, and wait up to `wait` seconds for more."""

    stream: str
    offset: int
    wait: float


@dataclass(frozen=True, kw_only=True)
class WatchTake(Call[WatchEvents], method="watch.take"):
    """Remove and return a watch's events and renew its lease, for a reader with no offset."""

    stream: str
