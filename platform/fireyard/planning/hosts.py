"""Decide which hosts to launch, recall and retire.

The fleet scales out at once, and scales in only after a delay. To recall a host is to cancel its
retirement.
"""

import math
from collections import Counter
from dataclasses import replace

from fireyard.planning.fleet import FleetView, GroupView, HostView, Plan
from fireyard.planning.policy import ScalingPolicy
from fireyard.planning.state import Memory, update_state

# A host retires only if this much is left over, so that a small rise does not cause a new launch.
_MARGIN_OF_FORECAST = 0.1
_MARGIN_OF_HOST = 0.25


def plan_hosts(view: FleetView, state: Memory, policy: ScalingPolicy) -> tuple[Plan, Memory]:
    """Return the next plan, and the state to pass to the next call."""
    forecast_mib, state = update_state(state, view, policy)
    draft = _Draft(view, forecast_mib)
    if not draft.excess and all(group.min_size == group.max_size for group in view.groups):
        reason = draft.explain("Autoscaling is off, because min_size equals max_size")
        return Plan(reason, forecast_mib), state

    errors = {name: last.error for name, last in state.backoffs.items() if view.now < last.until}
    errors |= {group.name: str(group.launch_error) for group in view.groups if _has_failed(group)}
    draft.recall_hosts()
    draft.launch_hosts([group for group in view.groups if group.name not in errors])
    draft.retire_excess()
    has_watched = view.now - state.watched_since >= policy.scale_in_after_seconds
    if has_watched and not (draft.launch or draft.recall):
        draft.retire_hosts(max(peak.mib for peak in state.peaks), policy.scale_in_after_seconds)

    # The alert stays active during a retry, until the cloud has launched the requested hosts.
    for group in view.groups:
        if group.name in state.backoffs and (group.unfilled or draft.launch[group.name]):
            errors.setdefault(group.name, state.backoffs[group.name].error)
    plan = Plan(
        reason=draft.explain(draft.describe_actions() or _why_idle(view, forecast_mib, policy)),
        forecast_mib=forecast_mib,
        launch=dict(draft.launch),
        give_up=[group.name for group in view.groups if _has_failed(group)],
        retire=draft.retire,
        recall=draft.recall,
        alerts=draft.alerts(errors),
    )
    return plan, state


