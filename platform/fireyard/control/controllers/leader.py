"""Running the controllers on the elected replica, each in a loop of its own.

A controller that fails or hangs affects no other, and does not cost the replica its leadership.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from fireyard.control.controllers import gauges
from fireyard.control.runtime.background import until_first_ends
from fireyard.control.runtime.metrics import CONTROLLER_FAILING
from fireyard.control.wiring import Services
from fireyard.model.errors import UnavailableError
from fireyard.store.leadership import leadership

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Controller:
    """A function that the leader calls repeatedly."""

    reconcile: Callable[[Services], Awaitable[None]]
    """Makes one pass."""
    seconds: float
    """The time between the end of one pass and the start of the next."""


async def run_controllers_when_leader(services: Services, controllers: list[Controller]) -> None:
    """Wait to be elected, run the controllers until leadership is lost, and wait again."""
    interval = services.settings.controller_seconds
    while True:
        try:
            async with leadership(services.database, interval) as confirm:
                log.info("this replica now leads")
                # Stagger the controllers, so that they do not take every connection at once.
                step = interval / len(controllers)
                await until_first_ends(
                    *(
                        _repeat(services, controller, confirm, delay=index * step)
                        for index, controller in enumerate(controllers)
                    )
                )
        except UnavailableError as error:
            log.warning("not leading: %s", error.__cause__)
        except Exception:  # The API shares this process, and must outlive any bug here.
            log.exception("the election failed")
        gauges.forget_fleet()
        CONTROLLER_FAILING.clear()
        await services.clock.sleep(interval)


async def _repeat(
    services: Services,
    controller: Controller,
    confirm_leadership: Callable[[], Awaitable[None]],
    delay: float,
) -> None:
    name = controller.reconcile.__name__
    await services.clock.sleep(delay)
    while True:
        await confirm_leadership()
        has_failed = True
        try:
            await controller.reconcile(services)
            has_failed = False
        except UnavailableError as error:
            log.warning("controller %s failed: %s", name, error.__cause__ or error)
        except Exception:
            log.exception("controller %s failed", name)
        CONTROLLER_FAILING.labels(name).set(has_failed)
        await services.clock.sleep(controller.seconds)
