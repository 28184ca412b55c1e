"""envd's `filesystem.Filesystem` service: directory watches, streamed or polled."""

import posixpath
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from fireyard.control.http.e2b.common import connect
from fireyard.control.http.e2b.common.wire import Body, Json
from fireyard.control.http.e2b.envd import entries
from fireyard.control.http.e2b.envd.dependencies import AStream, EnvdRequest, TheEnvdRequest
from fireyard.control.http.e2b.envd.filesystem import AtPath
from fireyard.model import limits
from fireyard.model.errors import Code, GuestError, NotFoundError
from fireyard.model.guest_protocol.files import WatchEvents, WatchOpen, WatchRead, WatchTake
from fireyard.model.guest_protocol.streams import StreamRelease
from fireyard.model.ids import new_id

router = APIRouter(prefix="/filesystem.Filesystem")

_UNPOLLED_SECONDS = 24 * 3600
_ENTRIES_BYTES = 16 * limits.MIB
# An upload arrives here in one step, and is reported in the steps that E2B takes for it.
_EVENT_TYPES = {
    "made": ["CREATE"],
    "moved_in": ["CREATE"],
    "found_file": ["CREATE", "WRITE"],
    "uploaded": ["CREATE", "CHMOD", "WRITE"],
    "replaced": ["WRITE"],
    "written": ["WRITE"],
    "attributes": ["CHMOD"],
    "deleted": ["REMOVE"],
    "moved_out": ["RENAME"],
}


class Watch(AtPath):
    """A request to watch a directory."""

    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = Field(False, description="Ignored: volumes are local disks.")


class SelectWatcher(Body):
    """A request about a polled watcher."""

    watcher_id: Annotated[str, Field(max_length=64)]


@router.post("/WatchDir")
async def watch_directory(
    http: Request, envd: TheEnvdRequest, stream: AStream, timeout_ms: connect.TimeoutMs = None
) -> Response:
    """Stream a directory's changes."""
    body = await connect.read_message(http, Watch)
    stream.is_held_by_agent = True
    await _open(envd, body, stream.id, stream.lease_seconds)

    async def events() -> AsyncIterator[Json | None]:
        yield {"start": {}}
        offset = 0
        while True:
            stream.require_authorised()
            changes = await stream.guest.call_if_awake(
                WatchRead(stream=stream.id, offset=offset, wait=stream.wait_seconds)
            )
            if changes:
                offset += len(changes.events)
                for event in await _translate(envd, changes, body.include_entry):
                    yield {"filesystem": event}
            yield None

    return connect.stream_response(stream, events(), {"keepalive": {}}, timeout_ms)


@router.post("/CreateWatcher")
async def create_watcher(envd: TheEnvdRequest, body: Watch) -> Json:
    """Create a polled watcher. Only the agent stores it, so its id encodes `include_entry`."""
    watcher_id = ("e" if body.include_entry else "w") + new_id()
    await _open(envd, body, watcher_id, _UNPOLLED_SECONDS)
    return {"watcherId": watcher_id}


@router.post("/GetWatcherEvents")
async def poll_watcher(envd: TheEnvdRequest, body: SelectWatcher) -> Json:
    """Return the changes since the last poll."""
    try:
        changes = await envd.guest.call_once(WatchTake(stream=body.watcher_id))
    except GuestError as error:
        if error.code != Code.STREAM_LOST:
            raise
        raise NotFoundError(
            Code.STREAM_LOST, "There is no such watcher. Create a new one."
        ) from error
    return {"events": await _translate(envd, changes, body.watcher_id.startswith("e"))}


@router.post("/RemoveWatcher")
async def remove_watcher(envd: TheEnvdRequest, body: SelectWatcher) -> Json:
    """Remove a polled watcher."""
    await envd.guest.call(StreamRelease(stream=body.watcher_id, linger_seconds=0))
    return {}


async def _open(envd: EnvdRequest, body: Watch, name: str, lease_seconds: float) -> None:
    await envd.guest.call_once(
        WatchOpen(
            stream=name,
            lease_seconds=lease_seconds,
            path=envd.guest.locate(body.path),
            user=envd.file_user,
            recursive=body.recursive,
        )
    )


async def _translate(envd: EnvdRequest, changes: WatchEvents, with_entries: bool) -> list[Json]:
    events: list[Json] = []
    bytes_left = _ENTRIES_BYTES
    for change in changes.events:
        if change.cause not in _EVENT_TYPES:
            detail = "Changes came too fast, and some were missed. List the directory again."
            raise GuestError(Code.GUEST_ERROR, detail)
        event: Json = {"name": change.path}
        if with_entries and bytes_left > 0 and change.cause not in ("deleted", "moved_out"):
            path = posixpath.join(changes.root, change.path)
            if entry := await entries.find(envd.guest, path, envd.file_user):
                event["entry"] = entries.to_message(entry)
                bytes_left -= len(entry.model_dump_json()) * len(_EVENT_TYPES[change.cause])
        events += [event | {"type": f"EVENT_TYPE_{kind}"} for kind in _EVENT_TYPES[change.cause]]
    return events
