"""An organisation's default and maximum network policies."""

from fireyard.control.egress.enforcement import Egress
from fireyard.model.network import SetOrganisationNetwork
from fireyard.model.tenancy import Organisation
from fireyard.store.database import Database
from fireyard.store.tenancy import organisations


async def change_network_policies(
    database: Database,
    egress: Egress,
    organisation: Organisation,
    changes: SetOrganisationNetwork,
    key_id: str,
) -> Organisation:
    """Store the policies, and apply the maximum policy to running sandboxes.

    A new default policy must be within the maximum policy (the field `ceiling`).
    """
    default, ceiling = organisation.network_default, organisation.network_ceiling
    if "default" in changes.model_fields_set:
        default = changes.default.policy if changes.default else None
    if "ceiling" in changes.model_fields_set:
        ceiling = changes.ceiling.policy if changes.ceiling else None
    if changes.default and default:
        await egress.checks.require_usable(default, ceiling, field="default")
    if changes.ceiling and ceiling:
        await egress.checks.require_usable(ceiling, None, field="ceiling")
    changed = await organisations.change_network(database, organisation.name, changes, key_id)
    await egress.enforce_for_owner(changed.id)
    return changed
