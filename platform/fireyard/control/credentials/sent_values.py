"""Telling gateways which credential values to mask.

A host that has been sent a value may repeat it to any sandbox of the project, at any later time.
So control records a fingerprint of each value before its first use, and gateways fetch the
fingerprints. A gateway therefore masks values that it was never given.
"""

import asyncio

from cryptography.fernet import Fernet

from fireyard.control.egress.enforcement import Egress, UnconfirmedChangeError
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.secrets.vault import Vault
from fireyard.model.credentials import CredentialInfo
from fireyard.model.errors import Code, UnavailableError
from fireyard.model.fingerprints import fingerprints_of
from fireyard.model.gateway import MASK_LEASE_SECONDS, SentValue, SentValuesPage, SentValuesRequest
from fireyard.store.database import Database
from fireyard.store.egress import sent_values
from fireyard.store.egress.sent_values import NewSentValue
from fireyard.store.lifecycle.sandbox_rows import SandboxRow

_PAGE_VALUES = 100
_SPREAD_SECONDS = 20  # A gateway waits 30 seconds for a credential.


class SentValues:
    """Records and serves fingerprints of the credential values that have been sent to hosts."""

    def __init__(
        self, database: Database, vault: Vault, secrets: PlatformSecrets, egress: Egress
    ) -> None:
        self._database = database
        self._vault = vault
        self._secrets = secrets
        self._egress = egress

    async def announce(
        self, sandbox: SandboxRow, credential: CredentialInfo, values: list[str]
    ) -> None:
        """Return once the gateways of every sandbox in the credential's reach mask `values`."""
        if not values:
            return
        is_shared = credential.scope == "organisation"
        owner_id = sandbox.organisation_id if is_shared else sandbox.project_id
        hosts = sorted(credential.hosts)
        value_id = self._secrets.digest("sent value", owner_id, " ".join(hosts), *sorted(values))
        if await sent_values.note_use(self._database, value_id, credential.id):
            return
        value = SentValue(hosts=hosts, fingerprints=fingerprints_of(values))
        encrypted = (await self._cipher()).encrypt(value.model_dump_json().encode())
        row = NewSentValue(value_id, owner_id, credential.id, hosts, encrypted)
        await sent_values.add(self._database, sandbox.organisation_id, row)
        # Gateways measure their leases in real time, so this wait does not use control's clock.
        await asyncio.gather(asyncio.sleep(MASK_LEASE_SECONDS), self._spread(owner_id, credential))
        await sent_values.mark_announced(self._database, value_id)

    async def list_for(self, sandbox: SandboxRow, request: SentValuesRequest) -> SentValuesPage:
        """Return the next page of fingerprints that the sandbox's gateway must mask."""
        owners = [sandbox.project_id, sandbox.organisation_id]
        rows = await sent_values.list_after(self._database, owners, request.after, _PAGE_VALUES)
        values = []
        if rows:
            cipher = await self._cipher()
            values = [SentValue.model_validate_json(cipher.decrypt(row.encrypted)) for row in rows]
        return SentValuesPage(
            nonce=request.nonce,
            values=values,
            cursor=rows[-1].number if rows else request.after,
            is_last=len(rows) < _PAGE_VALUES,
        )

    async def _spread(self, owner_id: str, credential: CredentialInfo) -> None:
        """Make other sandboxes' gateways inspect the credential's hosts."""
        try:
            async with asyncio.timeout(_SPREAD_SECONDS):
                # A lost host must not stop the project from using a credential until it is fenced.
                await self._egress.enforce_for_owner(owner_id, skips_lost_hosts=True)
        except (TimeoutError, UnconfirmedChangeError):
            detail = (
                f"the credential `{credential.name}` is new, and not every gateway of the project "
                "masks it yet. Retry."
            )
            raise UnavailableError(Code.HOST_UNREACHABLE, detail, retry_after=1) from None

    async def _cipher(self) -> Fernet:
        while (encrypted := await sent_values.find_key(self._database)) is None:
            new = await self._vault.encrypt(sent_values.KEY_ID, Fernet.generate_key().decode())
            await sent_values.offer_key(self._database, new)
        return Fernet(await self._vault.decrypt(sent_values.KEY_ID, encrypted))
