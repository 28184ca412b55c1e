"""Showing the fleet to the planner, and doing as it says."""

from statistics import median_low

from fireyard.control.cloud.provider import Group
from fireyard.control.fleet.reconcile_pass import ReconcilePass
from fireyard.control.fleet.state import FleetState, Member
from fireyard.control.fleet.unrestorable import count_stranded
from fireyard.model.fleet import Decision, Stranded
from fireyard.planning.fleet import FleetView, GroupView, HostView, Plan
from fireyard.planning.hosts import Memory, plan_hosts
from fireyard.store.fleet import autoscaler, host_status, pools, unmet_demand
from fireyard.store.fleet.hosts import HostRow

_REPLACED_AHEAD = ("retire", "maintenance", "unhealthy", "spot")


async def scale_fleet(this: ReconcilePass) -> None:
    database, survey = this.services.database, this.survey
    why_not_in = _why_not_scale_in(this)
    replaced = [survey.next_for_maintenance(group) for group in survey.groups]
    floor = survey.fleet.current_floor
    resident_mib = sum(host.used_memory_mib for host in survey.hosts)
    view = FleetView(
        now=survey.fleet.now.timestamp(),
        groups=[_view_of_group(survey, group) for group in survey.groups],
        hosts=[
            _view_of_host(survey, member, member.host)
            for member in survey.members
            if member.host
            and (member.is_serving or _is_retiring(member))
            and member not in replaced
        ],
        demand_mib=resident_mib + await unmet_demand.unmet_mib(database),
        pool_mib=sum(
            p.target * p.size.memory_mib for p in await pools.list_all(database) if p.size
        ),
        floor=floor.hosts if floor else 0,
        may_retire=0 if why_not_in else this.retirements_left,
    )
    before = Memory.model_validate(survey.fleet.memory)
    plan, memory = plan_hosts(view, before, this.services.settings)
    reason = f"{plan.reason} No host retires: {why_not_in}." if why_not_in else plan.reason
    decision = Decision(at=survey.fleet.now, reason=reason, forecast_mib=plan.forecast_mib)
    await autoscaler.note_decision(database, decision, memory.model_dump(mode="json"))
    this.alerts |= plan.alerts
    await _change_hosts(this, plan)
    for group in survey.groups:
        await _resize(this, plan, group)


def _why_not_scale_in(this: ReconcilePass) -> str | None:
    survey = this.survey
    if survey.fleet.retiring == "off":
        return "retiring is switched off"
    if survey.is_rolling:
        return "a roll is unfinished"
    for member in survey.members:
        if member.host and member.is_serving and not member.host.is_ready:
            return f"host {member.name} is silent"
    return this.why_stale


def _is_retiring(member: Member) -> bool:
    host = member.host
    return bool(host and (host.status, host.cause, host.lost_at) == ("draining", "scale_in", None))


def _view_of_group(survey: FleetState, group: Group) -> GroupView:
    """A host that is lost, or that an operator has set aside, still takes up one of its places."""
    members, settings = survey.members_of(group), group.settings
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
        booting=survey.booting(group),
        unfilled=survey.unfilled(group),
        launch_error=group.launch_error,
        room=max(0, group.ceiling - group.desired),
    )


def _view_of_host(survey: FleetState, member: Member, host: HostRow) -> HostView:
    is_full = host.pressure != "none" or host.used_sandboxes >= host.max_sandboxes
    return HostView(
        name=host.name,
        group=member.group.settings.name,
        capacity_mib=host.used_memory_mib if is_full else host.memory_mib,
        used_mib=host.used_memory_mib,
        age_seconds=(survey.fleet.now - host.joined_at).total_seconds(),
        is_retiring=_is_retiring(member),
        must_stay=_must_stay(survey, host, leaving=[]),
    )


def _must_stay(survey: FleetState, host: HostRow, leaving: list[str]) -> bool:
    """The very last host may go: its like is launched again when a sandbox is to resume."""
    others = [other for other in survey.serving if other.name not in (host.name, *leaving)]
    if host.unknown_vms or any(other.can_stand_in_for(host) for other in others):
        return bool(host.unknown_vms)
    would_strand = count_stranded(survey.dependants, [host], others) != Stranded()
    return bool(host.used_sandboxes or (would_strand and others))


async def _change_hosts(this: ReconcilePass, plan: Plan) -> None:
    database, survey = this.services.database, this.survey
    by_name = {host.name: host for host in survey.hosts}
    for name in [member.name for member in survey.members if _is_retiring(member)]:
        is_needed = name in plan.recall or _must_stay(survey, by_name[name], leaving=[])
        if (is_needed or survey.fleet.retiring != "on") and await host_status.change_status(
            database, by_name[name], "in_service"
        ):
            await this.record("recall", f"Keep {name} after all.")
    leaving: list[str] = []
    for name in plan.retire:
        # Each of two may be the other's only stand-in.
        if not _must_stay(survey, by_name[name], leaving) and await this.may_retire(
            f"Drain {name}, which is not needed."
        ):
            leaving.append(name)
            await host_status.change_status(database, by_name[name], "draining", "scale_in")


async def _resize(this: ReconcilePass, plan: Plan, group: Group) -> None:
    name, survey = group.settings.name, this.survey
    leaving = sum(
        bool(member.host and member.host.cause in _REPLACED_AHEAD)
        or member == survey.next_for_maintenance(group)
        for member in survey.members_of(group)
    )
    least = group.settings.min_size + leaving
    await this.grow(group, plan.launch.get(name, 0), "for demand")
    await this.grow(group, least - group.desired, "to keep its minimum")

    if group.launch_error:
        failure = f"Hosts could not be launched in {name}. {group.launch_error}"
        this.alerts.setdefault("no_ec2_capacity", failure)
    is_awaited = survey.is_rolling and survey.roll and name in survey.roll.progress.awaited
    desired = max(least, group.desired - survey.unfilled(group))
    if name in plan.give_up and not is_awaited and name not in this.changed_groups:
        detail = f"Stop asking {name} for {group.desired - desired} host(s). {group.launch_error}"
        if desired < group.desired and await this.may("give_up", detail, survey.fleet.growing):
            await this.cloud.resize(group, desired)
