"""Routes for a sandbox's command log, its steps, and the differences between steps."""

import posixpath
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import AfterValidator, Field

from fireyard.control.builds.access import require_may_use
from fireyard.control.history.reading import DiffRequest, require_own_project
from fireyard.control.http.shared.dependencies import TheCaller, TheServices
from fireyard.control.http.shared.queries import Limit, NumberedQuery, QueryString, page
from fireyard.control.sandboxes.checks import require_not_quarantined
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.model import limits
from fireyard.model.fields import GuestPath, Page, StepNumber
from fireyard.model.history import FileChange, LoggedCommand, Step
from fireyard.store.history import command_log, steps
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

router = APIRouter(prefix="/v1/sandboxes/{sandbox_id}", tags=["history"])


def _normalise(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("give an absolute path, such as /home/user")
    return "/" + posixpath.normpath(path).lstrip("/")


class StepQuery(QueryString):
    """Pagination for steps."""

    cursor: StepNumber = Field(0, description="The number of the first step to list.")
    limit: Limit = 100


class DiffQuery(QueryString):
    """The steps to compare, and the page of the result."""

    first: StepNumber = Field(0, alias="from")
    to: StepNumber | None = Field(None, description="The default is the current step.")
    path: Annotated[GuestPath, AfterValidator(_normalise)] = Field(
        "/", description="Compare only this file or directory."
    )
    patch: bool = Field(False, description="Add a unified diff of each text file.")
    cursor: Annotated[int, Field(ge=0, le=limits.DIFF_FILES)] = 0
    limit: Limit = limits.PAGE_ITEMS


async def _own_sandbox(services: TheServices, caller: TheCaller, sandbox_id: str) -> SandboxRow:
    sandbox = await find_sandbox(services.database, caller, sandbox_id, or_deleted=True)
    require_own_project(caller, sandbox)
    await require_may_use(services.database, caller, sandbox)
    return sandbox


OwnSandbox = Annotated[SandboxRow, Depends(_own_sandbox)]


@router.get("/command-log")
async def list_logged_commands(
    services: TheServices, sandbox: OwnSandbox, query: Annotated[NumberedQuery, Query()]
) -> Page[LoggedCommand]:
    """List every command that was run in a sandbox, oldest first.

    This does not wake the sandbox, and works after a rollback or a delete.
    """
    if query.cursor is None:
        await services.command_log.try_refresh(sandbox)
    found = await command_log.list_after(
        services.database, sandbox.id, query.cursor or 0, query.limit + 1
    )
    listed = page(found, query.limit, lambda entry: str(entry.number))
    return Page(items=list(listed.items), next_cursor=listed.next_cursor)


@router.get("/history")
async def list_steps(
    services: TheServices, sandbox: OwnSandbox, query: Annotated[StepQuery, Query()]
) -> Page[Step]:
    """List a sandbox's steps, oldest first. The list is empty unless the sandbox has `history`.

    This does not wake the sandbox, and works after a delete.
    """
    await services.history_reader.bring_up_to_date(sandbox)
    found = await steps.list_from(services.database, sandbox.id, query.cursor, query.limit + 1)
    listed = page(found, query.limit, lambda last: str(last.step + 1))
    items = await services.history_reader.with_egress(sandbox, listed.items)
    return Page(items=items, next_cursor=listed.next_cursor)


@router.delete("/history", status_code=204)
async def delete_steps(services: TheServices, sandbox: OwnSandbox) -> None:
    """Delete the snapshots and the output of a sandbox's steps so far, which frees their storage.

    The command log stays, and forks of the steps are not affected.
    """
    require_not_quarantined(sandbox)
    await steps.delete_all(services.database, sandbox.organisation_id, sandbox.id)


@router.get("/diff")
async def diff_steps(
    services: TheServices,
    caller: TheCaller,
    sandbox: OwnSandbox,
    query: Annotated[DiffQuery, Query()],
) -> Page[FileChange]:
    """List the files that were added, modified or removed between two steps.

    The root disk and the volumes are compared in a disposable VM. The sandbox is not involved.
    """
    request = DiffRequest(query.first, query.to, query.path, query.patch, query.cursor, query.limit)
    return await services.history_reader.diff(caller, sandbox, request)
