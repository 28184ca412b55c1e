"""A sandbox's row, and the two ways in which statements come by one."""

from datetime import datetime
from typing import Literal, Self

import asyncpg
from pydantic import model_validator

from fireyard.model.e2b import E2bSettings
from fireyard.model.errors import (
    Code,
    ConflictError,
    NotFoundError,
    RateLimitError,
    UnavailableError,
)
from fireyard.model.fields import Model
from fireyard.model.network import NetworkPolicy
from fireyard.model.sandboxes import MachineSize, SandboxInfo, State
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.tenancy.keys import Caller

RESIDENT = (State.RUNNING, State.PAUSED)
EGRESS_VERSION = "sandbox.egress_changes + project.egress_changes + organisation.egress_changes"

Operation = Literal[
    "create", "pause", "unpause", "save", "suspend", "release", "resume", "stop", "delete", "move"
]


class OperationDetail(Model):
    is_durable: bool = True
    checkpoint_id: str | None = None
    checkpoint_name: str | None = None
    from_disk: bool = False
    is_forced: bool = False
    """The save must go ahead even if the guest does not flush its disks."""


class ListedSandbox(SandboxInfo):
    """What a list shows of a row. It leaves out `env` and the template, which can be large."""

    host: str
    """The last one, if it holds none."""
    host_is_lost: bool
    holds_host: bool

    @model_validator(mode="after")
    def _say_if_its_host_is_lost(self) -> Self:
        if self.host_is_lost and self.holds_host and self.state in (*RESIDENT, State.SUSPENDED):
            vars(self)["reason"] = f"Its host, {self.host}, is lost. It may yet come back."
        return self


class SandboxRow(ListedSandbox):
    organisation: str
    organisation_id: str
    project_id: str
    host_url: str
    generation: int
    next_host: str | None
    copy_generation: int
    sequence: int
    timeline: int
    release_id: str
    release: TemplateVersion
    env: dict[str, str]
    operation: Operation | None
    operation_detail: OperationDetail
    snapshot_id: str | None
    pending_snapshot_id: str | None
    left_disk: bool
    """The sandbox has failed, and its disk is still on its host."""
    disk_snapshot_id: str | None
    """The stored copy of the disk that a failed sandbox left."""
    fork_id: str | None
    last_rollback_key: str | None
    request_fingerprint: str
    network_ceiling: NetworkPolicy | None
    egress_version: int
    egress_version_in_force: int
    idle_seconds: float
    may_keep_awake: bool
    may_save: bool
    e2b: E2bSettings | None
    suspends_at: datetime | None
    has_expired: bool
    has_lapsed: bool
    """Its `suspends_at` has passed."""

    @property
    def is_awake(self) -> bool:
        return self.state == State.RUNNING and self.operation in (None, "save")

    @property
    def is_egress_behind(self) -> bool:
        return self.state in RESIDENT and self.egress_version_in_force < self.egress_version

    @property
    def writes_volumes(self) -> bool:
        return any(volume.is_written_back for volume in self.volumes)

    @property
    def size(self) -> MachineSize:
        return MachineSize(vcpus=self.vcpus, memory_mib=self.memory_mib, disk_mib=self.disk_mib)

    def is_visible_to(self, caller: Caller) -> bool:
        return caller.may_see(self.organisation_id, self.project_id)


def _rows_of(sandboxes: str) -> str:
    return f"""
        SELECT sandbox.*, project.name AS project, template.release,
            organisation.name AS organisation,
            host.url AS host_url, host.lost_at IS NOT NULL AS host_is_lost,
            organisation.network_ceiling, {EGRESS_VERSION} AS egress_version,
            extract(epoch FROM now() - sandbox.active_at) AS idle_seconds,
            sandbox.expires_at < now() IS TRUE AS has_expired,
            sandbox.suspends_at <= now() IS TRUE AS has_lapsed,
            sandbox.save_again_at > now() IS NOT TRUE AS may_save, snapshot.created_at AS saved_at
        FROM {sandboxes} AS sandbox
        JOIN projects AS project ON project.id = sandbox.project_id
        JOIN organisations AS organisation ON organisation.id = sandbox.organisation_id
        JOIN hosts AS host ON host.name = sandbox.host
        JOIN template_releases AS template ON template.id = sandbox.release_id
        LEFT JOIN snapshots AS snapshot
            ON snapshot.id = sandbox.snapshot_id AND snapshot.sha256 IS NOT NULL"""


ROWS = _rows_of("sandboxes")


def quarantined_error(sandbox_id: str) -> ConflictError:
    detail = f"Sandbox {sandbox_id} is in quarantine. It is kept as it is until it is released."
    return ConflictError(Code.SANDBOX_QUARANTINED, detail)


async def change_all(
    database: Database, statement: str, *arguments: object, after: str | None = None
) -> list[SandboxRow]:
    """`after` is a named statement, `name AS (...)`, whose rows this one uses."""
    steps = ", ".join(filter(None, [after, f"changed AS ({statement} RETURNING sandboxes.*)"]))
    query = f"WITH {steps} {_rows_of('changed')}"
    try:
        return await database.all(SandboxRow, query, *arguments)
    except asyncpg.CheckViolationError as error:
        match error.constraint_name:
            case "organisation_quota":
                raise RateLimitError(
                    Code.QUOTA_EXCEEDED,
                    f"This would pass the organisation's quota of {error.detail}. "
                    "Suspend or delete a sandbox, or ask an operator to raise the quota.",
                ) from error
            case "host_capacity":
                raise UnavailableError(Code.NO_CAPACITY, f"Host {error.detail} is full.") from error
            case "snapshot_is_kept":
                detail = "What it was to start from has just been deleted."
                raise NotFoundError(Code.CHECKPOINT_NOT_FOUND, detail) from error
            case "not_quarantined":
                raise quarantined_error(str(error.detail)) from error
            case "volume_exists":
                detail = f"Volume {error.detail} has just been deleted."
                raise NotFoundError(Code.VOLUME_NOT_FOUND, detail, "volumes") from error
            case "volume_is_free":
                detail = f"{error.detail} Delete that sandbox first, or use a clone of the volume."
                raise ConflictError(Code.VOLUME_IN_USE, detail, "volumes") from error
        raise


async def change(database: Database, statement: str, *arguments: object) -> SandboxRow | None:
    return next(iter(await change_all(database, statement, *arguments)), None)
