"""Saving each sandbox that has changed, every `checkpoint_every` seconds.

A sandbox's next operation waits for its save. So a save begins only when its host can start on
the save at once, and the backlog stays here.
"""

import logging
from collections import Counter

from fireyard.control.sandboxes.save import begin_save
from fireyard.control.wiring import Services
from fireyard.model.errors import Code, FireyardError
from fireyard.model.ids import new_id
from fireyard.model.snapshots import PERIODIC_CHECKPOINT
from fireyard.store.lifecycle import activity, background_saves, sandboxes
from fireyard.store.lifecycle.background_saves import DueSave
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, OperationDetail

log = logging.getLogger(__name__)

_SAVES_PER_HOST = 8
_SAVES_PER_ORGANISATION_AND_HOST = 6
_CANDIDATES_PER_ORGANISATION_AND_HOST = 32


async def save_changed_sandboxes(services: Services) -> None:
    """Start a pass over each host that has sandboxes due, unless its last pass is still going."""
    by_host: dict[str, list[DueSave]] = {}
    limit = _CANDIDATES_PER_ORGANISATION_AND_HOST
    for due in await background_saves.list_due(services.database, limit):
        by_host.setdefault(due.host, []).append(due)
    for host, waiting in by_host.items():
        services.background.start_once(f"save {host}", _save_on(services, host, waiting))


async def _save_on(services: Services, host: str, waiting: list[DueSave]) -> None:
    saving = Counter(await background_saves.list_saving_organisations(services.database, host))
    for due in waiting:
        if saving.total() >= _SAVES_PER_HOST:
            return
        if saving[due.organisation_id] < _SAVES_PER_ORGANISATION_AND_HOST:
            saving[due.organisation_id] += await _begin_if_changed(services, due)


async def _begin_if_changed(services: Services, due: DueSave) -> bool:
    """Begin the sandbox's save, and return whether one began."""
    database = services.database
    sandbox = await sandboxes.find(database, due.id)
    if sandbox is None or sandbox.operation or sandbox.state not in RESIDENT:
        return False
    try:
        if not await services.workers.has_changed(sandbox):
            await background_saves.note_unchanged(database, sandbox, due.now)
            return False
    except FireyardError as error:
        if error.code == Code.DATABASE_UNAVAILABLE:
            raise
        log.warning("cannot save sandbox %s in the background: %s", sandbox.id, error.detail)
        await activity.postpone_saving(database, sandbox.id, services.settings.save_retry_seconds)
        return False
    detail = OperationDetail(
        checkpoint_id=new_id(), checkpoint_name=PERIODIC_CHECKPOINT, automatic="background"
    )
    if begun := await begin_save(database, sandbox, detail):
        services.executor.spawn(begun)
    return begun is not None