class _Draft:
    """The fleet as it would be after the steps that have been chosen so far."""

    def __init__(self, view: FleetView, forecast_mib: int) -> None:
        self.view = view
        self.forecast_mib = forecast_mib
        self.groups = {group.name: group for group in view.groups}
        self.excess = [host for group in view.groups for host in _above_maximum(view, group)]
        self.serving = [h for h in view.hosts if not h.is_retiring and h not in self.excess]
        self.joined = Counter(host.group for host in self.serving)
        self.joined_mib = sum(host.capacity_mib for host in self.serving)
        self.booting = Counter({group.name: _expected(group) for group in view.groups})
        self.launch: Counter[str] = Counter()
        self.recall: list[str] = []
        self.retire: list[str] = []

    def recall_hosts(self) -> None:
        """Cancel the retirement of hosts that are needed again.

        Booting hosts are not counted, because they serve nothing yet and a recall is immediate.
        """
        retiring = [host for host in self.view.hosts if host.is_retiring]
        for host in sorted(retiring, key=lambda host: (-host.used_mib, host.name)):
            group = self.groups.get(host.group)
            if group is None or self._size(group) >= group.max_size:
                continue
            if (
                self.joined_mib < self.forecast_mib
                or self.joined.total() < self.view.floor
                or self.joined[group.name] < group.min_size
            ):
                self.recall.append(host.name)
                self._count(host, 1)

    def launch_hosts(self, groups: list[GroupView]) -> None:
        """Bring each group up to its minimum, then cover the forecast in order of preference."""
        for group in groups:
            self._launch(group, group.min_size - self._size(group))
        for group in groups:
            if group.host_mib > 0:
                for_demand = math.ceil(self._missing_mib() / group.host_mib)
            else:
                # The size of this group's hosts is unknown until the first host joins.
                for_demand = int(self._missing_mib() > 0) - self._size(group)
            self._launch(group, max(for_demand, self._missing_hosts()))

    def retire_excess(self) -> None:
        """Retire hosts above a group's maximum, once the other hosts can hold the demand."""
        if self.joined_mib >= self.view.demand_mib and self.joined.total() >= self.view.floor:
            able = [host.name for host in self.excess if not host.must_stay]
            self.retire += able[: self.view.may_retire]

    def retire_hosts(self, peak_mib: int, least_age_seconds: float) -> None:
        """Retire the emptiest hosts that the recent peak does not need."""
        preference = {name: rank for rank, name in enumerate(self.groups)}
        ours = [host for host in self.serving if host.group in self.groups and not host.must_stay]
        ours.sort(key=lambda host: (host.used_mib, -preference[host.group], -host.age_seconds))
        for host in ours:
            if len(self.retire) >= self.view.may_retire or self.joined.total() <= self.view.floor:
                return
            margin = min(_MARGIN_OF_FORECAST * peak_mib, _MARGIN_OF_HOST * host.capacity_mib)
            is_needed = self.joined_mib - host.capacity_mib < peak_mib + margin
            if is_needed or self.joined[host.group] <= self.groups[host.group].min_size:
                continue
            if host.age_seconds < least_age_seconds:
                # Wait for this host to age, instead of moving a fuller host's sandboxes onto it.
                return
            self.retire.append(host.name)
            self._count(host, -1)

    def alerts(self, errors: dict[str, str]) -> dict[str, str]:
        alerts = {}
        if errors:
            causes = (f"{name} ({error.rstrip('.')})" for name, error in errors.items())
            alerts["no_ec2_capacity"] = f"Hosts could not be launched in {', '.join(causes)}."
        is_full = all(self._size(group) >= group.max_size for group in self.groups.values())
        if is_full and self._is_short():
            most = sum(group.max_size for group in self.groups.values())
            alerts["at_max_size"] = (
                f"The fleet is {self._shortfall()} at its maximum of {_hosts(most)}; "
                "raise a group's max_size."
            )
        return alerts

    def describe_actions(self) -> str:
        actions = [f"launching {_hosts(count)} in {name}" for name, count in self.launch.items()]
        if self.recall:
            actions.insert(0, f"recalling {_hosts(len(self.recall))}")
        if self.retire:
            actions.append(f"retiring {_hosts(len(self.retire))}")
        if self._is_short():
            actions.append(f"{self._shortfall()}, as no group can launch more now")
        text = " and ".join(actions)
        return text[:1].upper() + text[1:]

    def explain(self, outcome: str) -> str:
        view = self.view
        minimum = f" and at least {_hosts(view.floor)}" if view.floor else ""
        spare_mib = max(self.forecast_mib - view.demand_mib - view.pool_mib, 0)
        capacity = sum(host.capacity_mib for host in self.serving)
        booting = sum(map(_expected, view.groups))
        more = f", with {booting:,} more booting" if booting else ""
        return (
            f"Need {_gib(self.forecast_mib)} ({view.demand_mib / 1024:,.1f} for sandboxes, "
            f"{view.pool_mib / 1024:,.1f} for pools, {spare_mib / 1024:,.1f} spare){minimum}. "
            f"Have {_gib(capacity)} on {_hosts(len(self.serving))}{more}. {outcome}."
        )

    def _launch(self, group: GroupView, wanted: int) -> None:
        room = min(group.max_size - self._size(group), group.room - self.launch[group.name])
        if (count := min(wanted, room)) > 0:
            self.launch[group.name] += count
            self.booting[group.name] += count

    def _count(self, host: HostView, change: int) -> None:
        self.joined[host.group] += change
        self.joined_mib += change * host.capacity_mib

    def _size(self, group: GroupView) -> int:
        return self.joined[group.name] + self.booting[group.name]

    def _missing_mib(self) -> int:
        coming = sum(self.booting[name] * group.host_mib for name, group in self.groups.items())
        return self.forecast_mib - self.joined_mib - coming

    def _missing_hosts(self) -> int:
        return self.view.floor - self.joined.total() - self.booting.total()

    def _is_short(self) -> bool:
        return self._missing_mib() > 0 or self._missing_hosts() > 0

    def _shortfall(self) -> str:
        if self._missing_mib() > 0:
            return f"{_gib(self._missing_mib())} short"
        return f"{_hosts(self._missing_hosts())} short of the minimum fleet size"


def _why_idle(view: FleetView, forecast_mib: int, policy: ScalingPolicy) -> str:
    unhindered = _Draft(replace(view, may_retire=1), forecast_mib)
    unhindered.retire_hosts(forecast_mib, least_age_seconds=0)
    if not unhindered.retire:
        return "No change"
    if view.may_retire <= 0:
        return "Surplus hosts are kept, because no host may be drained now"
    delay = policy.scale_in_after_seconds
    return f"Surplus hosts are retired once they have been unneeded for {delay:g} s"


def _above_maximum(view: FleetView, group: GroupView) -> list[HostView]:
    """Return the emptiest hosts of a group that is larger than its maximum."""
    members = [host for host in view.hosts if host.group == group.name and not host.is_retiring]
    members.sort(key=lambda host: (not host.must_stay, -host.used_mib, host.name))
    return members[group.max_size :]


def _has_failed(group: GroupView) -> bool:
    return bool(group.launch_error) and group.unfilled > 0


def _expected(group: GroupView) -> int:
    return max(group.booting - group.unfilled, 0) if _has_failed(group) else group.booting


def _gib(mib: int) -> str:
    return f"{mib / 1024:,.1f} GiB"


def _hosts(count: int) -> str:
    return "1 host" if count == 1 else f"{count:,} hosts"
