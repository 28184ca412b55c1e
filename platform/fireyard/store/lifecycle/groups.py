"""Reading a group: the sandboxes that one fork or one batch creates together.

A group's id is that of its first sandbox, and is in the column `fork_id`.
"""

from typing import TypeVar

from fireyard.model.fields import Model
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import ROWS, ListedSandbox, SandboxRow

Part = TypeVar("Part", bound=Model)


class Member(Model):
    """What can differ between the sandboxes of a group while they start. See `SandboxRow`."""

    id: str
    organisation_id: str
    state: State
    generation: int
    sequence: int
    egress_changes: int
    host: str
    host_url: str
    host_is_lost: bool


async def list_members(database: Database, group_id: str) -> list[Member]:
    """Return the group's sandboxes, in order."""
    return await _list_as(database, Member, group_id)


async def list_infos(database: Database, group_id: str) -> list[ListedSandbox]:
    """Return the group's sandboxes as the API shows them, in order."""
    return await _list_as(database, ListedSandbox, group_id)


async def _list_as(database: Database, kind: type[Part], group_id: str) -> list[Part]:
    """Read only the columns that `kind` has."""
    query = f"""SELECT {", ".join(kind.model_fields)} FROM ({ROWS}) AS member
        WHERE fork_id = :group_id ORDER BY id"""
    return await database.all(kind, query, group_id=group_id)


async def list_rows(database: Database, group_id: str) -> list[SandboxRow]:
    """Return the whole rows of the group's sandboxes, in order."""
    query = f"{ROWS} WHERE sandbox.fork_id = :group_id ORDER BY sandbox.id"
    return await database.all(SandboxRow, query, group_id=group_id)


async def find_unstarted(database: Database, group_id: str) -> SandboxRow | None:
    """Return a sandbox of the group that is still creating, with unchanged settings if possible."""
    query = f"""{ROWS} WHERE sandbox.id = (
        SELECT id FROM sandboxes WHERE fork_id = :group_id AND state = 'creating'
        ORDER BY egress_changes LIMIT 1
    )"""
    return await database.one(SandboxRow, query, group_id=group_id)
