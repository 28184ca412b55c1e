"""A sandbox's row: reading it with `ROWS`, and changing it with `change`."""

from datetime import datetime
from typing import Literal, Self

import asyncpg
from pydantic import model_validator

from fireyard.model.e2b import E2bSettings
from fireyard.model.errors import (
    QUOTA_IS_FULL,
    Code,
    ConflictError,
    NotFoundError,
    RateLimitError,
    UnavailableError,
)
from fireyard.model.fields import Model
from fireyard.model.network import NetworkPolicy
from fireyard.model.sandboxes import DEFAULT_CHECKPOINT_SECONDS, MachineSize, SandboxInfo, State
from fireyard.model.templates import TemplateVersion
from fireyard.store.database import Database
from fireyard.store.tenancy.keys import Caller

RESIDENT = (State.RUNNING, State.PAUSED)
EGRESS_VERSION = "sandbox.egress_changes + project.egress_changes + organisation.egress_changes"
CHECKPOINT_EVERY = f"""coalesce(
    checkpoint_every, CASE WHEN has_default_saves THEN {DEFAULT_CHECKPOINT_SECONDS} END
)"""
SAVED_AT = "greatest(snapshot.created_at, snapshot.current_at)"

Operation = Literal[
    "create", "pause", "unpause", "save", "suspend", "release", "resume", "stop", "delete", "move"
]


class OperationDetail(Model):
    """The arguments of the recorded operation, so that any replica can finish it."""

    is_durable: bool = True
    """The snapshot is stored, and becomes the sandbox's last save."""
    checkpoint_id: str | None = None
    checkpoint_name: str | None = None
    from_disk: bool = False
    is_forced: bool = False
    """The save must go ahead even if the guest does not flush its disks."""
    automatic: Literal["background", "pre-copy"] | None = None
    """Set if no user asked for the save, which then counts against no quota."""


class TimeoutPolicy(Model):
    """What happens at a sandbox's timeout. See `fireyard.store.lifecycle.timeouts`."""

    timeout: int | None = None
    """The seconds that the sandbox gets when it runs again after the timeout."""
    pauses: bool = False
    """The sandbox is suspended at its timeout. Otherwise it is deleted."""
    paused_retention: int | None = None
    """The seconds from the timeout until a suspended sandbox is deleted. None means never."""
    boots: bool = False
    """After the current or next suspend, the sandbox boots from its disk, without its memory."""
    boots_after_timeout: bool = False
    """The value that `boots` returns to when the timeout restarts."""


class ListedSandbox(SandboxInfo):
    """What a list shows of a row. It leaves out `env` and the template, which can be large."""

    host: str
    """The sandbox's last host, if it holds no host now."""
    host_is_lost: bool
    holds_host: bool
    """The sandbox has room on its host, until the worker confirms that the VM is gone."""
    save_interval: int | None = None
    """`checkpoint_every`, or its default if release 0.1.0 created the sandbox."""

    @model_validator(mode="after")
    def _show_the_save_interval(self) -> Self:
        vars(self)["checkpoint_every"] = self.save_interval
        return self

    @model_validator(mode="after")
    def _say_if_its_host_is_lost(self) -> Self:
        if self.host_is_lost and self.holds_host and self.state in (*RESIDENT, State.SUSPENDED):
            vars(self)["reason"] = f"Its host, {self.host}, is lost. It may yet come back."
        return self


class SandboxRow(ListedSandbox):
    """A whole sandbox, with what is needed of its project, organisation, host and template."""

    organisation: str
    organisation_id: str
    project_id: str
    host_url: str
    generation: int
    """Rises with each new VM of the sandbox. Workers reject requests for an earlier one."""
    next_host: str | None
    """The destination of the current move, or else of the last move that failed."""
    copy_generation: int
    """The generation of the copy that the latest move began."""
    sequence: int
    """Rises with each change of state or operation, and so guards the next change."""
    timeline: int
    """The restore epoch. Rises whenever the sandbox goes back in time."""
    release_id: str
    release: TemplateVersion
    env: dict[str, str]
    operation: Operation | None
    operation_detail: OperationDetail
    snapshot_id: str | None
    """The last save, or the snapshot that the sandbox is being created from."""
    pending_snapshot_id: str | None
    """The snapshot that the current operation is making."""
    left_disk: bool
    """The sandbox has failed, and its disk is still on its host."""
    disk_snapshot_id: str | None
    """The stored copy of the disk that a failed sandbox left."""
    fork_id: str | None
    """The id of the first sandbox of this sandbox's fork or batch."""
    last_rollback_key: str | None
    request_fingerprint: str
    network_ceiling: NetworkPolicy | None
    """The organisation's maximum network policy."""
    is_locked_out: bool
    """The organisation is suspended."""
    egress_version: int
    egress_changes: int
    """The part of `egress_version` that counts the changes to this sandbox alone."""
    egress_version_in_force: int
    """The latest version of the egress settings that the host has confirmed."""
    idle_seconds: float
    may_keep_awake: bool
    """A `keep_awake` command has been started at some time. Only the guest knows if it runs."""
    may_save: bool
    """False during the backoff that follows a failed save."""
    e2b: E2bSettings | None
    """Only for the HTTP layer. The rest of control reads `timeout_policy`."""
    timeout_policy: TimeoutPolicy | None
    suspends_at: datetime | None
    has_expired: bool
    """`expires_at` has passed."""
    has_timed_out: bool
    """`suspends_at` has passed: the sandbox has timed out."""

    @property
    def is_awake(self) -> bool:
        """Return whether the guest is running, and no operation is about to stop it."""
        return self.state == State.RUNNING and self.operation in (None, "save")

    @property
    def is_cut_off(self) -> bool:
        """Return whether the sandbox gets no network and no credentials, whatever its settings."""
        return self.is_locked_out or self.quarantine is not None

    @property
    def is_egress_behind(self) -> bool:
        """Return whether the VM's host has yet to confirm the current egress settings."""
        return self.state in RESIDENT and self.egress_version_in_force < self.egress_version

    @property
    def writes_volumes(self) -> bool:
        """Return whether a save must also save a volume."""
        return any(volume.is_written_back for volume in self.volumes)

    @property
    def size(self) -> MachineSize:
        """Return the sandbox's vCPUs, memory and disk."""
        return MachineSize(vcpus=self.vcpus, memory_mib=self.memory_mib, disk_mib=self.disk_mib)

    def is_visible_to(self, caller: Caller) -> bool:
        """Return whether the caller's key may see this sandbox."""
        return caller.may_see(self.organisation_id, self.project_id)


