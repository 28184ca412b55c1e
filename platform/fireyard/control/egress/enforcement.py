"""Delivering each sandbox's network policy and credential bindings to its gateway.

Every change raises the sandbox's `egress_version`. The row also records the version that the
gateway has confirmed, so any replica can see that a change still has to be sent.
"""

import asyncio
from collections.abc import Iterable, Sequence
from weakref import WeakValueDictionary

from cachetools import TTLCache

from fireyard.control.egress.credential_choice import in_effect
from fireyard.control.egress.policy_checks import PolicyChecks
from fireyard.control.runtime.background import Background
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.settings import ControlSettings
from fireyard.control.workers.client import Workers
from fireyard.control.workers.liveness import HostSilentError
from fireyard.model import limits
from fireyard.model.credentials import Binding, CredentialInfo
from fireyard.model.errors import Code, NotFoundError, UnavailableError
from fireyard.model.gateway import EgressSettings
from fireyard.model.network import NetworkPolicy
from fireyard.model.plurals import counted
from fireyard.serving.fair_queue import FairQueue
from fireyard.serving.retry import retry
from fireyard.store.database import Database
from fireyard.store.egress import credentials, sent_values
from fireyard.store.fleet.pooled_vms import PooledVm
from fireyard.store.lifecycle import sandboxes
from fireyard.store.lifecycle.groups import Member
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_PUSHES_PER_HOST = 4
_WAITING_PUSHES_PER_ORGANISATION = 1024
_CACHED_PROJECTS, _CACHED_SECONDS = 256, 1

_Inherited = tuple[Sequence[CredentialInfo], list[str]]
"""The credentials in a sandbox's scope, and the hosts whose replies are masked."""

NO_NETWORK = EgressSettings(
    version=-1, policy=NetworkPolicy(), ceiling=None, credentials=[], key=""
)
"""The settings of a VM that has yet to get its own, which any version supersedes."""


class UnconfirmedChangeError(UnavailableError):
    """A change to network settings is stored, but is not yet in force everywhere."""

    def __init__(self, code: str, cause: str) -> None:
        super().__init__(
            code,
            f"The change is stored, but is not yet in force: {cause}. Open connections, and "
            "traffic that was allowed before, may still pass. The change is sent again until it "
            "is confirmed.",
        )


