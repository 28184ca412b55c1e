"""Checking a create request, and turning it into the row to insert."""

from fireyard.control.egress.enforcement import Egress
from fireyard.control.sandboxes.volumes import describe_mounts
from fireyard.model.fields import fingerprint
from fireyard.model.network import NetworkPolicy
from fireyard.model.sandboxes import CreateSandbox
from fireyard.store.database import Database
from fireyard.store.lifecycle.inserts import NewSandbox, SandboxSource
from fireyard.store.tenancy.keys import Caller


async def describe_create(
    database: Database,
    egress: Egress,
    caller: Caller,
    request: CreateSandbox,
    source: SandboxSource,
    idempotency_key: str | None,
) -> NewSandbox:
    """Check the request's network, credentials and volumes, and return the row to insert."""
    network = caller.network_default or NetworkPolicy()
    owners = (caller.organisation_id, caller.project_id)
    if request.network:
        network = request.network.policy
        await egress.checks.require_usable(network, caller.network_ceiling, *owners)
    await egress.require_known(request.credentials, *owners)
    mounts = await describe_mounts(database, caller, request.volumes)
    return NewSandbox(
        *owners, request, source, network, idempotency_key, fingerprint(request), mounts, caller.id
    )