def _rows_of(sandboxes: str) -> str:
    return f"""
        SELECT sandbox.*, project.name AS project, template.release,
            organisation.name AS organisation,
            host.url AS host_url, host.lost_at IS NOT NULL AS host_is_lost,
            organisation.network_ceiling, {EGRESS_VERSION} AS egress_version,
            organisation.suspension IS NOT NULL AS is_locked_out,
            extract(epoch FROM now() - sandbox.active_at) AS idle_seconds,
            sandbox.expires_at < now() IS TRUE AS has_expired,
            sandbox.suspends_at <= now() IS TRUE AS has_timed_out, sandbox.e2b AS timeout_policy,
            sandbox.save_again_at > now() IS NOT TRUE AS may_save, {SAVED_AT} AS saved_at,
            extract(epoch FROM now() - {SAVED_AT}) AS save_age_seconds,
            {CHECKPOINT_EVERY} AS save_interval,
            CASE sandbox.operation WHEN 'move' THEN sandbox.next_host END AS moving_to,
            CASE WHEN sandbox.template LIKE '%@sha256:%' THEN sandbox.template END AS image
        FROM {sandboxes} AS sandbox
        JOIN projects AS project ON project.id = sandbox.project_id
        JOIN organisations AS organisation ON organisation.id = sandbox.organisation_id
        JOIN hosts AS host ON host.name = sandbox.host
        JOIN template_releases AS template ON template.id = sandbox.release_id
        LEFT JOIN snapshots AS snapshot
            ON snapshot.id = sandbox.snapshot_id AND snapshot.sha256 IS NOT NULL"""


ROWS = _rows_of("sandboxes")


def quarantined_error(sandbox_id: str) -> ConflictError:
    """Return the error for a change that quarantine forbids."""
    detail = (
        f"Sandbox {sandbox_id} is in quarantine, and cannot be changed. "
        f"To end the quarantine, run `fireyard sandbox release {sandbox_id}`."
    )
    return ConflictError(Code.SANDBOX_QUARANTINED, detail)


def _quota_error(quota: str) -> RateLimitError:
    if quota.startswith("0 "):
        detail = f"The organisation may not run sandboxes: it has a quota of {quota}. "
        return RateLimitError(Code.QUOTA_EXCEEDED, detail + "Ask an operator to raise the quota.")
    return RateLimitError(
        Code.QUOTA_EXCEEDED,
        f"{QUOTA_IS_FULL} of {quota}. Run `fireyard sandbox suspend ID` "
        "or `fireyard sandbox delete ID` to free some, or ask an operator to raise the quota.",
    )


async def change_all(
    database: Database,
    statement: str,
    preceding: str | None = None,
    only: str = "true",
    /,
    **parameters: object,
) -> list[SandboxRow]:
    """Run an INSERT or UPDATE of `sandboxes`, and return the changed rows.

    `preceding` is a named statement, `name AS (...)`, whose rows `statement` uses. `only` is a
    condition on the changed `sandbox`, for returning fewer rows. A violated quota or other
    constraint is raised as the API's error.
    """
    steps = ", ".join(filter(None, [preceding, f"changed AS ({statement} RETURNING sandboxes.*)"]))
    query = f"WITH {steps} {_rows_of('changed')} WHERE {only}"
    try:
        return await database.all(SandboxRow, query, **parameters)
    except asyncpg.CheckViolationError as error:
        match error.constraint_name:
            case "organisation_quota":
                raise _quota_error(str(error.detail)) from error
            case "host_capacity":
                raise UnavailableError(Code.NO_CAPACITY, f"Host {error.detail} is full.") from error
            case "snapshot_is_kept":
                detail = "The snapshot that the sandbox was to start from has just been deleted."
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


async def change(database: Database, statement: str, /, **parameters: object) -> SandboxRow | None:
    """Like `change_all`, for one sandbox. Returns None if the statement changed no row."""
    return next(iter(await change_all(database, statement, **parameters)), None)
