"""File metadata, with the extra details that E2B's API reports."""

import stat

from fireyard.control.guest.client import Guest
from fireyard.control.http.e2b.common.wire import Json, invalid
from fireyard.model import limits
from fireyard.model.errors import Code, NotFoundError
from fireyard.model.guest_protocol.call import invalid_reply
from fireyard.model.guest_protocol.files import (
    DetailedFileEntry,
    FileChange,
    FileDescribeInDetail,
    FileListInDetail,
)

_FORMATS = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_LISTED_BYTES = 64 * limits.MIB


def to_message(entry: DetailedFileEntry) -> Json:
    """Return a file as envd's `EntryInfo` message."""
    # A link gets its target's type, because the oldest clients drop entries of any other type.
    kind = entry.leads_to or ("file" if entry.type == "other" else entry.type)
    described = {
        "name": entry.name,
        "type": f"FILE_TYPE_{kind.upper()}",
        "path": entry.path,
        "size": entry.size,
        "mode": entry.mode & 0o777,
        "permissions": stat.filemode(_FORMATS.get(entry.type, 0) | entry.mode),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": entry.modified_at.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "metadata": entry.labels,
    }
    link = {"isSymlink": True, "symlinkTarget": entry.real_path}
    return described | (link if entry.real_path else {})


async def describe(guest: Guest, path: str, user: str) -> DetailedFileEntry:
    """Return a file's metadata, or raise if the file does not exist."""
    return await guest.call(FileDescribeInDetail(path=guest.locate(path), user=user))


async def find(guest: Guest, path: str, user: str) -> DetailedFileEntry | None:
    """Return a file's metadata, or None if the file does not exist."""
    try:
        return await describe(guest, path, user)
    except NotFoundError as error:
        if error.code != Code.FILE_NOT_FOUND:
            raise
        return None


async def change(
    guest: Guest,
    path: str,
    user: str,
    *,
    uid: int | None = None,
    gid: int | None = None,
    mode: int | None = None,
    labels: dict[str, str] | None = None,
) -> None:
    """Change a file's owner or mode, or add labels."""
    path = guest.locate(path)
    await guest.call(
        FileChange(path=path, user=user, uid=uid, gid=gid, mode=mode, labels=labels or {})
    )


async def walk(guest: Guest, top: str, user: str, depth: int) -> list[DetailedFileEntry]:
    """List a tree to `depth`, in path order. Symbolic links below `top` are not followed."""
    found: list[DetailedFileEntry] = []
    pending: list[tuple[str, int, int]] = [(guest.locate(top), 0, 1)]
    size = 0
    while pending:
        folder, position, level = pending.pop()
        try:
            listing = await guest.call(
                FileListInDetail(path=folder, user=user, position=position, limit=limits.PAGE_ITEMS)
            )
        except NotFoundError as error:
            if level == 1 or error.code != Code.FILE_NOT_FOUND:
                raise
            continue
        found += listing.items
        size += len(listing.model_dump_json())
        if len(found) > limits.LISTED_FILES or size > _LISTED_BYTES:
            raise invalid("path", f"a listing may have at most {limits.LISTED_FILES} entries")
        if listing.position is not None:
            if not listing.items:
                raise invalid_reply()
            pending.append((folder, listing.position, level))
        if level < depth:
            pending += [(e.path, 0, level + 1) for e in listing.items if e.type == "directory"]
    return sorted(found, key=lambda entry: entry.path.split("/"))
