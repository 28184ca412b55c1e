"""Terminating hosts: after a drain, on the cloud's notice, or because they are lost.

A host is terminated only after it reports that it holds nothing. A lost host is terminated only if
it holds nothing, or if EC2 confirms that it has failed, and never while it may still be rebooting.
"""

from fireyard.control.fleet.cycle import ReconcileCycle
from fireyard.control.fleet.fencing import fence
from fireyard.control.fleet.state import FleetState, Member
from fireyard.model.hosts import Cause
from fireyard.model.plurals import counted
from fireyard.store.fleet import host_status
from fireyard.store.fleet.hosts import HostRow

# Reasons to drain, least urgent first. A more urgent reason replaces the current one.
_CAUSES: tuple[Cause | None, ...] = (
    *(None, "scale_in", "operator", "roll", "retire"),
    *("maintenance", "unhealthy", "termination", "spot"),
)
# Alert at this share of the join timeout, so that the instance can be examined before it is gone.
_LATE = 0.75


async def terminate_hosts(cycle: ReconcileCycle) -> None:
    """Act on every instance. A failed cloud call for one host does not delay the others."""
    for member in cycle.state.members:
        with cycle.catching_cloud_errors():
            await _reconcile_member(cycle, member)
    await _finalize_terminated(cycle)


async def _reconcile_member(cycle: ReconcileCycle, member: Member) -> None:
    host = member.host
    if host is None:
        await _terminate_if_never_joined(cycle, member)
    elif host.status == "ending":
        is_back = host.cause == "lost" and await host_status.cancel_termination(
            cycle.database, host
        )
        is_called_off = host.cause == "lost" and cycle.state.fleet.retiring != "on"
        if not (is_back or is_called_off):
            await _terminate(cycle, member)
    elif host.lost_at:
        await _terminate_if_lost(cycle, member, host)
    else:
        await _drain_on_notice(cycle, member, host)
        await _terminate_if_drained(cycle, member, host)


async def _finalize_terminated(cycle: ReconcileCycle) -> None:
    """Fence and forget the hosts whose instances EC2 confirms are terminated.

    A lost host that never had a known instance is forgotten once it holds nothing.
    """
    database, settings = cycle.database, cycle.settings
    silent = [host for host in cycle.state.hosts if not host.is_ready]
    ids = [host.instance_id for host in silent if host.instance_id]
    ended = await cycle.cloud.find_terminated(ids) if ids else set()
    for host in silent:
        is_forgettable = not (host.instance_id or _holdings(host)) and _is_long_lost(cycle, host)
        if not (host.instance_id in ended or is_forgettable):
            continue
        async with database.transaction() as transaction:
            if not await host_status.finish_ending(
                transaction, host, settings.host_silence_seconds
            ):
                continue
            fenced = await fence(transaction, host.name)
        if fenced.recoverable or fenced.never_saved:
            await cycle.record(
                "fence",
                f"{host.name} has ended with sandboxes on it: {len(fenced.recoverable)} can be "
                f"recovered, and {len(fenced.never_saved)} were never saved.",
            )


async def _terminate_if_never_joined(cycle: ReconcileCycle, member: Member) -> None:
    instance = member.instance
    if instance.is_in_lifecycle_hook:
        # This instance may belong to a live host that is not yet matched with an instance.
        is_unmatched = any(host.is_ready and not host.instance_id for host in cycle.state.hosts)
        await (cycle.cloud.extend_hook if is_unmatched else cycle.cloud.complete_hook)(
            member.group, instance
        )
    elif not instance.is_terminating:
        waited = cycle.state.seconds_since(instance.launched_at)
        has_failed = instance.notice is not None and instance.notice.cause == "unhealthy"
        settings = cycle.settings
        limit = settings.host_replace_seconds if has_failed else settings.host_join_seconds
        why = f"Terminate {instance.id}, which never joined or has died."
        if waited > limit and await cycle.may_retire(why):
            await _terminate(cycle, member)
        elif waited > _LATE * limit:
            cycle.alerts["host_never_joined"] = f"Instance {instance.id} has not joined."


