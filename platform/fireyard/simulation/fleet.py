"""Virtual hosts, and the sandboxes and warm VMs on them. Every VM takes one slot of a host."""

from collections import Counter, deque
from dataclasses import dataclass
from operator import attrgetter
from random import Random

from fireyard.simulation.scenario import Scenario


@dataclass(eq=False, slots=True)
class VirtualHost:
    """A simulated host, with one slot for each VM that fits."""

    name: str
    slots: int
    joins_at: float
    used: int = 0
    is_retiring: bool = False


class VirtualFleet:
    """Places simulated sandboxes and pooled VMs on hosts."""

    def __init__(self, hosts: list[VirtualHost], scenario: Scenario) -> None:
        self.hosts = hosts
        """The hosts that have joined. Booting hosts are not included."""
        self.resident = 0
        self._refill_seconds = scenario.refill_seconds
        self._random = Random(f"fleet {scenario.seed}")
        # A failed create is kept with no host, so that its delete removes no other sandbox.
        self._sandboxes: list[VirtualHost | None] = []
        self._ready: deque[VirtualHost] = deque()
        self._starting: deque[tuple[int, VirtualHost]] = deque()

    def delete(self, count: int) -> None:
        """Delete `count` sandboxes, chosen at random."""
        sandboxes, draw = self._sandboxes, self._random.random
        for _ in range(count):
            index = int(draw() * len(sandboxes))
            host, sandboxes[index] = sandboxes[index], sandboxes[-1]
            sandboxes.pop()
            if host:
                host.used -= 1
                self.resident -= 1

    def create(self, count: int, now: int) -> tuple[int, int]:
        """Create sandboxes. Return the number of pool hits, and the number that found no room."""
        while self._starting and self._starting[0][0] <= now:
            self._ready.append(self._starting.popleft()[1])
        hits = min(count, len(self._ready))
        placed = [self._ready.popleft() for _ in range(hits)]
        placed += self._take_slots_for_sandboxes(count - hits)
        unmet = count - len(placed)
        self._sandboxes += placed
        self._sandboxes += [None] * unmet
        self.resident += len(placed)
        return hits, unmet

    def resize_pool(self, target: int, now: int) -> None:
        """Start or evict pooled VMs to reach `target`, as far as there is room."""
        missing = target - len(self._ready) - len(self._starting)
        ready_at = now + self._refill_seconds
        self._starting += [(ready_at, host) for host in self._take_free_slots(missing)]
        for host in self._evict(-missing):
            host.used -= 1

    def retire(self, host: VirtualHost) -> None:
        """Stop placing VMs on the host, and delete its pooled VMs."""
        host.is_retiring = True
        warm = len(self._ready) + len(self._starting)
        self._ready = deque(other for other in self._ready if other is not host)
        self._starting = deque(vm for vm in self._starting if vm[1] is not host)
        host.used -= warm - len(self._ready) - len(self._starting)

    def drain(self, moves: int) -> None:
        """Move up to `moves` sandboxes off each retiring host, and terminate the empty hosts."""
        if not any(host.is_retiring for host in self.hosts):
            return
        taken: Counter[VirtualHost] = Counter()
        leaving = []
        for index, host in enumerate(self._sandboxes):
            if host and host.is_retiring and taken[host] < moves:
                taken[host] += 1
                leaving.append((index, host))
        slots = self._take_slots_for_sandboxes(len(leaving))
        for (index, source), destination in zip(leaving, slots, strict=False):
            source.used -= 1
            self._sandboxes[index] = destination
        self.hosts = [host for host in self.hosts if host.used or not host.is_retiring]

    def _take_slots_for_sandboxes(self, count: int) -> list[VirtualHost]:
        slots = self._take_free_slots(count)
        return slots + self._evict(count - len(slots))

    def _take_free_slots(self, count: int) -> list[VirtualHost]:
        """Take slots on the fullest hosts first, so that other hosts can become empty."""
        slots: list[VirtualHost] = []
        if count <= 0:
            return slots
        with_room = [host for host in self.hosts if host.used < host.slots and not host.is_retiring]
        for host in sorted(with_room, key=attrgetter("used"), reverse=True):
            taken = min(host.slots - host.used, count)
            host.used += taken
            slots += [host] * taken
            count -= taken
            if not count:
                break
        return slots

    def _evict(self, count: int) -> list[VirtualHost]:
        """Take slots from the pool, newest first. They still count as used."""
        slots: list[VirtualHost] = []
        while len(slots) < count and (self._starting or self._ready):
            slots.append(self._starting.pop()[1] if self._starting else self._ready.pop())
        return slots
