"""Moving sandboxes off hosts: every sandbox in a drain, and the heaviest under pressure."""

import asyncio
from contextlib import suppress

from fireyard.control.sandboxes.save import begin_disk_save
from fireyard.control.scheduling.scheduler import NoHostError
from fireyard.control.wiring import Services
from fireyard.model.hosts import Cause
from fireyard.model.plurals import counted
from fireyard.store.fleet import autoscaler, host_status
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.history import step_saves
from fireyard.store.lifecycle import failed_disks, sandboxes
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, SandboxRow

# These hosts will go away regardless, so a sandbox that cannot move is suspended.
_URGENT: tuple[Cause, ...] = ("spot", "termination", "unhealthy")
_AT_ONCE = 4
_AT_ONCE_FOR_SPOT = 16
_DECIDING_SECONDS = 0.5


async def evacuate_hosts(services: Services) -> None:
    """Start an evacuation pass for each host that is draining or under pressure."""
    for host in await services.scheduler.list_hosts():
        is_short = host.pressure in ("short", "critical")
        if host.is_ready and (is_short or host.status == "draining"):
            services.background.start_once(f"evacuate {host.name}", _evacuate(services, host))
        elif host.is_ready and host.status != "on_trial":
            await host_status.note_problem(services.database, host, None)


async def _evacuate(services: Services, host: HostRow) -> None:
    resident = await sandboxes.list_resident(services.database, host.name)
    is_short = host.pressure in ("short", "critical")
    is_urgent = is_short or host.cause in _URGENT
    if host.status == "draining":
        at_once = _AT_ONCE_FOR_SPOT if host.cause == "spot" else _AT_ONCE
    else:
        heaviest = host.usage.heaviest if host.usage else []
        by_id = {sandbox.id: sandbox for sandbox in resident}
        # If a listed VM has just left, wait for the next report: the pressure may be over.
        is_up_to_date = set(heaviest) <= {*by_id, *host.unknown_vms}
        at_once = int(is_up_to_date)
        resident = [by_id[vm_id] for vm_id in heaviest if vm_id in by_id]

    def is_leaving(sandbox: SandboxRow) -> bool:
        is_copying = services.background.is_running(("leave", sandbox.id))
        return is_copying or sandbox.operation in ("move", "suspend")

    slots = at_once - sum(map(is_leaving, resident))
    waiting = [sandbox for sandbox in resident if not (sandbox.operation or is_leaving(sandbox))]
    stuck: list[SandboxRow] = []
    for sandbox in waiting:
        if slots <= 0:
            break
        leaving = _leave(services, host, sandbox, is_urgent)
        task = services.background.start_once(("leave", sandbox.id), leaving)
        # A task that takes longer is copying its sandbox, which must not hold up the others.
        await asyncio.wait([task], timeout=_DECIDING_SECONDS)
        if task.done() and not task.result():
            stuck.append(sandbox)
        else:
            slots -= 1
    disks = await _store_failed_disks(services, host) if host.status == "draining" else []
    await host_status.note_problem(services.database, host, _describe(host, stuck, disks))
    is_drained = (host.status, host.cause, host.used_sandboxes) == ("draining", "operator", 0)
    if not is_drained or disks or await step_saves.has_uploads_on(services.database, host.name):
        return
    if await host_status.change_status(services.database, host, "cordoned", "operator"):
        detail = f"The drain of {host.name} has finished."
        await autoscaler.add_event(services.database, "status", detail, is_dry_run=False)


async def _store_failed_disks(services: Services, host: HostRow) -> list[SandboxRow]:
    """Begin to store a few of the disks that failed sandboxes left. Return all that remain."""
    unstored = await failed_disks.list_unstored(services.database, host.name)
    slots = _AT_ONCE - sum(sandbox.operation == "save" for sandbox in unstored)
    for index, sandbox in enumerate(unstored):
        if slots > 0 and sandbox.operation is None and sandbox.may_save:
            unstored[index] = await begin_disk_save(services.database, sandbox) or sandbox
            slots -= 1
        if unstored[index].operation:
            services.executor.spawn(unstored[index])
    return unstored


async def _leave(services: Services, host: HostRow, sandbox: SandboxRow, is_urgent: bool) -> bool:
    """Set the sandbox on its way, and return whether that was possible."""
    if begun := await _begin(services, host, sandbox, is_urgent):
        services.executor.spawn(begun)
    return begun is not None


async def _begin(
    services: Services, host: HostRow, sandbox: SandboxRow, is_urgent: bool
) -> SandboxRow | None:
    """Record a move, or a suspend if the host is urgent and the sandbox cannot move.

    A sandbox whose move has failed backs off before it is moved again.
    """
    if sandbox.may_save:
        with suppress(NoHostError):
            # A Spot host has two minutes left, and a host under pressure needs the guest stopped.
            has_time = host.cause != "spot" and host.pressure not in ("short", "critical")
            return await services.mover.begin(sandbox, host, copies_ahead=has_time)
    if is_urgent and (sandbox.may_save or sandbox.next_host or host.cause == "spot"):
        latest = await sandboxes.find(services.database, sandbox.id)  # It may have just been saved.
        if latest and latest.state in RESIDENT and latest.host == host.name:
            return await services.suspender.begin(latest, is_forced=True)
    return None


def _describe(host: HostRow, stuck: list[SandboxRow], disks: list[SandboxRow]) -> str | None:
    if failed := [sandbox for sandbox in stuck if not sandbox.may_save]:
        return f"{counted(len(failed), 'sandbox')} failed to move, such as {failed[0].id}."
    if stuck:
        return f"No compatible host has room for {counted(len(stuck), 'sandbox')}."
    if failed := [sandbox for sandbox in disks if not sandbox.may_save]:
        owners = counted(len(failed), "failed sandbox")
        return f"Cannot store the disks of {owners}, such as {failed[0].id}."
    if host.status == "draining" and host.unknown_vms and not host.used_sandboxes:
        return (
            f"The host has {counted(len(host.unknown_vms), 'VM')} that the database does not know."
        )
    return None
