"""The fleet controller: read the fleet's state, then terminate, roll and scale hosts."""

import logging
from functools import partial

from fireyard.control.cloud.provider import Cloud, CloudError, Instance
from fireyard.control.fleet.cycle import ReconcileCycle
from fireyard.control.fleet.roll import roll_fleet
from fireyard.control.fleet.scaling import scale_fleet
from fireyard.control.fleet.state import FleetState
from fireyard.control.fleet.termination import terminate_hosts
from fireyard.control.fleet.unrestorable import CANARY_CHECKPOINT
from fireyard.control.wiring import Services
from fireyard.model.plurals import counted
from fireyard.store.fleet import autoscaler, host_status, outages, rolls, unmet_demand
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.storage import snapshots

log = logging.getLogger(__name__)


async def reconcile_fleet(services: Services) -> None:
    """Make one pass over the fleet. With no cloud configured, hosts are left alone."""
    await unmet_demand.purge(services.database)
    if services.cloud:
        await _run_cycle(services, services.cloud)


async def _run_cycle(services: Services, cloud: Cloud) -> None:
    try:
        cycle = ReconcileCycle(
            services.database,
            services.settings,
            services.background,
            cloud,
            await _read_state(services, cloud),
        )
    except CloudError as error:
        log.warning("cannot read the fleet's state: %s", error)
        await autoscaler.note_findings(
            services.database, {"cloud_failing": str(error)}, groups=None
        )
    else:
        roll = partial(roll_fleet, canary=services.canary)
        scale = partial(scale_fleet, canary=services.canary)
        for step in (terminate_hosts, roll, scale):
            with cycle.catching_cloud_errors():
                await step(cycle)
        alerts = cycle.alerts | _alerts_of(cycle.state)
        for name in alerts.keys() - cycle.state.fleet.alerts.keys():
            log.warning("alert %s: %r", name, alerts[name])
        await autoscaler.note_findings(services.database, alerts, cycle.state.describe_groups())


async def _read_state(services: Services, cloud: Cloud) -> FleetState:
    """Read the cloud, then the database. The database is last because it guards every change."""
    database, groups = services.database, await cloud.list_groups()
    instances = {i.host: i for group in groups for i in group.instances if i.host}
    hosts = await services.scheduler.list_hosts()
    unlinked = [host for host in hosts if _may_link(host, instances.get(host.name))]
    for host in unlinked:
        await host_status.link(database, host, instances[host.name].id)
    if unlinked:
        hosts = await services.scheduler.list_hosts()
    return FleetState(
        groups,
        hosts,
        await autoscaler.read(database),
        await rolls.latest(database),
        await snapshots.count_dependants(database, CANARY_CHECKPOINT),
        await outages.seconds_since_gap(database),
    )


def _may_link(host: HostRow, instance: Instance | None) -> bool:
    """Return whether the host is this instance, and not an older host that had the same name."""
    heard_at = host.last_heartbeat_at
    return bool(instance and not host.instance_id and heard_at and heard_at > instance.launched_at)


def _alerts_of(state: FleetState) -> dict[str, str]:
    alerts = {}
    present = [host for host in state.hosts if not host.lost_at and host.status != "ending"]
    for group in state.dependants if state.serving else []:
        if not any(host.can_load(group.traits) for host in present):
            alerts["snapshots_stranded"] = (
                f"No host can load {counted(group.sandboxes, 'suspended sandbox')} and "
                f"{counted(group.checkpoints, 'checkpoint')}, which need {group.traits}."
            )
    for host in state.hosts:
        if host.problem and host.status in ("draining", "on_trial"):
            name = "drain_stuck" if host.status == "draining" else "trial_stuck"
            alerts[name] = f"Host {host.name}: {host.problem}"
        if host.is_ready and host.usage and host.pressure in ("short", "critical"):
            alerts["host_pressure"] = f"Host {host.name} is short of {host.usage.short_of}."
    return alerts
