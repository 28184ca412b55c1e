"""Recording where the time of a slow create went, for the sandbox's timeline."""

from contextlib import suppress

from fireyard.model.errors import UnavailableError
from fireyard.model.objectives import SLOW_CREATE_SECONDS
from fireyard.serving.phases import Stopwatch
from fireyard.store.database import Database
from fireyard.store.fleet import pools
from fireyard.store.lifecycle import events
from fireyard.store.lifecycle.events import PoolMiss, SlowCreate
from fireyard.store.lifecycle.inserts import NewSandbox
from fireyard.store.lifecycle.sandbox_rows import SandboxRow


async def record_if_slow(
    database: Database, new: NewSandbox, sandbox: SandboxRow, stopwatch: Stopwatch
) -> None:
    """Store the phases of a create that missed the latency objective."""
    if sum(stopwatch.seconds.values()) <= SLOW_CREATE_SECONDS:
        return
    with suppress(UnavailableError):  # The sandbox runs, so the create must not fail now.
        slow = SlowCreate(
            phases=[(name, round(seconds, 3)) for name, seconds in stopwatch.seconds.items()],
            pool_miss=None if sandbox.source == "pool" else await _why_no_pool(database, new),
        )
        await events.note_slow_create(database, sandbox.id, slow)


async def _why_no_pool(database: Database, new: NewSandbox) -> PoolMiss:
    if new.volumes:
        return "volumes"
    shapes = {new.source.shape, new.source.generic_shape} - {None}
    has_pool = any(shapes & {it.shape, it.generic_shape} for it in await pools.list_all(database))
    return "empty" if has_pool else "no_pool"
