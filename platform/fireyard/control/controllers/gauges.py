"""Fleet-wide metrics. Only the leader exports them, so that sums are never doubled."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import REGISTRY, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from fireyard.control.fleet.alerts import SAVE_GRACE_SECONDS, troubles_of
from fireyard.control.scheduling.rank import free_mib, is_scaled_to_zero
from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.hosts import HostStatus
from fireyard.model.sandboxes import State
from fireyard.store.fleet import autoscaler, pools, unmet_demand
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.lifecycle import background_saves, sandboxes

_PASSES_UNTIL_STALE = 30


class _Latest(Collector):
    def __init__(self) -> None:
        self.metrics: list[Metric] = []
        self.good_until = 0.0

    def collect(self) -> list[Metric]:
        is_fresh = time.monotonic() < self.good_until
        leads = GaugeMetricFamily("fireyard_leader", "Whether this replica leads.", int(is_fresh))
        return [leads, *(self.metrics if is_fresh else [])]


_latest = _Latest()
REGISTRY.register(_latest)


def forget_fleet() -> None:
    """Stop exporting the fleet's metrics, because this replica is no longer the leader."""
    _latest.good_until = 0


async def measure_fleet(services: Services) -> None:
    """Read the fleet's current figures from the database, for the next scrape."""
    database, interval = services.database, services.settings.controller_seconds
    hosts = await services.scheduler.list_hosts()
    counts = await sandboxes.count_by_state(database)
    states = {state.value: counts.get(state, 0) for state in State if state != State.DELETED}
    unmet = (await unmet_demand.measure(database)).total_mib * limits.MIB
    fleet = await autoscaler.read(database)
    alerts = dict.fromkeys(fleet.alerts, 1)
    is_waking = (
        is_scaled_to_zero(services.settings.host_groups, hosts)
        and any(group.booting for group in fleet.groups)
        and not alerts
    )
    behind = await background_saves.count_behind(database, SAVE_GRACE_SECONDS)
    found = [pool.info for pool in await pools.list_all(database)]
    creates = CounterMetricFamily(
        "fireyard_pool_creates", "Creates that match a warm pool.", labels=["pool", "outcome"]
    )
    for pool in found:
        creates.add_metric([pool.name, "hit"], pool.hits)
        creates.add_metric([pool.name, "miss"], pool.misses)
    _latest.metrics = [
        *_of_hosts(hosts),
        _by("state", "fireyard_sandboxes", "Sandboxes.", states),
        _by("name", "fireyard_fleet_alert", "The autoscaler's findings.", alerts),
        GaugeMetricFamily("fireyard_refused_bytes", "Memory of recent unmet demand.", unmet),
        GaugeMetricFamily(
            "fireyard_fleet_waking", "Whether an empty fleet's first host is booting.", is_waking
        ),
        GaugeMetricFamily("fireyard_saves_behind", "Sandboxes overdue for a save.", behind),
        creates,
        _by("pool", "fireyard_pool_ready", "Ready pooled VMs.", {p.name: p.ready for p in found}),
        _by("pool", "fireyard_pool_target", "Target pool size.", {p.name: p.target for p in found}),
    ]
    _latest.good_until = time.monotonic() + _PASSES_UNTIL_STALE * interval


def _of_hosts(hosts: list[HostRow]) -> Iterator[Metric]:
    counted = Counter("lost" if host.lost_at else host.status for host in hosts)
    statuses = {name: counted[name] for name in (*get_args(HostStatus), "lost") if name != "ended"}
    yield _by("status", "fireyard_hosts", "Hosts.", statuses)

    serving = [host for host in hosts if host.takes_sandboxes]
    capacity = sum(host.memory_mib for host in serving) * limits.MIB
    yield GaugeMetricFamily("fireyard_capacity_bytes", "Memory of hosts in service.", capacity)
    free = free_mib(serving) * limits.MIB
    yield GaugeMetricFamily("fireyard_headroom_bytes", "Free memory of hosts in service.", free)

    troubles = GaugeMetricFamily(
        "fireyard_host_trouble", "1 while a host has this problem.", labels=["host", "trouble"]
    )
    for host in hosts:
        for trouble in troubles_of(host):
            troubles.add_metric([host.name, trouble], 1)
    yield troubles


def _by(label: str, name: str, meaning: str, values: Mapping[str, int]) -> Metric:
    metric = GaugeMetricFamily(name, meaning, labels=[label])
    for key, value in values.items():
        metric.add_metric([key], value)
    return metric
