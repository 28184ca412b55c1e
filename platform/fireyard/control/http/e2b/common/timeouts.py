"""E2B's timeouts and pauses, implemented as lifetimes and suspension.

An E2B pause suspends the sandbox, so a pause is durable. This API enforces a deadline as soon as it
passes, and a controller deletes or suspends the sandbox shortly afterwards.

A sandbox that was created through the native API has no E2B settings. Its timeout is its lifetime,
and its idle policy decides what wakes it.
"""

from datetime import UTC, datetime, timedelta

from fireyard.control.guest.client import Guest
from fireyard.control.http.e2b.common.guest import EnvdGuest, paused_error
from fireyard.control.runtime.admission import current_request
from fireyard.control.sandboxes.checks import deleted_error, require_not_locked_out
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, FireyardError, NotFoundError
from fireyard.model.guest_protocol.machine import MachineFlush
from fireyard.model.sandboxes import ResumeSandbox, State, UpdateSandbox
from fireyard.store.e2b import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller


def is_paused(sandbox: SandboxRow) -> bool:
    """Return whether E2B's clients should see the sandbox as paused."""
    return sandbox.has_timed_out or sandbox.state in (State.PAUSED, State.SUSPENDED)


def deadline_of(sandbox: SandboxRow) -> datetime | None:
    """Return when the sandbox times out, or None if it never does."""
    return sandbox.suspends_at or sandbox.expires_at


async def find(services: Services, caller: Caller, sandbox_id: str) -> SandboxRow:
    """Return the sandbox, or raise if it has failed or expired."""
    return _require_not_ended(await find_sandbox(services.database, caller, sandbox_id))


async def reach(services: Services, sandbox: SandboxRow) -> Guest:
    """Return the sandbox's guest. A paused E2B sandbox is resumed only with `autoResume`."""
    require_not_locked_out(sandbox)
    settings = _require_not_ended(sandbox).e2b
    if settings and sandbox.has_timed_out:
        if settings.boots or not settings.wakes:
            raise paused_error(sandbox)
        sandbox = await resume(services, sandbox, settings.timeout)
    return await services.guests.reach(sandbox, EnvdGuest)


async def require_time_left(services: Services, sandbox: SandboxRow) -> None:
    """Raise if the sandbox has timed out. Streams call this, so they cannot delay a timeout."""
    if sandbox.e2b and _require_not_ended(await services.executor.get(sandbox.id)).has_timed_out:
        raise paused_error(sandbox)


async def set_timeout(
    services: Services, sandbox: SandboxRow, seconds: int, resumes: bool = False
) -> SandboxRow:
    """Make the sandbox time out in `seconds`. A paused sandbox needs `resumes`."""
    if sandbox.e2b is None:
        changes = UpdateSandbox(lifetime=max(seconds, 1))
        return await services.updater.update(sandbox, changes, current_request().key_id)
    database = services.database
    if changed := await sandboxes.set_deadline(database, sandbox.id, sandbox.e2b, seconds, resumes):
        return changed
    detail = f"Sandbox {sandbox.id} is not running. Connect to the sandbox to resume it."
    raise NotFoundError(Code.SANDBOX_ASLEEP, detail)


async def resume(
    services: Services, sandbox: SandboxRow, seconds: int, from_disk: bool = False
) -> SandboxRow:
    """Resume the sandbox, and make sure that at least `seconds` remain before its timeout."""
    deadline, has_timed_out = deadline_of(sandbox), sandbox.has_timed_out
    boots = is_paused(sandbox) and (
        from_disk or bool(has_timed_out and sandbox.e2b and sandbox.e2b.boots)
    )
    if boots:
        sandbox = await _suspend(services, sandbox, flushes=True)
    sandbox = await services.resumer.resume(sandbox, ResumeSandbox(from_disk=boots))
    if has_timed_out or (deadline and deadline < datetime.now(UTC) + timedelta(seconds=seconds)):
        sandbox = await set_timeout(services, sandbox, seconds, resumes=True)
    # The controller may have begun to suspend the sandbox for the old deadline.
    return await services.resumer.resume(sandbox, ResumeSandbox())


async def pause(services: Services, sandbox: SandboxRow, keeps_memory: bool) -> None:
    """Suspend the sandbox. If that fails, the sandbox keeps running until its old deadline."""
    database, settings, deadline = services.database, sandbox.e2b, deadline_of(sandbox)
    if settings is None:
        await services.suspender.suspend(sandbox)
        return
    if sandbox.has_timed_out:
        await _suspend(services, sandbox, flushes=settings.boots)
        return
    timed_out = require_not_deleted(
        sandbox, await sandboxes.time_out(database, sandbox.id, not keeps_memory)
    )
    try:
        suspended = await _suspend(services, timed_out, flushes=not keeps_memory)
    except FireyardError:
        await sandboxes.set_deadline(
            database, sandbox.id, settings, deadline or settings.timeout, resumes=True
        )
        raise
    if not suspended.has_timed_out:  # A client connected meanwhile, but the pause finished last.
        await sandboxes.time_out(database, sandbox.id, not keeps_memory)


def require_not_deleted(sandbox: SandboxRow, changed: SandboxRow | None) -> SandboxRow:
    """Return the row that an update returned, or raise if the sandbox was deleted meanwhile."""
    if changed is None:
        raise deleted_error(sandbox.id)
    return changed


async def _suspend(services: Services, sandbox: SandboxRow, flushes: bool) -> SandboxRow:
    if flushes and sandbox.is_awake:
        await services.guests.client_for(sandbox).call_if_awake(MachineFlush())
    return await services.suspender.suspend(sandbox)


def _require_not_ended(sandbox: SandboxRow) -> SandboxRow:
    if sandbox.state == State.FAILED:
        detail = f"Sandbox {sandbox.id} failed. {sandbox.reason}"
        raise NotFoundError(Code.SANDBOX_NOT_FOUND, detail)
    if sandbox.e2b and sandbox.has_expired:
        raise NotFoundError(Code.SANDBOX_NOT_FOUND, f"Sandbox {sandbox.id} has timed out.")
    return sandbox
