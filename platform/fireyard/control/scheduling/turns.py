"""The pure function that decides which waiting creates go next."""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Literal

from fireyard.control.scheduling.rank import room_for
from fireyard.model.hosts import HostInfo
from fireyard.model.sandboxes import MachineSize
from fireyard.store.fleet.waiting_creates import Waiter

Verdict = Literal["turn", "quota", "capacity"]
"""A create may go now, or else what the create or an earlier create of its organisation lacks."""


@dataclass
class _Given:
    """What one organisation's turns add up to."""

    sandboxes: int = 0
    vcpus: int = 0
    memory_mib: int = 0

    def plus(self, waiter: Waiter) -> "_Given":
        return _Given(
            self.sandboxes + waiter.sandboxes,
            self.vcpus + waiter.sandboxes * waiter.vcpus,
            self.memory_mib + waiter.sandboxes * waiter.memory_mib,
        )

    def exceeds_quota_of(self, waiter: Waiter) -> bool:
        needs = (
            (self.sandboxes, waiter.spare_sandboxes),
            (self.vcpus, waiter.spare_vcpus),
            (self.memory_mib, waiter.spare_memory_mib),
        )
        return any(spare is not None and needed > spare for needed, spare in needs)


def choose_turns(waiters: list[Waiter], hosts: list[HostInfo]) -> dict[str, Verdict]:
    """Return a verdict for each waiter, by holder. `waiters` must be oldest first.

    Free room goes to the organisation that uses the least memory. Each organisation's own creates
    go in order, so a create that does not fit holds up only its own organisation.
    """
    queues: defaultdict[str, deque[Waiter]] = defaultdict(deque)
    for waiter in waiters:
        queues[waiter.organisation_id].append(waiter)
    given: defaultdict[str, _Given] = defaultdict(_Given)
    hosts = [host for host in hosts if host.takes_sandboxes]
    verdicts: dict[str, Verdict] = {}
    while queues:
        owner = min(queues, key=lambda it: queues[it][0].used_memory_mib + given[it].memory_mib)
        waiter = queues[owner][0]
        total = given[owner].plus(waiter)
        if total.exceeds_quota_of(waiter):
            verdicts |= {blocked.holder: "quota" for blocked in queues.pop(owner)}
        elif (remaining := _after_placing(waiter, hosts)) is None:
            verdicts |= {blocked.holder: "capacity" for blocked in queues.pop(owner)}
        else:
            hosts, given[owner], verdicts[waiter.holder] = remaining, total, "turn"
            queues[owner].popleft()
            if not queues[owner]:
                del queues[owner]
    return verdicts


def _after_placing(waiter: Waiter, hosts: list[HostInfo]) -> list[HostInfo] | None:
    """Return the hosts with the waiter's sandboxes added, or None if they do not fit."""
    size = MachineSize(vcpus=waiter.vcpus, memory_mib=waiter.memory_mib, disk_mib=0)
    after, unplaced = list(hosts), waiter.sandboxes
    for position, host in enumerate(hosts):
        if count := min(unplaced, room_for(host, size)):
            after[position] = host.with_more(count, count * size.vcpus, count * size.memory_mib)
            if not (unplaced := unplaced - count):
                return after
    return None
