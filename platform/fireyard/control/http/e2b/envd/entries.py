"""Files, with the details that only E2B's API tells."""

import stat
from datetime import datetime
from typing import Literal

from pydantic import NonNegativeInt

from fireyard.control.guest.client import Guest, read_reply, senseless_reply
from fireyard.control.http.e2b.common.wire import Json, invalid
from fireyard.model import limits
from fireyard.model.errors import Code, NotFoundError
from fireyard.model.fields import Model
from fireyard.model.files import FileEntry

_FORMATS = {"file": stat.S_IFREG, "directory": stat.S_IFDIR, "symlink": stat.S_IFLNK}
_LISTED_BYTES = 64 * limits.MIB


class Entry(FileEntry):
    uid: NonNegativeInt
    gid: NonNegativeInt
    accessed_at: datetime
    changed_at: datetime
    real_path: str | None
    leads_to: Literal["file", "directory"] | None
    labels: dict[str, str]

    def as_message(self) -> Json:
        """A link has its target's type: the oldest clients drop entries of any other."""
        kind = self.leads_to or ("file" if self.type == "other" else self.type)
        described = {
            "name": self.name,
            "type": f"FILE_TYPE_{kind.upper()}",
            "path": self.path,
            "size": self.size,
            "mode": self.mode & 0o777,
            "permissions": stat.filemode(_FORMATS.get(self.type, 0) | self.mode),
            "owner": self.owner,
            "group": self.group,
            "modifiedTime": self.modified_at.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "metadata": self.labels,
        }
        link = {"isSymlink": True, "symlinkTarget": self.real_path}
        return described | (link if self.real_path else {})


class _Listing(Model):
    items: list[Entry]
    position: int | None


async def describe(guest: Guest, path: str, user: str) -> Entry:
    reply = await guest.call("file.describe", path=guest.locate(path), user=user, in_detail=True)
    return read_reply(Entry, reply)


async def find(guest: Guest, path: str, user: str) -> Entry | None:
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
    changes = {"uid": uid, "gid": gid, "mode": mode, "labels": labels or {}}
    await guest.call("file.change", b"", path=guest.locate(path), user=user, **changes)


async def walk(guest: Guest, top: str, user: str, depth: int) -> list[Entry]:
    """By name, each folder followed by what is in it. Links below the top are not followed."""
    found: list[Entry] = []
    pending: list[tuple[str, int, int]] = [(guest.locate(top), 0, 1)]
    size = 0
    while pending:
        folder, position, level = pending.pop()
        try:
            reply = await guest.call(
                "file.list",
                path=folder,
                user=user,
                position=position,
                limit=limits.PAGE_ITEMS,
                in_detail=True,
            )
        except NotFoundError as error:
            if level == 1 or error.code != Code.FILE_NOT_FOUND:
                raise
            continue
        listing = read_reply(_Listing, reply)
        found += listing.items
        size += len(listing.model_dump_json())
        if len(found) > limits.LISTED_FILES or size > _LISTED_BYTES:
            raise invalid("path", f"a listing may have {limits.LISTED_FILES} entries")
        if listing.position is not None:
            if not listing.items:
                raise senseless_reply()
            pending.append((folder, listing.position, level))
        if level < depth:
            pending += [(e.path, 0, level + 1) for e in listing.items if e.type == "directory"]
    return sorted(found, key=lambda entry: entry.path.split("/"))
