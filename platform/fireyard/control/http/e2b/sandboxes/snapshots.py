"""Routes for E2B's snapshots, which Fireyard stores as checkpoints."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BeforeValidator, Field

from fireyard.control.http.e2b.common.dependencies import TheCaller, TheSandbox
from fireyard.control.http.e2b.common.wire import Body, Json, invalid, items_of, only
from fireyard.control.http.e2b.sandboxes.routes import NewestFirst
from fireyard.control.http.e2b.templates.names import E2B_DEFAULT_TAG
from fireyard.control.http.shared.dependencies import IdempotencyKey, TheServices
from fireyard.control.http.shared.queries import cursor_after, page
from fireyard.model.fields import Name
from fireyard.model.snapshots import PERIODIC_CHECKPOINT
from fireyard.store.images import templates
from fireyard.store.storage import checkpoints

router = APIRouter()


def _plain(name: object) -> object:
    return name.lower().removesuffix(f":{E2B_DEFAULT_TAG}") if isinstance(name, str) else name


_Name = Annotated[Name, BeforeValidator(_plain)]


class NewSnapshot(Body):
    """A request to take a snapshot."""

    name: _Name | None = None
    memory: Annotated[bool, only(True)] = True


class SnapshotQuery(NewestFirst):
    """The filters for listing snapshots."""

    sandbox: Name | None = Field(None, alias="sandboxID")
    name: _Name | None = None


@router.post("/sandboxes/{sandbox_id}/snapshots", status_code=201)
async def create_snapshot(
    services: TheServices,
    sandbox: TheSandbox,
    body: NewSnapshot | None = None,
    key: IdempotencyKey = None,
) -> Json:
    """Take a snapshot. A name that is already in use moves to the new snapshot."""
    database, name = services.database, body.name if body else None
    if name and (
        name == PERIODIC_CHECKPOINT or await templates.resolve(database, name, sandbox.project_id)
    ):
        raise invalid("name", f"{name!r} is reserved or names a template. Choose another name")
    made = await services.checkpoints.create(sandbox, None, key)
    if name:
        async with database.transaction() as transaction:
            await checkpoints.take_name(transaction, made, name)
    return _describe(made.id, name or made.id)


@router.get("/snapshots")
async def list_snapshots(
    services: TheServices,
    caller: TheCaller,
    query: Annotated[SnapshotQuery, Query()],
    response: Response,
) -> list[Json]:
    """List snapshots, newest first."""
    found = await checkpoints.list_visible(
        services.database,
        caller,
        query.sandbox,
        query.before,
        query.limit + 1,
        query.name,
        with_periodic=False,
    )
    listed = page(found, query.limit, lambda last: cursor_after(last.created_at, last.id))
    return [_describe(item.id, item.name) for item in items_of(listed, response)]


def _describe(checkpoint_id: str, name: str) -> Json:
    return {"snapshotID": checkpoint_id, "names": [] if name == checkpoint_id else [name]}