class Egress:
    """Builds sandboxes' egress settings, and sends them to gateways through workers."""

    def __init__(
        self,
        database: Database,
        workers: Workers,
        secrets: PlatformSecrets,
        background: Background,
        settings: ControlSettings,
    ) -> None:
        self.checks = PolicyChecks(database, settings)
        self._database = database
        self._workers = workers
        self._secrets = secrets
        self._background = background
        self._timeout = settings.worker_outage_seconds
        self._queues: WeakValueDictionary[str, FairQueue] = WeakValueDictionary()
        self._inherited: TTLCache[tuple[str, int], _Inherited] = TTLCache(
            _CACHED_PROJECTS, _CACHED_SECONDS
        )

    async def credentials_of(self, sandbox: SandboxRow) -> list[CredentialInfo]:
        """Return the credentials that the sandbox may use."""
        if sandbox.is_cut_off:
            return []
        owners = (sandbox.id, sandbox.project_id, sandbox.organisation_id)
        in_scope = await credentials.list_owned_by(self._database, *owners)
        return in_effect(in_scope, sandbox.credentials)

    async def require_known(self, names: list[str] | None, *owner_ids: str) -> None:
        """Raise unless each name is a credential of one of these owners."""
        known = await credentials.list_owned_by(self._database, *owner_ids) if names else []
        if missing := sorted(set(names or ()) - {credential.name for credential in known}):
            detail = f"credentials: the project and organisation have none named {missing[0]!r}."
            raise NotFoundError(Code.CREDENTIAL_NOT_FOUND, detail, "credentials")

    async def settings_of(self, sandbox: SandboxRow, generation: int) -> EgressSettings:
        """Return what a gateway needs for this generation of the sandbox's VM.

        The seed and credentials are read after the row, so they are never older than its version.
        """
        # Any change to what is read here raises the version, so a burst of creates reads it once.
        # A sandbox with no changes has no credentials of its own.
        key, is_plain = (sandbox.project_id, sandbox.egress_version), not sandbox.egress_changes
        inherited = self._inherited.get(key) if is_plain else None
        if inherited is None:
            inherited = await self._read_inherited(sandbox)
            if is_plain:
                self._inherited[key] = inherited
        in_scope, masked = inherited
        granted = [] if sandbox.is_cut_off else in_effect(in_scope, sandbox.credentials)
        masks_every_host = len(masked) > limits.MASKED_HOSTS
        policy = NetworkPolicy() if sandbox.is_cut_off else sandbox.network
        ceiling = sandbox.network_ceiling
        is_new = any(it.needs_new_gateway for it in (policy, ceiling) if it)
        return EgressSettings(
            version=sandbox.egress_version,
            policy=NetworkPolicy() if is_new else policy,
            ceiling=None if is_new else ceiling,
            full_policies=(policy, ceiling) if is_new else None,
            credentials=[Binding(**vars(found)) for found in granted],
            key=self._secrets.gateway_key(sandbox.id, generation),
            masked_hosts=[] if masks_every_host else masked,
            masks_every_host=masks_every_host,
            project_id=sandbox.project_id,
            organisation_id=sandbox.organisation_id,
        )

    def keys_of(self, vms: Iterable[Member | PooledVm]) -> dict[str, str]:
        """Return the gateway key of each VM, for VMs that share their other settings."""
        return {vm.id: self._secrets.gateway_key(vm.id, vm.generation) for vm in vms}

    async def enforce(self, sandbox: SandboxRow) -> SandboxRow:
        """Wait until the gateway enforces a change that the caller has just stored."""
        try:
            return await self._confirm(sandbox)
        except UnavailableError as error:
            raise UnconfirmedChangeError(error.code, _cause_of(error, sandbox)) from error

    async def require_in_force(self, sandbox: SandboxRow) -> SandboxRow:
        """Wait for the sandbox's network settings, on behalf of a request that changes none."""
        try:
            return await self._confirm(sandbox)
        except UnavailableError as error:
            detail = (
                f"The request did not reach sandbox {sandbox.id}, because "
                f"{_cause_of(error, sandbox)}. Retry, or check the sandbox with "
                f"`fireyard sandbox show {sandbox.id}`."
            )
            raise UnavailableError(error.code, detail) from error

    async def enforce_for_owner(self, owner_id: str, *, skips_lost_hosts: bool = False) -> None:
        """Enforce a change on every sandbox of an organisation, a project or one sandbox."""
        enforcing = [
            self._background.start(self._confirm(sandbox))
            for sandbox in await sandboxes.list_egress_behind(self._database, owner_id)
            if not (skips_lost_hosts and sandbox.host_is_lost)
        ]
        if enforcing:
            await asyncio.wait(enforcing)
        if failed := sum(task.exception() is not None for task in enforcing):
            cause = f"the hosts of {counted(failed, 'sandbox')} have not confirmed it"
            raise UnconfirmedChangeError(Code.HOST_UNREACHABLE, cause)

    def push(self, sandbox: SandboxRow) -> asyncio.Task[SandboxRow]:
        """Send the sandbox's settings in the background, unless they are already being sent."""
        key = ("egress", sandbox.id, sandbox.egress_version)
        return self._background.start_once(key, self._push(sandbox))

    async def _read_inherited(self, sandbox: SandboxRow) -> _Inherited:
        await self._secrets.refresh()
        owners = [sandbox.project_id, sandbox.organisation_id]
        masked = await sent_values.list_hosts(self._database, owners, limits.MASKED_HOSTS + 1)
        return await credentials.list_owned_by(self._database, sandbox.id, *owners), masked

    async def _confirm(self, sandbox: SandboxRow) -> SandboxRow:
        """Return once the settings in this row, or later settings, are in force."""
        if not sandbox.is_egress_behind:
            return sandbox
        is_retry = False

        async def attempt() -> SandboxRow:
            nonlocal sandbox, is_retry
            if is_retry:  # The sandbox may have moved, or its worker may have a new address.
                sandbox = await sandboxes.find(self._database, sandbox.id) or sandbox
            is_retry = True
            return await asyncio.shield(self.push(sandbox)) if sandbox.is_egress_behind else sandbox

        try:
            async with asyncio.timeout(self._timeout):
                # Retries end a little early, so that a lasting outage is reported with its cause.
                return await retry(attempt, when=_is_short_outage, timeout=self._timeout * 0.8)
        except TimeoutError:
            raise HostSilentError(sandbox.host) from None

    async def _push(self, sandbox: SandboxRow) -> SandboxRow:
        queue = self._queues.setdefault(sandbox.host, _new_queue())
        async with queue.slot(sandbox.organisation_id):
            while sandbox.is_egress_behind:
                settings = await self.settings_of(sandbox, sandbox.generation)
                version = await self._workers.set_egress(sandbox, settings)
                latest = await sandboxes.note_egress_in_force(self._database, sandbox, version)
                # If the sandbox has moved meanwhile, its new host must confirm too.
                latest = latest or await sandboxes.find(self._database, sandbox.id)
                if latest is None:
                    break
                sandbox = latest
        return sandbox


def _new_queue() -> FairQueue:
    detail = "Too many of the organisation's network changes are waiting for one host."
    return FairQueue(
        _PUSHES_PER_HOST,
        waiting_per_tenant=_WAITING_PUSHES_PER_ORGANISATION,
        when_full=lambda: UnavailableError(Code.HOST_UNREACHABLE, detail),
    )


def _is_short_outage(error: Exception) -> bool:
    if isinstance(error, HostSilentError) or not isinstance(error, UnavailableError):
        return False
    return error.code != Code.GATEWAY_UNREACHABLE


def _cause_of(error: UnavailableError, sandbox: SandboxRow) -> str:
    if error.code == Code.GATEWAY_UNREACHABLE:
        return f"the gateway on host {sandbox.host} is not answering"
    if error.code == Code.DATABASE_UNAVAILABLE:
        return "the database is not answering"
    return f"host {sandbox.host} is not answering"
