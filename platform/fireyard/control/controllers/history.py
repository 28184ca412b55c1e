"""Controllers for the command log and for steps."""

from fireyard.control.wiring import Services
from fireyard.model import limits
from fireyard.model.snapshots import UNSTORED_SECONDS
from fireyard.store.history import command_log, step_saves, steps


async def save_remaining_steps(services: Services) -> None:
    """Capture and upload the steps that no request has started on, or that a failure has left."""
    for sandbox_id in await step_saves.list_sandboxes_with_work(services.database):
        services.history.catch_up(sandbox_id)


async def trim_histories(services: Services) -> None:
    """Keep each organisation's log and steps within their limits."""
    await step_saves.lose_old_uploads(services.database, UNSTORED_SECONDS)
    await command_log.trim(services.database, limits.LOGGED_COMMANDS)
    await steps.trim(services.database, limits.LOGGED_STEPS)
