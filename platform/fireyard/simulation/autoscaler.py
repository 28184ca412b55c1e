"""A stand-in for the control plane's autoscaler loop and for the cloud."""

from collections import deque

from fireyard.model.limits import KIB
from fireyard.planning.fleet import FleetView, GroupView, HostView
from fireyard.planning.hosts import plan_hosts
from fireyard.planning.policy import ScalingPolicy
from fireyard.planning.state import Memory
from fireyard.simulation.fleet import VirtualFleet, VirtualHost
from fireyard.simulation.scenario import Scenario

TICK_SECONDS = 10
_SANDBOX_MIB = KIB
_GROUP = "simulated"


class VirtualAutoscaler:
    """Calls `plan_hosts` with a view of the virtual fleet, and applies each plan."""

    def __init__(self, fleet: VirtualFleet, scenario: Scenario, policy: ScalingPolicy) -> None:
        self.booting: deque[VirtualHost] = deque()
        self.launches = 0
        self._fleet = fleet
        self._scenario = scenario
        self._policy = policy
        self._state = Memory()
        self._retired_at: deque[int] = deque()

    def start(self, sandboxes: int, pool_target: int) -> None:
        """Begin with the hosts that the policy wants for the first demand, already joined."""
        plan, _ = plan_hosts(self._view(0, sandboxes, pool_target), Memory(), self._policy)
        count = max(
            plan.launch.get(_GROUP, 0), self._scenario.min_hosts, self._scenario.floor_at(0)
        )
        slots = self._scenario.host_sandboxes
        self._fleet.hosts += [VirtualHost(f"first-{number}", slots, 0) for number in range(count)]

    def tick(self, now: int, unmet_last_minute: int, pool_target: int) -> None:
        """Join the hosts that have booted, advance the drains, and apply a new plan."""
        fleet = self._fleet
        while self.booting and self.booting[0].joins_at <= now:
            fleet.hosts.append(self.booting.popleft())
        while self._retired_at and self._retired_at[0] <= now - 3600:
            self._retired_at.popleft()
        rate = self._scenario.moves_per_minute
        fleet.drain(rate * now // 60 - rate * (now - TICK_SECONDS) // 60)

        view = self._view(now, fleet.resident + unmet_last_minute, pool_target)
        plan, self._state = plan_hosts(view, self._state, self._policy)
        for host in fleet.hosts:
            if host.name in plan.recall:
                host.is_retiring = False
            elif host.name in plan.retire:
                fleet.retire(host)
                self._retired_at.append(now)
        for _ in range(plan.launch.get(_GROUP, 0)):
            self.launches += 1
            joins_at = now + self._policy.host_boot_seconds
            self.booting.append(
                VirtualHost(str(self.launches), self._scenario.host_sandboxes, joins_at)
            )

    def _view(self, now: int, sandboxes: int, pool_target: int) -> FleetView:
        scenario = self._scenario
        host_mib = scenario.host_sandboxes * _SANDBOX_MIB
        group = GroupView(
            name=_GROUP,
            min_size=scenario.min_hosts,
            max_size=scenario.max_hosts,
            host_mib=host_mib,
            booting=len(self.booting),
            room=scenario.max_hosts - len(self._fleet.hosts) - len(self.booting),
        )
        hosts = [
            HostView(
                name=host.name,
                group=_GROUP,
                capacity_mib=host_mib,
                used_mib=host.used * _SANDBOX_MIB,
                age_seconds=now - host.joins_at,
                is_retiring=host.is_retiring,
            )
            for host in self._fleet.hosts
        ]
        return FleetView(
            now=now,
            groups=[group],
            hosts=hosts,
            demand_mib=sandboxes * _SANDBOX_MIB,
            pool_mib=pool_target * _SANDBOX_MIB,
            floor=scenario.floor_at(now),
            may_retire=self._policy.retirements_per_hour - len(self._retired_at),
        )
