"""Taking sandboxes off hosts: all of them in a drain, and the heaviest under pressure."""

from fireyard.control.sandboxes import failed_disks
from fireyard.control.scheduling.rank import rank_destinations, shortlist
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.hosts import Cause
from fireyard.store.fleet import host_status
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

# The host is going whether or not there is room elsewhere, so what cannot move is suspended.
_URGENT: tuple[Cause, ...] = ("spot", "termination", "unhealthy")
_AT_ONCE = 4
_AT_ONCE_IN_A_HURRY = 16


async def evacuate_hosts(services: Services) -> None:
    for host in await services.list_hosts():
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
        at_once = _AT_ONCE_IN_A_HURRY if host.cause == "spot" else _AT_ONCE
    else:
        heaviest = host.usage.heaviest if host.usage else []
        by_id = {sandbox.id: sandbox for sandbox in resident}
        # One that it lists and no longer holds has only just left, and may have been enough.
        is_up_to_date = set(heaviest) <= {*by_id, *host.unknown_vms}
        at_once = int(is_up_to_date)
        resident = [by_id[vm_id] for vm_id in heaviest if vm_id in by_id]

    turns = at_once - sum(sandbox.operation in ("move", "suspend") for sandbox in resident)
    waiting = [sandbox for sandbox in resident if sandbox.operation is None]
    stuck: list[SandboxRow] = []
    for sandbox in waiting:
        if turns <= 0:
            break
        if begun := await _begin(services, host, sandbox, is_urgent):
            services.operations.finish(begun)
            turns -= 1
        else:
            stuck.append(sandbox)
    disks = await _store_left_disks(services, host) if host.status == "draining" else []
    await host_status.note_problem(services.database, host, _describe(host, stuck, disks))
    if not disks and (host.status, host.cause, host.used_sandboxes) == ("draining", "operator", 0):
        await host_status.change_status(services.database, host, "cordoned", "operator")


async def _store_left_disks(services: Services, host: HostRow) -> list[SandboxRow]:
    """Return the failed sandboxes whose only disk is still on the host."""
    disks = await failed_disks.begin_for_drain(services.database, host.name)
    for sandbox in disks:
        if sandbox.operation:
            services.operations.finish(sandbox)
    return disks


async def _begin(
    services: Services, host: HostRow, sandbox: SandboxRow, is_urgent: bool
) -> SandboxRow | None:
    """After a failure it waits a while; but an urgent drain turns from moving to suspending."""
    if sandbox.may_save:
        fleet = await services.list_hosts()
        for other in shortlist(rank_destinations(fleet, host, sandbox.size, sandbox.next_host)):
            try:
                return await services.moves.begin(sandbox, other)
            except UnavailableError as error:
                if error.code == Code.DATABASE_UNAVAILABLE:
                    raise
    if is_urgent and (sandbox.may_save or sandbox.next_host or host.cause == "spot"):
        return await services.sleep.begin_suspend(sandbox, is_rescue=True)
    return None


def _describe(host: HostRow, stuck: list[SandboxRow], disks: list[SandboxRow]) -> str | None:
    if failed := [sandbox for sandbox in stuck if not sandbox.may_save]:
        return f"{len(failed)} sandbox(es) failed to move, such as {failed[0].id}."
    if stuck:
        return f"No host that can load them has room for {len(stuck)} sandbox(es)."
    if failed := [sandbox for sandbox in disks if not sandbox.may_save]:
        return (
            f"Cannot store the disks of {len(failed)} failed sandbox(es), such as {failed[0].id}."
        )
    if host.status == "draining" and host.unknown_vms and not host.used_sandboxes:
        return f"It has {len(host.unknown_vms)} VM(s) that the database does not know."
    return None
