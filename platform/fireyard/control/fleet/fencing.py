"""Fencing: declaring that nothing runs on a host, so that its sandboxes may run elsewhere."""

from itertools import groupby

from fireyard.model.hosts import Fenced, LostVolume
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.fleet import host_losses, hosts, outages
from fireyard.store.history import step_saves
from fireyard.store.lifecycle import transitions
from fireyard.store.storage import volume_losses


async def fence(database: Database, host: str) -> Fenced:
    """Fail the host's sandboxes, and record which volumes lost data with the host."""
    cause = host_losses.cause_of_loss(host)
    async with database.transaction() as transaction:
        lost = await volume_losses.list_unsaved_on(transaction, host)
        for writer, volumes in groupby(lost, lambda volume: volume.writer):
            await volume_losses.record(transaction, writer, " ".join([cause, *map(_loss, volumes)]))
        fenced = await transitions.fence(transaction, host, cause)
        await step_saves.lose_uploads_on(transaction, host, cause)
        await host_losses.record(transaction, host)
        await outages.stop_awaiting(transaction, host)
        await hosts.forget_unknown_vms(transaction, host)
    failed = [sandbox for sandbox in fenced if sandbox.state == State.FAILED]
    return Fenced(
        recoverable=[sandbox.id for sandbox in failed if sandbox.saved_at],
        never_saved=[sandbox.id for sandbox in failed if not sandbox.saved_at],
        lost_volumes=lost,
    )


def _loss(volume: LostVolume) -> str:
    if volume.saved_at is None:
        return f"Volume {volume.name} was never saved, and is empty."
    return f"Volume {volume.name} has only what was saved at {volume.saved_at:%F %T} UTC."
