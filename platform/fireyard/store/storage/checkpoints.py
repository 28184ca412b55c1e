"""Checkpoints: named snapshots that can outlive their sandbox."""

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
        coalesce(object.bytes, snapshot.bytes) AS stored_bytes, snapshot.traits
    FROM checkpoints AS checkpoint
    JOIN projects AS project ON project.id = checkpoint.project_id
    JOIN template_releases AS template ON template.id = checkpoint.release_id
    JOIN snapshots AS snapshot ON snapshot.id = checkpoint.snapshot_id
    LEFT JOIN stored_objects AS object ON object.id = snapshot.id"""
_VISIBLE = """checkpoint.organisation_id = :organisation_id
    AND (:is_admin OR checkpoint.project_id = :project_id)"""


class CheckpointRow(CheckpointInfo):
    """A checkpoint, with all that is needed to start a sandbox from it."""

    snapshot_id: str
    release_id: str
    release: TemplateVersion
    env: dict[str, str]
    volumes: list[MountedVolume]

    @property
    def size(self) -> MachineSize:
        """Return the vCPUs, memory and disk of the sandbox that was saved."""
        return MachineSize(vcpus=self.vcpus, memory_mib=self.memory_mib, disk_mib=self.disk_mib)

    @property
    def source(self) -> SandboxSource:
        """Return the checkpoint as the source of a new sandbox."""
        return SandboxSource(
            template=self.template,
            release_id=self.release_id,
            release=self.release,
            size=self.size,
            env=self.env,
            snapshot_id=self.snapshot_id,
            volumes=self.volumes,
        )


async def add(database: Database, sandbox: SandboxRow, checkpoint_id: str, name: str) -> None:
    """Make the sandbox's last save a checkpoint. Only the periodic checkpoint is ever replaced."""
    await database.value(
        """INSERT INTO checkpoints (
            id, name, sandbox, organisation_id, project_id, snapshot_id, template, release_id,
            vcpus, memory_mib, disk_mib, env, volumes
        ) SELECT :checkpoint_id, :name, id, organisation_id, project_id, snapshot_id, template,
            release_id, vcpus, memory_mib, disk_mib, env, as_copies(volumes)
        FROM sandboxes WHERE id = :sandbox_id AND sequence = :sequence FOR NO KEY UPDATE
        ON CONFLICT (sandbox, name) DO UPDATE
        SET snapshot_id = excluded.snapshot_id, env = excluded.env, created_at = now(),
            vcpus = excluded.vcpus, memory_mib = excluded.memory_mib, disk_mib = excluded.disk_mib
        WHERE excluded.name = :periodic""",
        sandbox_id=sandbox.id,
        sequence=sandbox.sequence,
        checkpoint_id=checkpoint_id,
        name=name,
        periodic=PERIODIC_CHECKPOINT,
    )


async def take_name(database: Database, checkpoint: CheckpointRow, name: str) -> None:
    """Rename a checkpoint. Call this in a transaction.

    If another checkpoint of the same sandbox has the name, that checkpoint is renamed to its id.
    """
    await database.value(
        "SELECT 1 FROM sandboxes WHERE id = :sandbox_id FOR NO KEY UPDATE",
        sandbox_id=checkpoint.sandbox,
    )
    statement = "UPDATE checkpoints SET name = id WHERE sandbox = :sandbox_id AND name = :name"
    await database.value(statement, sandbox_id=checkpoint.sandbox, name=name)
    await database.value(
        "UPDATE checkpoints SET name = :name WHERE id = :checkpoint_id",
        checkpoint_id=checkpoint.id,
        name=name,
    )


async def delete(database: Database, checkpoint_id: str) -> None:
    """Delete a checkpoint. Raises if its sandbox is in quarantine."""
    quarantined_id = await database.value(
        """WITH quarantined AS (
            SELECT sandbox FROM checkpoints JOIN sandboxes ON sandboxes.id = sandbox
            WHERE checkpoints.id = :checkpoint_id AND quarantine IS NOT NULL
        ), deleted AS (
            DELETE FROM checkpoints
            WHERE id = :checkpoint_id AND NOT EXISTS (SELECT FROM quarantined)
        ) SELECT sandbox FROM quarantined""",
        checkpoint_id=checkpoint_id,
    )
    if quarantined_id:
        raise quarantined_error(quarantined_id)


