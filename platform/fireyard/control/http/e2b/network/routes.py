"""The route that changes a sandbox's network options."""

from fastapi import APIRouter

from fireyard.control.http.e2b.common import timeouts
from fireyard.control.http.e2b.common.dependencies import TheCaller, TheSandbox
from fireyard.control.http.e2b.network import header_rules
from fireyard.control.http.e2b.network.policy import NetworkChange, to_policy
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.model.sandboxes import UpdateSandbox
from fireyard.store.e2b import sandboxes
from fireyard.store.lifecycle import sandboxes as native

router = APIRouter()


@router.put("/sandboxes/{sandbox_id}/network", status_code=204)
async def change_network(
    services: TheServices, caller: TheCaller, sandbox: TheSandbox, body: NetworkChange
) -> None:
    """Replace a sandbox's egress options and header rules, and apply them before responding."""
    network = to_policy(body, body.allow_internet_access, sandbox.network_ceiling)
    await services.egress.checks.require_usable(network.policy, sandbox.network_ceiling)
    headers = await header_rules.encrypt(services, header_rules.headers_of(body.rules))
    async with services.database.transaction() as transaction:
        changed = await native.update(
            transaction, sandbox.id, UpdateSandbox(network=network), caller.id
        )
        await header_rules.replace(
            transaction, timeouts.require_not_deleted(sandbox, changed), headers, caller.id
        )
        await sandboxes.update_settings(
            transaction,
            sandbox.id,
            allows_internet=body.allow_internet_access,
            allow_out=body.allow_out,
            deny_out=body.deny_out,
        )
    # A resume that is in progress uses the old settings, so wait for it before enforcing.
    latest = await services.executor.wait_until_idle(await services.executor.get(sandbox.id))
    await services.egress.enforce(latest)
