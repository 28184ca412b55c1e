import asyncio
import logging

from fireyard.control.controllers import clean_up, evacuation, fleet, gauges, idle, pools, storage
from fireyard.control.services import Services
from fireyard.model.errors import UnavailableError
from fireyard.store.leadership import leadership

log = logging.getLogger(__name__)

_CONTROLLERS = (
    clean_up.finish_abandoned_operations,
    clean_up.finish_abandoned_builds,
    clean_up.notice_lost_hosts,
    idle.apply_idle_policies,
    pools.tend_pools,
    evacuation.evacuate_hosts,
    fleet.tend_fleet,
    clean_up.expire_old_sandboxes,
    clean_up.keep_records,
    clean_up.expire_e2b_records,
    storage.remove_unused_objects,
    gauges.measure_fleet,
)


async def run_controllers_when_leader(services: Services) -> None:
    interval = services.settings.controller_seconds
    while True:
        try:
            async with leadership(services.database, interval) as confirm_leadership:
                log.info("this replica now leads")
                while True:
                    for controller in _CONTROLLERS:
                        await confirm_leadership()
                        await controller(services)
                    await asyncio.sleep(interval)
        except UnavailableError as error:
            log.warning("not leading: %s", error.__cause__)
        except Exception:  # The API shares this process, and must outlive any controller's bug.
            log.exception("a controller failed")
        gauges.forget_fleet()
        await asyncio.sleep(interval)
