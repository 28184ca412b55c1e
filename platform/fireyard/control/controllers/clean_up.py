"""Controllers that finish interrupted work and remove expired records."""

from fireyard.control.oversight.objectives import WINDOW_SECONDS
from fireyard.control.wiring import Services
from fireyard.store.egress import credentials, sent_values
from fireyard.store.fleet import cached_disks, hosts, waiting_creates
from fireyard.store.images import builds
from fireyard.store.lifecycle import events, quarantines, sandboxes, transitions
from fireyard.store.oversight import event_feed, key_requests, objectives, policy_changes
from fireyard.store.tenancy import audit, meters


async def finish_abandoned_operations(services: Services) -> None:
    """Retry the operations, egress changes and quarantines that a crash or outage interrupted."""
    age = services.settings.controller_seconds
    for sandbox in await sandboxes.list_unfinished(services.database, age):
        services.executor.spawn(sandbox)
    for sandbox in await sandboxes.list_egress_behind(services.database, owner_id=None):
        services.egress.push(sandbox)
    for sandbox in await quarantines.list_unfinished(services.database):
        finishing = services.quarantines.finish(sandbox)
        services.background.start_once(f"quarantine {sandbox.id}", finishing)


async def finish_abandoned_builds(services: Services) -> None:
    """Take over the builds of a replica that died. Finished steps come from the build cache."""
    silence = services.settings.host_silence_seconds
    for build in await builds.take_over_abandoned(services.database, silence):
        services.build_runner.start(build)


async def notice_lost_hosts(services: Services) -> None:
    """Mark hosts as lost when they have sent no heartbeat for too long."""
    await hosts.mark_lost(services.database, services.settings.host_lost_seconds)


async def close_lapsed_approvals(services: Services) -> None:
    """Record the end of each held request whose gateway has stopped asking about it."""
    await services.approvals.close_lapsed()


async def expire_old_sandboxes(services: Services) -> None:
    """Free failed sandboxes' disks and purge deleted sandboxes, after their retention periods."""
    database, settings = services.database, services.settings
    for sandbox in await sandboxes.list_failed(database, settings.failed_retention_seconds):
        if sandbox.snapshot_id:  # The sandbox can still be recovered from its last save.
            await transitions.discard_left_disk(database, sandbox)
        else:
            await transitions.begin_delete(database, sandbox)
    await sandboxes.purge_deleted(database, settings.deleted_retention_seconds)


async def purge_old_records(services: Services) -> None:
    """Delete audit entries, events and usage readings after their retention periods."""
    database, settings = services.database, services.settings
    await credentials.purge_audit(database, settings.audit_retention_seconds)
    await sent_values.purge_retired(database)
    await audit.purge(database, settings.audit_retention_seconds)
    await events.purge(database, settings.event_retention_seconds)
    await meters.purge(database, settings.usage_retention_seconds)
    await key_requests.purge(database, settings.event_retention_seconds)
    await policy_changes.purge(database, settings.audit_retention_seconds)
    await event_feed.purge(database, settings.event_retention_seconds)
    await objectives.purge(database, WINDOW_SECONDS)
    await waiting_creates.purge(database)
    await cached_disks.purge(database)


async def publish_events(services: Services) -> None:
    """Move new events into the feed, so that the outbox stays small while no stream is open."""
    await services.event_feed.publish()
