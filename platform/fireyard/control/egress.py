"""Getting each sandbox's network policy and credentials to the gateway that enforces them."""

import asyncio
import time

from fireyard.control.background import Background
from fireyard.control.credential_choice import in_effect
from fireyard.control.settings import ControlSettings
from fireyard.control.vault.platform_secrets import PlatformSecrets
from fireyard.control.workers import Workers
from fireyard.model.credentials import Binding, CredentialInfo
from fireyard.model.egress_rules import EgressRules
from fireyard.model.errors import Code, ForbiddenError, NotFoundError, UnavailableError
from fireyard.model.gateway import EgressSettings
from fireyard.model.network import NetworkPolicy
from fireyard.store import credentials, sandboxes
from fireyard.store.database import Database
from fireyard.store.pooled_vms import PooledVm
from fireyard.store.sandbox_rows import SandboxRow

_RETRY_SECONDS = 0.2
_PUSHES_PER_HOST = 4


def require_within(ceiling: NetworkPolicy | None, policy: NetworkPolicy, field: str) -> None:
    if ceiling and (excess := EgressRules(ceiling).find_excess(policy)):
        detail = f"{field}: {excess} is above the organisation's ceiling. An admin can raise that."
        raise ForbiddenError(Code.ABOVE_NETWORK_CEILING, detail, field)


class Egress:
    def __init__(
        self,
        database: Database,
        workers: Workers,
        secrets: PlatformSecrets,
        background: Background,
        settings: ControlSettings,
    ) -> None:
        self._database = database
        self._workers = workers
        self._secrets = secrets
        self._background = background
        self._patience = settings.worker_outage_seconds
        self._pushing: dict[tuple[str, int], asyncio.Task[SandboxRow]] = {}
        self._turns: dict[str, asyncio.Semaphore] = {}

    async def credentials_of(self, sandbox: SandboxRow) -> list[CredentialInfo]:
        if sandbox.quarantine:
            return []
        owners = (sandbox.id, sandbox.project_id, sandbox.organisation_id)
        in_scope = await credentials.list_owned_by(self._database, *owners)
        return in_effect(in_scope, sandbox.credentials)

    async def require_known(self, names: list[str] | None, *owner_ids: str) -> None:
        known = await credentials.list_owned_by(self._database, *owner_ids) if names else []
        if missing := sorted(set(names or ()) - {credential.name for credential in known}):
            detail = f"credentials: the project and organisation have none named {missing[0]!r}."
            raise NotFoundError(Code.CREDENTIAL_NOT_FOUND, detail, "credentials")

    async def settings_of(self, sandbox: SandboxRow) -> EgressSettings:
        """The seed and credentials are read after the version, so are never older than it says."""
        await self._secrets.refresh()
        return EgressSettings(
            version=sandbox.egress_version,
            policy=NetworkPolicy() if sandbox.quarantine else sandbox.network,
            ceiling=sandbox.network_ceiling,
            credentials=[Binding(**vars(found)) for found in await self.credentials_of(sandbox)],
            key=self._secrets.gateway_key(sandbox.id, sandbox.generation),
        )

    def settings_of_pooled(self, vm: PooledVm) -> EgressSettings:
        """No network, at a version that any owner's settings supersede."""
        key = self._secrets.gateway_key(vm.id, vm.generation)
        return EgressSettings(
            version=-1, policy=NetworkPolicy(), ceiling=None, credentials=[], key=key
        )

    async def enforce(self, sandbox: SandboxRow) -> SandboxRow:
        """Return once the settings in this row, or later ones, are in force."""
        deadline = time.monotonic() + self._patience
        while sandbox.is_egress_behind:
            try:
                async with asyncio.timeout(deadline - time.monotonic()):
                    return await asyncio.shield(self.push(sandbox))
            except TimeoutError:
                raise _unconfirmed(f"host {sandbox.host} has") from None
            except UnavailableError as error:
                if error.code == Code.GATEWAY_UNREACHABLE:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
            sandbox = await sandboxes.find(self._database, sandbox.id) or sandbox
        return sandbox

    async def spread(self, owner_id: str) -> None:
        """Enforce a change to an organisation, a project or a sandbox on all that it affects."""
        behind = await sandboxes.list_egress_behind(self._database, owner_id)
        if behind:
            enforcing = [self._background.start(self.enforce(sandbox)) for sandbox in behind]
            await asyncio.wait(enforcing)
            if failed := sum(task.exception() is not None for task in enforcing):
                raise _unconfirmed(f"the hosts of {failed} sandbox(es) have")

    def push(self, sandbox: SandboxRow) -> asyncio.Task[SandboxRow]:
        key = (sandbox.id, sandbox.egress_version)
        if key not in self._pushing:
            self._pushing[key] = self._background.start(self._push(sandbox))
            self._pushing[key].add_done_callback(lambda _: self._pushing.pop(key))
        return self._pushing[key]

    async def _push(self, sandbox: SandboxRow) -> SandboxRow:
        async with self._turns.setdefault(sandbox.host, asyncio.Semaphore(_PUSHES_PER_HOST)):
            while sandbox.is_egress_behind:
                held = await self._workers.set_egress(sandbox, await self.settings_of(sandbox))
                latest = await sandboxes.note_egress_in_force(self._database, sandbox, held)
                # If it has moved meanwhile, its new host must confirm them too.
                latest = latest or await sandboxes.find(self._database, sandbox.id)
                if latest is None:
                    break
                sandbox = latest
        return sandbox


def _unconfirmed(who: str) -> UnavailableError:
    return UnavailableError(
        Code.HOST_UNREACHABLE,
        f"The change is stored, but {who} not confirmed it. Until then, open connections and "
        "what was allowed before may still pass. It is sent again until it is confirmed.",
    )
