"""Takes the actions that `idle_policy` finds due: pause, suspend and delete."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress

from fireyard.control.guest import commands
from fireyard.control.guest.client import Guest
from fireyard.control.guest.load import is_busy
from fireyard.control.sandboxes import idle_policy
from fireyard.control.sandboxes.idle_policy import IdleAction
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, FireyardError
from fireyard.model.guest_protocol.machine import MachineFlush
from fireyard.store.fleet import outages
from fireyard.store.lifecycle import activity, transitions
from fireyard.store.lifecycle.activity import IdleSandbox
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

log = logging.getLogger(__name__)

_CANDIDATES = 1000
_BATCH = 200  # Candidates are listed again after each batch, so no tenant waits behind a backlog.
_AT_ONCE = 3  # This leaves most of the database connections to requests.


async def apply_idle_policies(services: Services) -> None:
    """Begin every action that is due. The pass goes on until no backlog is left."""
    database, settings = services.database, services.settings
    grace_seconds = settings.outage_grace_seconds
    skipped: set[str] = set()

    async def take_from(waiting: Iterator[IdleSandbox]) -> None:
        for sandbox in waiting:
            # The transition is guarded by this row, which is newer than the candidate's facts.
            action = idle_policy.due_action(sandbox, grace_seconds)
            if action and _needs_guest(sandbox, action):
                asking = _ask_guest_first(services, sandbox, action)
                services.background.start_once(f"idle {sandbox.id}", asking)
            elif action and await _apply(services, sandbox, action):
                continue
            skipped.add(sandbox.id)  # It may still be due, and must not fill every batch.

    while True:
        await outages.tick(database, settings.host_lost_seconds)
        candidates = await activity.list_candidates(database, skipped, _CANDIDATES)
        due = [facts.id for facts in candidates if idle_policy.due_action(facts, grace_seconds)]
        skipped |= {facts.id for facts in candidates}.difference(due)
        waiting = iter(await activity.list_with_facts(database, due[:_BATCH]))
        await asyncio.gather(*(take_from(waiting) for _ in range(_AT_ONCE)))
        if len(candidates) < _CANDIDATES and len(due) <= _BATCH:
            return


def _needs_guest(sandbox: SandboxRow, action: IdleAction) -> bool:
    return (
        idle_policy.yields_to_keep_awake(sandbox, action)
        or idle_policy.yields_to_busy_guest(sandbox, action)
        or idle_policy.needs_flush(sandbox, action)
    )


async def _ask_guest_first(services: Services, sandbox: SandboxRow, action: IdleAction) -> None:
    """Ask the guest whether it is still at work, and begin the action if it is not."""
    guest, seconds = services.guests.client_for(sandbox), services.settings.worker_outage_seconds
    if (
        idle_policy.yields_to_keep_awake(sandbox, action) and await _is_kept_awake(guest, seconds)
    ) or (
        idle_policy.yields_to_busy_guest(sandbox, action) and await is_busy(guest, services.clock)
    ):
        await activity.note(services.database, sandbox.id)
        return
    if idle_policy.needs_flush(sandbox, action):
        with suppress(FireyardError, TimeoutError):
            async with asyncio.timeout(seconds):
                await guest.call_if_awake(MachineFlush())
    if (await services.executor.get(sandbox.id)).idle == sandbox.idle:
        await _apply(services, sandbox, action)


async def _apply(services: Services, sandbox: SandboxRow, action: IdleAction) -> bool:
    """Begin the action that is due, and return whether it began."""
    try:
        begun = await _begin(services, sandbox, action)
    except FireyardError as error:
        if error.code == Code.DATABASE_UNAVAILABLE:
            raise
        log.warning(
            "could not begin the due action %s on sandbox %s: %s", action, sandbox.id, error
        )
        seconds = services.settings.save_retry_seconds
        await activity.postpone_saving(services.database, sandbox.id, seconds)
        return False
    if begun:
        services.executor.spawn(begun)
    return begun is not None


async def _begin(services: Services, sandbox: SandboxRow, action: IdleAction) -> SandboxRow | None:
    match action:
        case "expire":
            return await transitions.expire(services.database, sandbox)
        case "delete":
            return await transitions.delete_idle(services.database, sandbox)
        case "time_out" | "suspend":
            return await services.suspender.begin(sandbox, only_if_idle=True)
        case "pause":
            return await transitions.begin(services.database, sandbox, "pause", only_if_idle=True)


async def _is_kept_awake(guest: Guest, seconds: float) -> bool:
    """Return whether a `keep_awake` command runs. A guest that does not answer is left awake."""
    with suppress(FireyardError, TimeoutError):
        async with asyncio.timeout(seconds):
            return await commands.is_keeping_awake(guest)
    return True
