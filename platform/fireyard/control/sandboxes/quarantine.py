"""Quarantine: cut a sandbox's network, pause it, and keep it as evidence.

The mark comes first, in one statement. The rest can be finished from it by any replica.
"""

import logging
from contextlib import suppress

from fireyard.control.wiring import Services
from fireyard.model.errors import Code, ForbiddenError, UnavailableError
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import State
from fireyard.store.lifecycle import quarantines
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.tenancy.keys import Caller

log = logging.getLogger(__name__)


async def impose(
    services: Services, caller: Caller, sandbox: SandboxRow, reason: str
) -> SandboxRow:
    database, operations = services.database, services.operations
    while not (
        marked := await quarantines.impose(database, sandbox.id, reason, caller.is_operator)
    ):
        await operations.settled(await operations.get(sandbox.id))
    log.warning("sandbox %s is quarantined: %r", sandbox.id, reason)
    try:
        await finish(services, marked)
    except UnavailableError as error:
        detail = f"It is marked, and the rest is tried again until it is done. {error.detail}"
        raise UnavailableError(error.code, detail) from error
    return await operations.get(sandbox.id)


async def finish(services: Services, sandbox: SandboxRow) -> None:
    if sandbox.quarantine is None or sandbox.state == State.FAILED:
        return  # A failed one's disk stays on its host.
    name = "evidence-" + derived_id(sandbox.id, sandbox.quarantine.at.isoformat())
    services.egress.push(sandbox)  # A pause may have to wait its turn, and this need not.
    sandbox = await services.sleep.pause(sandbox)
    with suppress(UnavailableError):  # It is sent again, and nothing is running to use the network.
        sandbox = await services.egress.enforce(sandbox)
    evidence = await services.checkpoints.create(sandbox, name, name, is_rescue=True)
    await quarantines.note_evidence(services.database, sandbox.id, evidence.id)


async def lift(services: Services, caller: Caller, sandbox: SandboxRow) -> SandboxRow:
    if lifted := await quarantines.lift(services.database, sandbox.id, caller.is_operator):
        return await services.egress.enforce(lifted)
    raise ForbiddenError(Code.FORBIDDEN, "An operator quarantined it, and only one can release it.")
