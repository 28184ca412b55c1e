"""Revoking a leaked API key, and undoing what the key has done. Safe to repeat."""

import math
from dataclasses import dataclass
from datetime import datetime

from fireyard.control.egress.enforcement import Egress
from fireyard.control.oversight.key_effects import describe
from fireyard.control.runtime.clock import Clock
from fireyard.control.sandboxes.executor import Executor
from fireyard.control.sandboxes.quarantine import Quarantines
from fireyard.control.sandboxes.update import Updater
from fireyard.model.errors import Code, FireyardError, InvalidRequestError
from fireyard.model.key_activity import UndoneEffect
from fireyard.model.network import SetOrganisationNetwork
from fireyard.model.sandboxes import UpdateSandbox
from fireyard.serving.concurrency import for_each
from fireyard.store.database import Database
from fireyard.store.egress import credentials
from fireyard.store.lifecycle import ports
from fireyard.store.oversight import key_effects
from fireyard.store.oversight.key_effects import EffectRow
from fireyard.store.tenancy import keys, organisations
from fireyard.store.tenancy.keys import Caller

_AT_ONCE = 8


@dataclass(frozen=True)
class KeyUndoer:
    """Undoes keys' effects. Its callers have already checked access to the key."""

    database: Database
    clock: Clock
    executor: Executor
    egress: Egress
    updater: Updater
    quarantines: Quarantines

    async def undo(self, caller: Caller, key_id: str, since: datetime) -> list[UndoneEffect]:
        """Revoke the key and its descendants, undo their effects, and report on each effect."""
        if key_id == caller.id:
            detail = (
                "A key cannot undo itself, because that would also revoke its replacement. "
                "Run `fireyard key create stopgap --role admin`, and use that key."
            )
            raise InvalidRequestError(Code.INVALID_REQUEST, detail)
        await keys.revoke(self.database, key_id)
        done: dict[str, UndoneEffect] = {}

        async def undo_one(effect: EffectRow) -> None:
            done[effect.cursor] = await self._attempt(caller, effect)

        # A descendant can act until it is revoked, so look again until nothing new appears.
        while True:
            family = await key_effects.list_family(self.database, key_id, since, caller.id)
            found = await key_effects.list_after(self.database, family, since, "", limit=None)
            if not (new := [effect for effect in found if effect.cursor not in done]):
                break
            await for_each([it for it in new if it.kind == "key"] or new, undo_one, _AT_ONCE)
        if all(effect.outcome == "left" for effect in done.values()):
            # An earlier attempt may have stored a remedy that no gateway has confirmed yet.
            for organisation_id in await key_effects.list_organisations(self.database, family):
                await self.egress.enforce_for_owner(organisation_id)
        return list(done.values())

    async def _attempt(self, caller: Caller, effect: EffectRow) -> UndoneEffect:
        shown = describe(effect)
        if shown.remedy is None:
            return UndoneEffect(**vars(shown), outcome="left")
        try:
            await self._undo(caller, effect)
        except FireyardError as error:
            return UndoneEffect(**vars(shown), outcome="failed", error=error.detail)
        return UndoneEffect(**vars(shown), outcome="undone")

    async def _undo(self, caller: Caller, effect: EffectRow) -> None:
        database, subject, previous = self.database, effect.subject, effect.facts.get("previous")
        match effect.kind:
            case "key":
                await keys.revoke(database, subject)
            case "credential":
                await credentials.revoke(database, subject)
                await self.egress.enforce_for_owner(effect.facts["owner_id"])
            case "port":
                await ports.close(database, subject, effect.port or 0)
            case "port_token":
                await ports.replace_token(database, subject, effect.port or 0)
            case "sandbox":
                reason = f"Created with the leaked key {effect.key_id}."
                sandbox = await self.executor.get(subject)
                await self.egress.enforce(await self.quarantines.mark(caller, sandbox, reason))
            case "expires_at":
                changes = UpdateSandbox(lifetime=previous and self._seconds_until(previous))
                await self.updater.apply(await self.executor.get(subject), changes, caller.id)
            case "network" | "credentials" | "idle" | "checkpoint_every":
                changes = UpdateSandbox.model_validate({effect.kind: previous})
                await self.updater.apply(await self.executor.get(subject), changes, caller.id)
            case "network_default" | "network_ceiling":
                policy = {effect.kind.removeprefix("network_"): previous}
                changed = await organisations.change_network(
                    database, subject, SetOrganisationNetwork.model_validate(policy), caller.id
                )
                await self.egress.enforce_for_owner(changed.id)

    def _seconds_until(self, deadline: str) -> int:
        left = datetime.fromisoformat(deadline) - self.clock.now()
        return max(1, math.ceil(left.total_seconds()))
