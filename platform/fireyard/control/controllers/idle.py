"""Each sandbox's idle policy, lifetime and periodic checkpoints."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress

from fireyard.control.guest import commands
from fireyard.control.guest.client import Guest
from fireyard.control.guest.load import is_busy
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, FireyardError
from fireyard.model.guest_protocol.machine import MachineFlush
from fireyard.model.ids import new_id
from fireyard.model.sandboxes import DEFAULT_SUSPEND_SECONDS, State
from fireyard.model.snapshots import PERIODIC_CHECKPOINT
from fireyard.store.fleet import outages
from fireyard.store.lifecycle import activity, transitions
from fireyard.store.lifecycle.activity import DueSandbox
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

log = logging.getLogger(__name__)


_BATCH = 200
_AT_ONCE = 3  # This leaves most of the database connections to requests.


async def apply_idle_policies(services: Services) -> None:
    """Begin every action that is due. The pass goes on until no backlog is left."""
    database, settings = services.database, services.settings
    skipped: set[str] = set()

    async def take_from(waiting: Iterator[DueSandbox]) -> None:
        for sandbox in waiting:
            if _needs_its_guest(sandbox):
                services.background.start_once(f"idle {sandbox.id}", _ask_first(services, sandbox))
            elif await _apply(services, sandbox) and sandbox.due != "checkpoint":
                continue
            skipped.add(sandbox.id)  # It may still be due, and must not fill every batch.

    while True:
        await outages.tick(database, settings.host_lost_seconds)
        batch = await activity.list_due(database, settings.outage_grace_seconds, skipped, _BATCH)
        waiting = iter(batch)
        await asyncio.gather(*(take_from(waiting) for _ in range(_AT_ONCE)))
        if len(batch) < _BATCH:
            return


def _needs_its_guest(sandbox: DueSandbox) -> bool:
    return _may_keep_awake(sandbox) or _spares_busy(sandbox) or _must_flush(sandbox)


def _may_keep_awake(sandbox: DueSandbox) -> bool:
    is_idle_stage = sandbox.due in ("delete", "suspend", "pause")
    return is_idle_stage and sandbox.may_keep_awake and sandbox.state == State.RUNNING


def _spares_busy(sandbox: DueSandbox) -> bool:
    is_long_stage = (sandbox.idle.suspend_after or 0) >= DEFAULT_SUSPEND_SECONDS
    return sandbox.due == "suspend" and is_long_stage and sandbox.state == State.RUNNING


def _must_flush(sandbox: DueSandbox) -> bool:
    return sandbox.due == "time_out" and bool(sandbox.e2b and sandbox.e2b.boots)


async def _ask_first(services: Services, sandbox: DueSandbox) -> None:
    """Ask the guest whether it is still at work, and begin the action if it is not."""
    guest, seconds = services.guests.client_for(sandbox), services.settings.worker_outage_seconds
    if (_may_keep_awake(sandbox) and await _is_kept_awake(guest, seconds)) or (
        _spares_busy(sandbox) and await is_busy(guest, services.clock)
    ):
        await activity.note(services.database, sandbox.id)
        return
    if _must_flush(sandbox):
        with suppress(FireyardError, TimeoutError):
            async with asyncio.timeout(seconds):
                await guest.call_if_awake(MachineFlush())
    if (await services.executor.get(sandbox.id)).idle == sandbox.idle:
        await _apply(services, sandbox)


async def _apply(services: Services, sandbox: DueSandbox) -> bool:
    """Begin the action that is due, and return whether it began."""
    try:
        begun = await _begin(services, sandbox)
    except FireyardError as error:
        if error.code == Code.DATABASE_UNAVAILABLE:
            raise
        log.warning("sandbox %s is due to %s, but: %s", sandbox.id, sandbox.due, error)
        seconds = services.settings.save_retry_seconds
        await activity.put_off_saving(services.database, sandbox.id, seconds)
        return False
    if begun:
        services.executor.spawn(begun)
    return begun is not None


async def _begin(services: Services, sandbox: DueSandbox) -> SandboxRow | None:
    match sandbox.due:
        case "expire":
            return await transitions.expire(services.database, sandbox)
        case "delete":
            return await transitions.delete_idle(services.database, sandbox)
        case "time_out" | "suspend":
            return await services.suspender.begin(sandbox, only_if_idle=True)
        case "pause":
            return await transitions.begin(services.database, sandbox, "pause", only_if_idle=True)
        case "checkpoint":
            return await services.checkpoints.begin(sandbox, new_id(), PERIODIC_CHECKPOINT)


async def _is_kept_awake(guest: Guest, seconds: float) -> bool:
    """Return whether a `keep_awake` command runs. A guest that cannot say is left awake."""
    with suppress(FireyardError, TimeoutError):
        async with asyncio.timeout(seconds):
            return await commands.is_keeping_awake(guest)
    return True