async def delete_periodic(database: Database, sandbox_id: str) -> None:
    """Delete a sandbox's periodic checkpoint, the only kind that does not outlive its sandbox."""
    statement = "DELETE FROM checkpoints WHERE sandbox = :sandbox_id AND name = :name"
    await database.value(statement, sandbox_id=sandbox_id, name=PERIODIC_CHECKPOINT)


async def find_in_sandbox(database: Database, sandbox_id: str, name: str) -> CheckpointRow | None:
    """Return the sandbox's checkpoint of that name."""
    query = f"{_ROWS} WHERE checkpoint.sandbox = :sandbox_id AND checkpoint.name = :name"
    return await database.one(CheckpointRow, query, sandbox_id=sandbox_id, name=name)


async def count_in_sandbox(database: Database, sandbox_id: str) -> int:
    """Count a sandbox's checkpoints, apart from the periodic checkpoint."""
    query = "SELECT count(*) FROM checkpoints WHERE sandbox = :sandbox_id AND name <> :periodic"
    return int(await database.value(query, sandbox_id=sandbox_id, periodic=PERIODIC_CHECKPOINT))


async def find_candidates(
    database: Database, caller: Caller, id_or_name: str
) -> list[CheckpointRow]:
    """Return at most two matches: first by id, and then the project's newest of that name."""
    return await database.all(
        CheckpointRow,
        f"""{_ROWS} WHERE {_VISIBLE} AND (
            checkpoint.id = :id_or_name
            OR checkpoint.project_id = :project_id AND checkpoint.name = :id_or_name
        ) ORDER BY checkpoint.id <> :id_or_name, checkpoint.created_at DESC LIMIT 2""",
        organisation_id=caller.organisation_id,
        is_admin=caller.is_admin,
        project_id=caller.project_id,
        id_or_name=id_or_name,
    )


async def list_for_platform(database: Database, id_or_name: str) -> list[CheckpointRow]:
    """Return the checkpoint with that id, and then the operator's of that name, newest first.

    This checks no access, so it is only for the platform's own use.
    """
    return await database.all(
        CheckpointRow,
        f"""{_ROWS} WHERE checkpoint.id = :id_or_name OR checkpoint.name = :id_or_name
            AND checkpoint.organisation_id = (SELECT id FROM organisations WHERE is_operator)
        ORDER BY checkpoint.id <> :id_or_name, checkpoint.created_at DESC LIMIT 100""",
        id_or_name=id_or_name,
    )


async def list_visible(
    database: Database,
    caller: Caller,
    sandbox_id: str | None,
    before: tuple[datetime, str],
    limit: int,
    name: str | None = None,
    with_periodic: bool = True,
) -> list[CheckpointRow]:
    """Return a page of the checkpoints that the caller may see, newest first."""
    before_time, before_id = before
    return await database.page(
        CheckpointRow,
        f"""{_ROWS} WHERE {_VISIBLE}
            AND checkpoint.sandbox = coalesce(:sandbox_id, checkpoint.sandbox)
            AND coalesce(:name IN (checkpoint.id, checkpoint.name), true)
            AND (:with_periodic OR checkpoint.name <> :periodic)
            AND (checkpoint.created_at, checkpoint.id) < (:before_time, :before_id)
        ORDER BY checkpoint.created_at DESC, checkpoint.id DESC LIMIT :limit""",
        organisation_id=caller.organisation_id,
        is_admin=caller.is_admin,
        project_id=caller.project_id,
        sandbox_id=sandbox_id,
        before_time=before_time,
        before_id=before_id,
        limit=limit,
        name=name,
        with_periodic=with_periodic,
        periodic=PERIODIC_CHECKPOINT,
    )
