"""How many sandboxes one control replica creates in a second, on simulated hosts."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from fireyard.bench.plain_http import PlainHttp
from fireyard.bench.results import Figure, Row, Rows
from fireyard.bench.simulated_platform import SimulatedPlatform
from fireyard.bench.target import POOLED_MIB

_CLIENTS = 16
_BATCH_CLIENTS = 2
_BATCH_SANDBOXES = 250


def sustained_creates(fleet: SimulatedPlatform, first_release: Figure | None = None) -> Rows:
    """Measure single creates while the pool refills. Pool misses count too."""
    seconds = fleet.target.effort.of(20, quick=2)
    hosts, room = _hosts_and_room(fleet)
    request = fleet.target.request(memory_mib=POOLED_MIB)

    def create_until(deadline: float) -> list[str]:
        sources: list[str] = []
        with closing(PlainHttp(fleet.connection.url, fleet.connection.api_key)) as http:
            while time.monotonic() < deadline and len(sources) < room // 2 // _CLIENTS:
                sources.append(http.timed("POST", "/v1/sandboxes", request)[1]["source"])
        return sources

    with fleet.target.pool(room // 20) as wait_until_full, ThreadPoolExecutor(_CLIENTS) as clients:
        wait_until_full()
        with fleet.cpu_meter() as spent:
            started = time.monotonic()
            made = clients.map(create_until, [started + seconds] * _CLIENTS)
            sources = Counter(source for own in made for source in own)
            rate = sources.total() / (time.monotonic() - started)
    warm = sources["pool"] / sources.total()
    yield Row(
        measure=f"Single creates on {hosts} hosts, {warm:.0%} warm",
        value=rate,
        unit="per s",
        baseline=first_release,
        at_least=2 if first_release else None,
    )
    yield from _cpu_for_each(spent, sources.total())


def batch_creates(fleet: SimulatedPlatform, first_release: Figure | None) -> Rows:
    """Fill half of the fleet with batches. Each batch returns when its sandboxes are running."""
    hosts, room = _hosts_and_room(fleet)
    request = fleet.target.request(count=_BATCH_SANDBOXES)

    def create(_: int) -> int:
        with closing(PlainHttp(fleet.connection.url, fleet.connection.api_key)) as http:
            return len(http.timed("POST", "/v1/sandboxes/batch", request)[1]["items"])

    with ThreadPoolExecutor(_BATCH_CLIENTS) as clients, fleet.cpu_meter() as spent:
        started = time.monotonic()
        made = sum(clients.map(create, range(room // 2 // _BATCH_SANDBOXES)))
        rate = made / (time.monotonic() - started)
    yield Row(
        measure=f"Creates in batches of {_BATCH_SANDBOXES} on {hosts} hosts",
        value=rate,
        unit="per s",
        baseline=first_release,
        at_least=15 if first_release else None,
    )
    yield from _cpu_for_each(spent, made)


def _hosts_and_room(fleet: SimulatedPlatform) -> tuple[int, int]:
    hosts = list(fleet.target.client.list_hosts())
    return len(hosts), sum(host.max_sandboxes - host.used_sandboxes for host in hosts)


def _cpu_for_each(spent: dict[str, float], sandboxes: int) -> Rows:
    for program, cpu_seconds in spent.items():
        name = f"CPU time of {program} for each of those"
        each = 1000 * cpu_seconds / sandboxes
        yield Row(measure=name, value=each, unit="ms", needs_baseline=False)
