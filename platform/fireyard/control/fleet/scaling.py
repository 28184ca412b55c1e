"""Autoscaling: describe the fleet to the pure planner in `planning/`, and carry out its plan."""

from statistics import median_low

from fireyard.control.cloud.provider import Group
from fireyard.control.fleet.canary import Canary
from fireyard.control.fleet.cycle import ReconcileCycle
from fireyard.control.fleet.state import FleetState, Member
from fireyard.control.fleet.unrestorable import count_unrestorable
from fireyard.model.fleet import Decision, Stranded
from fireyard.model.plurals import counted
from fireyard.planning.fleet import FleetView, GroupView, HostView, Plan
from fireyard.planning.hosts import plan_hosts
from fireyard.planning.state import Memory
from fireyard.store.fleet import autoscaler, host_status, pools, unmet_demand
from fireyard.store.fleet.hosts import HostRow

_REPLACED_AHEAD = ("retire", "maintenance", "unhealthy", "spot")


async def scale_fleet(cycle: ReconcileCycle, canary: Canary) -> None:
    """Launch and retire hosts to match demand."""
    database, state = cycle.database, cycle.state
    why_not_in = _why_not_scale_in(cycle)
    replaced = [state.next_for_maintenance(group) for group in state.groups]
    floor = state.fleet.current_floor
    unmet = await unmet_demand.measure(database)
    view = FleetView(
        now=state.fleet.now.timestamp(),
        groups=[_view_of_group(state, group) for group in state.groups],
        hosts=[
            _view_of_host(state, member, member.host)
            for member in state.members
            if member.host
            and (member.is_serving or _is_retiring(member))
            and member not in replaced
        ],
        demand_mib=sum(host.demand_mib for host in state.hosts) + unmet.total_mib,
        queued_mib=unmet.queued_mib,
        pool_mib=sum(
            p.target * p.size.memory_mib for p in await pools.list_all(database) if p.size
        ),
        floor=floor.hosts if floor else 0,
        may_retire=0 if why_not_in else cycle.retirements_left,
    )
    before = Memory.model_validate(state.fleet.memory)
    plan, memory = plan_hosts(view, before, cycle.settings)
    reason = f"{plan.reason} No host retires: {why_not_in}." if why_not_in else plan.reason
    if plan.launch and state.fleet.growing != "on":
        reason += f" No host launches: the growing switch is {state.fleet.growing}."
    decision = Decision(at=state.fleet.now, reason=reason, forecast_mib=plan.forecast_mib)
    await autoscaler.note_decision(database, decision, memory.model_dump(mode="json"))
    cycle.alerts |= plan.alerts
    await _change_hosts(cycle, canary, plan)
    for group in state.groups:
        await _resize(cycle, plan, group)


def _why_not_scale_in(cycle: ReconcileCycle) -> str | None:
    state = cycle.state
    if state.fleet.retiring == "off":
        return "retiring is switched off"
    if state.is_rolling:
        return "a roll is unfinished"
    for member in state.members:
        if member.host and member.is_serving and not member.host.is_ready:
            return f"host {member.name} is silent"
    return cycle.why_stale


def _is_retiring(member: Member) -> bool:
    host = member.host
    return bool(host and (host.status, host.cause, host.lost_at) == ("draining", "scale_in", None))


def _view_of_group(state: FleetState, group: Group) -> GroupView:
    """Describe a group. A lost or operator-cordoned host still counts against its limits."""
    members, settings = state.members_of(group), group.settings
    hosts = [member.host for member in members if member.host]
    set_aside = sum(
        host.status not in ("ending", "on_trial") and bool(host.lost_at or host.cause == "operator")
        for host in hosts
    )
    return GroupView(
        name=settings.name,
        min_size=max(0, settings.min_size - set_aside),
        max_size=max(0, settings.max_size - set_aside),
        host_mib=median_low([host.memory_mib for host in hosts] or [settings.host_mib]),
        booting=state.booting(group),
        unfilled=state.unfilled(group),
        launch_error=group.launch_error,
        room=max(0, group.size_limit - group.desired),
    )