async def _terminate_if_lost(cycle: ReconcileCycle, member: Member, host: HostRow) -> None:
    """Terminate a lost host if that is safe. If its VMs may be alive, a person decides."""
    instance, holds = member.instance, _holdings(host)
    cycle.alerts["host_lost"] = (
        f"Host {host.name} is silent, and holds {counted(holds, 'sandbox')}."
    )
    is_doomed = instance.notice is not None and instance.notice.cause != "maintenance"
    reboot_seconds = 0 if is_doomed else instance.reboot_seconds
    if (
        _is_long_lost(cycle, host, reboot_seconds)
        and (is_doomed or not holds)
        and await cycle.may_retire(f"Terminate {host.name}, which is lost.")
        and await host_status.give_up(cycle.database, host)
    ):
        await _terminate(cycle, member)
    elif instance.is_in_lifecycle_hook:
        await cycle.cloud.extend_hook(member.group, instance)


async def _drain_on_notice(cycle: ReconcileCycle, member: Member, host: HostRow) -> None:
    notice = member.instance.notice
    if notice is None or _CAUSES.index(notice.cause) <= _CAUSES.index(host.cause):
        return
    detail = f"Drain {host.name}: {notice.detail}."
    if notice.cause == "maintenance" and not _is_ready_for_maintenance(cycle.state, member, host):
        return
    if notice.cause in ("termination", "spot"):
        await cycle.record("drain", detail)
    elif not await cycle.may_retire(detail):
        cycle.alerts["notice_unheeded"] = f"Host {host.name} is not being drained: {notice.detail}."
        return
    await host_status.change_status(cycle.database, host, "draining", notice.cause)


def _is_ready_for_maintenance(state: FleetState, member: Member, host: HostRow) -> bool:
    """Return whether the other hosts, including the replacement, can take this host's load."""
    others = [other for other in state.serving if other is not host and other.takes_sandboxes]
    is_next = member == state.next_for_maintenance(member.group)
    spare_mib = sum(other.memory_mib - other.demand_mib for other in others)
    return is_next and bool(others) and spare_mib >= host.demand_mib


async def _terminate_if_drained(cycle: ReconcileCycle, member: Member, host: HostRow) -> None:
    is_empty = host.status == "draining" and not _holdings(host)
    silence = cycle.settings.host_silence_seconds
    if (
        is_empty
        and host.is_ready
        and _may_terminate(cycle, host)
        and await host_status.begin_ending(cycle.database, host, silence)
    ):
        await cycle.record("terminate", f"Terminate {host.name}, which is empty ({host.cause}).")
        await _terminate(cycle, member)
    elif member.instance.is_in_lifecycle_hook:
        await cycle.cloud.extend_hook(member.group, member.instance)


def _may_terminate(cycle: ReconcileCycle, host: HostRow) -> bool:
    if host.cause in ("retire", "termination", "spot"):
        return True
    return host.cause != "operator" and cycle.state.fleet.retiring == "on" and not cycle.why_stale


async def _terminate(cycle: ReconcileCycle, member: Member) -> None:
    if member.instance.is_in_lifecycle_hook:
        await cycle.cloud.complete_hook(member.group, member.instance)
    elif not member.instance.is_terminating:
        cycle.changed_groups.add(member.group.settings.name)
        await cycle.cloud.terminate(member.group, member.instance)


def _holdings(host: HostRow) -> int:
    return host.used_sandboxes + len(host.unknown_vms)


def _is_long_lost(cycle: ReconcileCycle, host: HostRow, reboot_seconds: float = 0) -> bool:
    timeout = max(cycle.settings.host_replace_seconds, reboot_seconds)
    return host.lost_at is not None and cycle.state.seconds_since(host.lost_at) > timeout
