from fastapi import APIRouter

from fireyard.control.egress.enforcement import require_within
from fireyard.control.http.e2b.common import timeouts
from fireyard.control.http.e2b.common.dependencies import TheSandbox
from fireyard.control.http.e2b.network import header_rules
from fireyard.control.http.e2b.network.policy import NetworkChange, to_policy
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.model.sandboxes import UpdateSandbox
from fireyard.store.e2b import sandboxes
from fireyard.store.lifecycle import sandboxes as native

router = APIRouter()


@router.put("/sandboxes/{sandbox_id}/network", status_code=204)
async def change_network(services: TheServices, sandbox: TheSandbox, asked: NetworkChange) -> None:
    network = to_policy(asked, asked.allow_internet_access, sandbox.network_ceiling)
    require_within(sandbox.network_ceiling, network.policy, "network")
    headers = await header_rules.seal(services, header_rules.headers_of(asked.rules))
    async with services.database.transaction() as together:
        changed = await native.update(together, sandbox.id, UpdateSandbox(network=network))
        await header_rules.replace(together, timeouts.unless_deleted(sandbox, changed), headers)
        await sandboxes.amend_terms(
            together,
            sandbox.id,
            allows_internet=asked.allow_internet_access,
            allow_out=asked.allow_out,
            deny_out=asked.deny_out,
        )
    # One that is resuming is doing so with the old settings.
    latest = await services.executor.wait_until_idle(await services.executor.get(sandbox.id))
    await services.egress.enforce(latest)
