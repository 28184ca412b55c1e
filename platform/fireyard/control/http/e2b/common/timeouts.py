"""E2B's time-outs and pauses, in terms of lifetimes and suspension.

A pause is a suspension, so it is durable. A deadline takes effect here the moment that it passes,
and the controller deletes or suspends the sandbox soon after. A sandbox that the native API made
has no terms: its time-out is its lifetime, and its own idle policy says what wakes it.
"""

from datetime import UTC, datetime, timedelta

from fireyard.control.guest.client import Guest
from fireyard.control.http.e2b.common.guest import Daemon, paused
from fireyard.control.sandboxes.checks import deleted_error
from fireyard.control.sandboxes.lookup import find_sandbox
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, FireyardError, NotFoundError
from fireyard.model.guest_protocol.machine import MachineFlush
from fireyard.model.sandboxes import ResumeSandbox, State, UpdateSandbox
from fireyard.store.e2b import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller


def is_paused(sandbox: SandboxRow) -> bool:
    return sandbox.has_lapsed or sandbox.state in (State.PAUSED, State.SUSPENDED)


def deadline_of(sandbox: SandboxRow) -> datetime | None:
    return sandbox.suspends_at or sandbox.expires_at


async def find(services: Services, caller: Caller, sandbox_id: str) -> SandboxRow:
    return _unless_ended(await find_sandbox(services.database, caller, sandbox_id))


async def reach(services: Services, sandbox: SandboxRow) -> Guest:
    terms = _unless_ended(sandbox).e2b
    if terms and sandbox.has_lapsed:
        if terms.boots or not terms.wakes:
            raise paused(sandbox)
        sandbox = await resume(services, sandbox, terms.timeout)
    return await services.guests.reach(sandbox, Daemon)


async def require_time_left(services: Services, sandbox: SandboxRow) -> None:
    """For streams, which end at a time-out rather than keep the sandbox from it."""
    if sandbox.e2b and _unless_ended(await services.executor.get(sandbox.id)).has_lapsed:
        raise paused(sandbox)


async def set_timeout(
    services: Services, sandbox: SandboxRow, seconds: int, resumes: bool = False
) -> SandboxRow:
    if sandbox.e2b is None:
        return await services.updater.update(sandbox, UpdateSandbox(lifetime=max(seconds, 1)))
    database = services.database
    if changed := await sandboxes.set_deadline(database, sandbox.id, sandbox.e2b, seconds, resumes):
        return changed
    raise NotFoundError(Code.SANDBOX_ASLEEP, f"Sandbox {sandbox.id} is not running.")


async def resume(
    services: Services, sandbox: SandboxRow, seconds: int, from_disk: bool = False
) -> SandboxRow:
    """It has at least `seconds` from then on."""
    deadline, has_lapsed = deadline_of(sandbox), sandbox.has_lapsed
    boots = is_paused(sandbox) and (
        from_disk or bool(has_lapsed and sandbox.e2b and sandbox.e2b.boots)
    )
    if boots:
        sandbox = await _suspend(services, sandbox, flushes=True)
    sandbox = await services.resumer.resume(sandbox, ResumeSandbox(from_disk=boots))
    if has_lapsed or (deadline and deadline < datetime.now(UTC) + timedelta(seconds=seconds)):
        sandbox = await set_timeout(services, sandbox, seconds, resumes=True)
    # The controller may have begun to suspend it for the old deadline.
    return await services.resumer.resume(sandbox, ResumeSandbox())


async def pause(services: Services, sandbox: SandboxRow, keeps_memory: bool) -> None:
    """Returns once it is stored. If that fails, it goes on to its old deadline."""
    database, terms, deadline = services.database, sandbox.e2b, deadline_of(sandbox)
    if terms is None:
        await services.suspender.suspend(sandbox)
        return
    if sandbox.has_lapsed:
        await _suspend(services, sandbox, flushes=terms.boots)
        return
    lapsed = unless_deleted(sandbox, await sandboxes.lapse(database, sandbox.id, not keeps_memory))
    try:
        suspended = await _suspend(services, lapsed, flushes=not keeps_memory)
    except FireyardError:
        await sandboxes.set_deadline(
            database, sandbox.id, terms, deadline or terms.timeout, resumes=True
        )
        raise
    if not suspended.has_lapsed:  # It was connected to meanwhile, but the pause came last.
        await sandboxes.lapse(database, sandbox.id, not keeps_memory)


def unless_deleted(sandbox: SandboxRow, changed: SandboxRow | None) -> SandboxRow:
    if changed is None:
        raise deleted_error(sandbox.id)
    return changed


async def _suspend(services: Services, sandbox: SandboxRow, flushes: bool) -> SandboxRow:
    if flushes and sandbox.is_awake:
        await services.guests.client_for(sandbox).call_if_awake(MachineFlush())
    return await services.suspender.suspend(sandbox)


def _unless_ended(sandbox: SandboxRow) -> SandboxRow:
    if sandbox.state == State.FAILED:
        detail = f"Sandbox {sandbox.id} failed. {sandbox.reason}"
        raise NotFoundError(Code.SANDBOX_NOT_FOUND, detail)
    if sandbox.e2b and sandbox.has_expired:
        raise NotFoundError(Code.SANDBOX_NOT_FOUND, f"Sandbox {sandbox.id} has timed out.")
    return sandbox
