"""Locking an organisation out, and letting it back in.

A suspension is one column of the organisation's row, and changes none of its settings. API keys,
streams, exposed ports and egress settings each check that column.
"""

import logging

from fireyard.control.egress.enforcement import Egress
from fireyard.model.errors import Code, InvalidRequestError
from fireyard.model.ids import redact_api_keys
from fireyard.model.tenancy import Organisation
from fireyard.store.database import Database
from fireyard.store.leadership import require_no_replica_older_than
from fireyard.store.tenancy import organisations

log = logging.getLogger(__name__)

_SINCE_SCHEMA = 19


async def suspend(
    database: Database, egress: Egress, organisation: Organisation, reason: str
) -> Organisation:
    """Reject the organisation's keys, and return once its sandboxes have no network."""
    if organisation.is_operator:
        detail = (
            f"Organisation {organisation.name} operates the platform, so nobody could resume it. "
            "Revoke its keys or quarantine its sandboxes instead."
        )
        raise InvalidRequestError(Code.INVALID_REQUEST, detail)
    await require_no_replica_older_than(database, _SINCE_SCHEMA, "suspending an organisation")
    reason = redact_api_keys(reason)
    log.warning("organisation %s is suspended: %r", organisation.name, reason)
    changed = await organisations.set_suspension(database, organisation.name, reason)
    await egress.enforce_for_owner(changed.id)
    return changed


async def resume(database: Database, egress: Egress, organisation: Organisation) -> Organisation:
    """Accept the organisation's keys again, and restore its sandboxes' network policies."""
    changed = await organisations.set_suspension(database, organisation.name, reason=None)
    await egress.enforce_for_owner(changed.id)
    return changed
