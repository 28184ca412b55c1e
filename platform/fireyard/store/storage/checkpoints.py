from datetime import datetime

from fireyard.model.sandboxes import MachineSize
from fireyard.model.snapshots import PERIODIC_CHECKPOINT, CheckpointInfo
from fireyard.model.templates import TemplateVersion
from fireyard.model.volumes import MountedVolume
from fireyard.store.database import Database
from fireyard.store.lifecycle.inserts import SandboxSource
from fireyard.store.lifecycle.sandbox_rows import SandboxRow, quarantined_error
from fireyard.store.tenancy.keys import Caller

_ROWS = """
    SELECT checkpoint.*, project.name AS project, template.release,
        snapshot.bytes AS stored_bytes, snapshot.traits
    FROM checkpoints AS checkpoint
    JOIN projects AS project ON project.id = checkpoint.project_id
    JOIN template_releases AS template ON template.id = checkpoint.release_id
    JOIN snapshots AS snapshot ON snapshot.id = checkpoint.snapshot_id"""
_VISIBLE = "checkpoint.organisation_id = $1 AND ($2 OR checkpoint.project_id = $3)"


class CheckpointRow(CheckpointInfo):
    snapshot_id: str
    release_id: str
    release: TemplateVersion
    env: dict[str, str]
    volumes: list[MountedVolume]

    @property
    def size(self) -> MachineSize:
        return MachineSize(vcpus=self.vcpus, memory_mib=self.memory_mib, disk_mib=self.disk_mib)

    @property
    def origin(self) -> SandboxSource:
        return SandboxSource(
            *(self.template, self.release_id, self.release, self.size),
            *(self.env, self.snapshot_id, self.volumes),
        )


async def add(database: Database, sandbox: SandboxRow, checkpoint_id: str, name: str) -> None:
    """Name the sandbox's last durable point. Only the periodic checkpoint is ever replaced."""
    await database.value(
        """INSERT INTO checkpoints (
            id, name, sandbox, organisation_id, project_id, snapshot_id, template, release_id,
            vcpus, memory_mib, disk_mib, env, volumes
        ) SELECT $3, $4, id, organisation_id, project_id, snapshot_id, template, release_id,
            vcpus, memory_mib, disk_mib, env, as_copies(volumes)
        FROM sandboxes WHERE id = $1 AND sequence = $2 FOR NO KEY UPDATE
        ON CONFLICT (sandbox, name) DO UPDATE
        SET snapshot_id = excluded.snapshot_id, env = excluded.env, created_at = now()
        WHERE excluded.name = $5""",
        *(sandbox.id, sandbox.sequence, checkpoint_id, name, PERIODIC_CHECKPOINT),
    )


async def take_name(database: Database, checkpoint: CheckpointRow, name: str) -> None:
    """One of its sandbox's that had the name stays, under its id. It needs a transaction."""
    await database.value(
        "SELECT 1 FROM sandboxes WHERE id = $1 FOR NO KEY UPDATE", checkpoint.sandbox
    )
    statement = "UPDATE checkpoints SET name = id WHERE sandbox = $1 AND name = $2"
    await database.value(statement, checkpoint.sandbox, name)
    await database.value("UPDATE checkpoints SET name = $2 WHERE id = $1", checkpoint.id, name)


async def delete(database: Database, checkpoint_id: str) -> None:
    """Raises if it is of a sandbox in quarantine."""
    held_by = await database.value(
        """WITH held AS (
            SELECT sandbox FROM checkpoints JOIN sandboxes ON sandboxes.id = sandbox
            WHERE checkpoints.id = $1 AND quarantine IS NOT NULL
        ), deleted AS (DELETE FROM checkpoints WHERE id = $1 AND NOT EXISTS (SELECT FROM held))
        SELECT sandbox FROM held""",
        checkpoint_id,
    )
    if held_by:
        raise quarantined_error(held_by)


async def find_in_sandbox(database: Database, sandbox_id: str, name: str) -> CheckpointRow | None:
    query = f"{_ROWS} WHERE checkpoint.sandbox = $1 AND checkpoint.name = $2"
    return await database.one(CheckpointRow, query, sandbox_id, name)


async def count_in_sandbox(database: Database, sandbox_id: str) -> int:
    query = "SELECT count(*) FROM checkpoints WHERE sandbox = $1"
    return int(await database.value(query, sandbox_id))


async def find_candidates(
    database: Database, caller: Caller, id_or_name: str
) -> list[CheckpointRow]:
    """At most two, the one with that id first, then the newest of that name in the project."""
    return await database.all(
        CheckpointRow,
        f"""{_ROWS} WHERE {_VISIBLE}
            AND (checkpoint.id = $4 OR checkpoint.project_id = $3 AND checkpoint.name = $4)
        ORDER BY checkpoint.id <> $4, checkpoint.created_at DESC LIMIT 2""",
        *(caller.organisation_id, caller.is_admin, caller.project_id, id_or_name),
    )


async def list_for_platform(database: Database, id_or_name: str) -> list[CheckpointRow]:
    """The one with that id, whoever owns it; and then the operator's of that name, newest first."""
    return await database.all(
        CheckpointRow,
        f"""{_ROWS} WHERE checkpoint.id = $1 OR checkpoint.name = $1
            AND checkpoint.organisation_id = (SELECT id FROM organisations WHERE is_operator)
        ORDER BY checkpoint.id <> $1, checkpoint.created_at DESC LIMIT 100""",
        id_or_name,
    )


async def list_visible(
    database: Database,
    caller: Caller,
    sandbox_id: str | None,
    before: tuple[datetime, str],
    limit: int,
    name: str | None = None,
) -> list[CheckpointRow]:
    return await database.page(
        CheckpointRow,
        f"""{_ROWS} WHERE {_VISIBLE} AND checkpoint.sandbox = coalesce($4, checkpoint.sandbox)
            AND coalesce($8 IN (checkpoint.id, checkpoint.name), true)
            AND (checkpoint.created_at, checkpoint.id) < ($5, $6)
        ORDER BY checkpoint.created_at DESC, checkpoint.id DESC LIMIT $7""",
        *(caller.organisation_id, caller.is_admin, caller.project_id, sandbox_id, *before, limit),
        name,
    )
