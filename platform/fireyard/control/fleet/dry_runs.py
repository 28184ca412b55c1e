"""Pure functions that predict what a drain or a roll would do."""

from collections import Counter
from collections.abc import Sequence

from fireyard.control.scheduling.rank import rank_destinations
from fireyard.model.host_changes import AffectedTenant, DrainPlan, PlannedMove, RollPlan
from fireyard.model.plurals import counted
from fireyard.store.fleet.autoscaler import FleetRow
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.residents import Resident
from fireyard.store.fleet.rolls import RollRow
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage.snapshots import Dependants


def plan_drain(
    host: HostRow, fleet: Sequence[HostRow], sandboxes: Sequence[SandboxRow], failed_disks: int
) -> DrainPlan:
    """Place the host's sandboxes in turn, with the ranking that real moves use."""
    hosts, moves = {other.name: other for other in fleet}, []
    for sandbox in sandboxes:
        ranked = rank_destinations(list(hosts.values()), host, sandbox.size, sandbox.next_host)
        if best := next(iter(ranked), None):
            hosts[best.name] = best.with_more(1, sandbox.vcpus, sandbox.memory_mib)
        moves.append(
            PlannedMove(
                **vars(sandbox), sandbox=sandbox.id, destination=best.name if best else None
            )
        )
    obstacles = []
    if not host.is_ready:
        obstacles.append(f"Host {host.name} is not sending heartbeats, so nothing can be moved.")
    if stuck := sum(move.destination is None for move in moves):
        obstacles.append(
            f"No other host has room for {counted(stuck, 'sandbox')}. Add a host first."
        )
    return DrainPlan(moves=moves, failed_disks=failed_disks, obstacles=obstacles)


def plan_roll(
    hosts: Sequence[HostRow],
    batch: int,
    fleet: FleetRow,
    latest: RollRow | None,
    residents: Sequence[Resident],
    dependants: Sequence[Dependants],
) -> RollPlan:
    """List the batches and the tenants of a roll that replaces `hosts`."""
    names = [host.name for host in sorted(hosts, key=lambda host: host.used_memory_mib)]
    obstacles = [
        f"The switch `{name}` is `{switch}`. Run `fireyard fleet scale --{name} on`."
        for name in ("growing", "retiring")
        if (switch := getattr(fleet, name)) != "on"
    ]
    if latest and latest.is_unfinished:
        obstacles.append(f"An earlier roll is {latest.state}. Resume or cancel that roll.")
    obstacles += [f"Host {it.name} is not sending heartbeats." for it in hosts if not it.is_ready]
    obstacles += [
        f"Group {group.name} cannot launch hosts: {group.launch_error}"
        for group in fleet.groups
        if group.launch_error
    ]
    tenants = Counter(sandbox.organisation for sandbox in residents)
    return RollPlan(
        batches=[names[first : first + batch] for first in range(0, len(names), batch)],
        tenants=[
            AffectedTenant(organisation=name, sandboxes=count)
            for name, count in tenants.most_common()
        ],
        suspended_sandboxes=sum(group.sandboxes for group in dependants),
        checkpoints=sum(group.checkpoints for group in dependants),
        obstacles=obstacles,
    )
