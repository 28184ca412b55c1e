"""Who has sandboxes on which hosts. These rows are small, because a query may cover the fleet."""

from fireyard.model.fields import Model
from fireyard.model.fleet import Move
from fireyard.store.database import Database
from fireyard.store.lifecycle.sandbox_rows import RESIDENT


class Resident(Model):
    """A running or paused sandbox, and its owner."""

    id: str
    organisation: str
    project: str
    host: str


async def list_moves(database: Database) -> list[Move]:
    """Return the moves that are under way."""
    return await database.all(
        Move,
        """SELECT id AS sandbox, host AS from_host, next_host AS to_host
        FROM sandboxes WHERE operation = 'move' ORDER BY id""",
    )


async def list_on(database: Database, hosts: list[str], organisation: str | None) -> list[Resident]:
    """Return the sandboxes on these hosts. An `organisation` of None matches every sandbox."""
    return await database.all(
        Resident,
        """SELECT sandbox.id, host, organisation.name AS organisation, project.name AS project
        FROM sandboxes AS sandbox
        JOIN organisations AS organisation ON organisation.id = sandbox.organisation_id
        JOIN projects AS project ON project.id = sandbox.project_id
        WHERE holds_host AND host = ANY (:hosts) AND state = ANY (:resident)
            AND organisation.name = coalesce(:organisation, organisation.name)""",
        hosts=hosts,
        resident=RESIDENT,
        organisation=organisation,
    )
