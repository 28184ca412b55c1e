"""Each sandbox's idle policy, lifetime and periodic checkpoints."""

import asyncio
import logging
from contextlib import suppress

from fireyard.control import commands
from fireyard.control.services import Services
from fireyard.model.errors import FireyardError, RateLimitError
from fireyard.model.ids import new_id
from fireyard.model.sandboxes import State
from fireyard.model.snapshots import PERIODIC_CHECKPOINT
from fireyard.store import activity, continuity, transitions
from fireyard.store.activity import DueSandbox
from fireyard.store.sandbox_rows import SandboxRow

log = logging.getLogger(__name__)


async def apply_idle_policies(services: Services) -> None:
    database, settings = services.database, services.settings
    await continuity.tick(database, settings.host_lost_seconds)
    for sandbox in await activity.list_due(database, settings.outage_grace_seconds):
        services.background.start_once(f"idle {sandbox.id}", _apply(services, sandbox))


async def _apply(services: Services, sandbox: DueSandbox) -> None:
    if sandbox.due in ("delete", "suspend", "pause") and await _is_kept_awake(services, sandbox):
        await activity.note(services.database, sandbox.id)
        return
    if sandbox.due == "time_out" and sandbox.e2b and sandbox.e2b.boots:
        with suppress(FireyardError, TimeoutError):
            async with asyncio.timeout(services.settings.worker_outage_seconds):
                await services.guest_of(sandbox).call_if_awake("machine.flush")
    try:
        begun = await _begin(services, sandbox)
    except RateLimitError as error:
        log.warning("sandbox %s is due to %s, but: %s", sandbox.id, sandbox.due, error)
        seconds = services.settings.save_retry_seconds
        await activity.put_off_saving(services.database, sandbox.id, seconds)
        return
    if begun:
        services.operations.finish(begun)


async def _begin(services: Services, sandbox: DueSandbox) -> SandboxRow | None:
    match sandbox.due:
        case "expire":
            return await transitions.expire(services.database, sandbox)
        case "delete":
            return await transitions.delete_idle(services.database, sandbox)
        case "time_out" | "suspend":
            return await services.sleep.begin_suspend(sandbox, only_if_idle=True)
        case "pause":
            return await transitions.begin(services.database, sandbox, "pause", only_if_idle=True)
        case "checkpoint":
            return await services.checkpoints.begin(sandbox, new_id(), PERIODIC_CHECKPOINT)


async def _is_kept_awake(services: Services, sandbox: SandboxRow) -> bool:
    """A guest is asked only if its owner has allowed that. If it cannot say, it is left awake."""
    if not (sandbox.may_keep_awake and sandbox.state == State.RUNNING):
        return False
    with suppress(FireyardError, TimeoutError):
        async with asyncio.timeout(services.settings.worker_outage_seconds):
            return await commands.is_keeping_awake(services.guest_of(sandbox))
    return True
