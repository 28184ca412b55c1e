"""Which controllers the leader runs, and how often."""

from fireyard.control.controllers import (
    background_saves,
    clean_up,
    evacuation,
    fleet,
    gauges,
    history,
    idle,
    node_drains,
    pools,
    storage,
)
from fireyard.control.controllers.leader import Controller
from fireyard.control.http.e2b.clean_up import expire_e2b_records
from fireyard.control.settings import ControlSettings

_SWEEP_SECONDS = 60


def list_controllers(settings: ControlSettings) -> list[Controller]:
    """Return every controller, with its interval."""
    usual = settings.controller_seconds
    sweep = usual + min(_SWEEP_SECONDS, settings.object_retention_seconds)
    return [
        Controller(clean_up.finish_abandoned_operations, usual),
        Controller(clean_up.finish_abandoned_builds, usual),
        Controller(clean_up.notice_lost_hosts, usual),
        Controller(idle.apply_idle_policies, usual),
        Controller(background_saves.save_changed_sandboxes, usual),
        Controller(history.save_remaining_steps, usual),
        Controller(pools.reconcile_pools, usual),
        Controller(evacuation.evacuate_hosts, usual),
        Controller(node_drains.follow_node_drains, settings.fleet_seconds),
        Controller(fleet.reconcile_fleet, settings.fleet_seconds),
        Controller(clean_up.close_lapsed_approvals, usual),
        Controller(clean_up.expire_old_sandboxes, usual),
        Controller(clean_up.publish_events, usual),
        Controller(clean_up.purge_old_records, usual),
        Controller(expire_e2b_records, usual),
        Controller(history.trim_histories, sweep),
        Controller(storage.collect_garbage, sweep),
        Controller(gauges.measure_fleet, 5 * usual),
    ]