def _view_of_host(state: FleetState, member: Member, host: HostRow) -> HostView:
    is_full = host.pressure != "none" or host.used_sandboxes >= host.max_sandboxes
    return HostView(
        name=host.name,
        group=member.group.settings.name,
        capacity_mib=host.demand_mib if is_full else host.memory_mib,
        used_mib=host.demand_mib,
        age_seconds=(state.fleet.now - host.joined_at).total_seconds(),
        is_retiring=_is_retiring(member),
        must_stay=_must_stay(state, host, leaving=[]),
    )


def _must_stay(state: FleetState, host: HostRow, leaving: list[str]) -> bool:
    """Return whether retiring the host would lose VMs or make snapshots unrestorable.

    The very last host may be retired, provided that a resume would launch a host of the same kind.
    """
    others = [other for other in state.serving if other.name not in (host.name, *leaving)]
    if host.unknown_vms or any(other.can_stand_in_for(host) for other in others):
        return bool(host.unknown_vms)
    would_orphan_snapshots = count_unrestorable(state.dependants, [host], others) != Stranded()
    would_return = not others and _is_launched_first(state, host)
    return bool(host.used_sandboxes) or (would_orphan_snapshots and not would_return)


def _is_launched_first(state: FleetState, host: HostRow) -> bool:
    """Return whether an empty fleet's first host would have this host's group and image."""
    preferred = next((group for group in state.groups if group.settings.max_size), None)
    return any(
        member.host is host and member.group is preferred and not member.instance.is_outdated
        for member in state.members
    )


async def _change_hosts(cycle: ReconcileCycle, canary: Canary, plan: Plan) -> None:
    database, state = cycle.database, cycle.state
    by_name = {host.name: host for host in state.hosts}
    for name in [member.name for member in state.members if _is_retiring(member)]:
        is_needed = name in plan.recall or _must_stay(state, by_name[name], leaving=[])
        if (is_needed or state.fleet.retiring != "on") and await host_status.change_status(
            database, by_name[name], "in_service"
        ):
            await cycle.record("recall", f"Keep {name} after all.")
    leaving: list[str] = []
    for name in plan.retire:
        # Two hosts may each be the only host that can load the other's snapshots.
        if _must_stay(state, by_name[name], leaving):
            continue
        is_last = all(other.name in (name, *leaving) for other in state.serving)
        if is_last and await _awaits_checkpoint(cycle, canary, by_name[name]):
            continue
        if await cycle.may_retire(f"Drain {name}, which is not needed."):
            leaving.append(name)
            await host_status.change_status(database, by_name[name], "draining", "scale_in")


async def _awaits_checkpoint(cycle: ReconcileCycle, canary: Canary, host: HostRow) -> bool:
    """Have the last host leave a canary checkpoint. Return whether the host must wait for that.

    The host image may change while the fleet is empty. A host with a new kernel then needs the
    checkpoint to prove that it can restore the stored snapshots.
    """
    state = cycle.state
    if not state.dependants or state.fleet.retiring != "on":
        return False
    if await canary.has_checkpoint_from(host):
        return False
    cycle.background.start_once(("canary", host.name), canary.keep_checkpoint_from(host))
    return True


async def _resize(cycle: ReconcileCycle, plan: Plan, group: Group) -> None:
    name, state = group.settings.name, cycle.state
    leaving = sum(
        bool(member.host and member.host.cause in _REPLACED_AHEAD)
        or member == state.next_for_maintenance(group)
        for member in state.members_of(group)
    )
    least = group.settings.min_size + leaving
    await cycle.grow(group, plan.launch.get(name, 0), "for demand")
    await cycle.grow(group, least - group.desired, "to keep its minimum")

    if group.launch_error:
        failure = f"Hosts could not be launched in {name}. {group.launch_error}"
        cycle.alerts.setdefault("no_ec2_capacity", failure)
    is_awaited = state.is_rolling and state.roll and name in state.roll.progress.awaited
    desired = max(least, group.desired - state.unfilled(group))
    if name in plan.give_up and not is_awaited and name not in cycle.changed_groups:
        unfilled = counted(group.desired - desired, "host")
        detail = f"Stop asking {name} for {unfilled}. {group.launch_error}"
        if desired < group.desired and await cycle.may("give_up", detail, state.fleet.growing):
            await cycle.cloud.resize(group, desired)
