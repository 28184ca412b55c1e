"""The worker CA, which secures mutual TLS from control to workers.

Its public name is `link-authority`. Control's certificates are valid only as a client, and a
worker's only as a server with its own name. So a worker can neither command nor impersonate another
worker.
"""

import asyncio
import ssl
from typing import Self

from fireyard.control.secrets.vault import Vault
from fireyard.serving.certificates import FOR_CLIENT, Issuer, new_private_key, private_key_pem
from fireyard.serving.tls import configure_mutual_tls
from fireyard.store.database import Database
from fireyard.store.leadership import has_replica_older_than
from fireyard.store.secrets import worker_ca
from fireyard.store.secrets.worker_ca import ROW_ID, EncryptedCa

ENCRYPTED_SINCE_SCHEMA = 12


class WorkerCa:
    """This replica's copy of the CA. Any replica may replace the stored CA."""

    def __init__(self, database: Database, vault: Vault, issuer: Issuer) -> None:
        self._database = database
        self._vault = vault
        self._refreshing = asyncio.Lock()
        self._adopt(issuer)

    @classmethod
    async def load(cls, database: Database, vault: Vault) -> Self:
        """Read the CA from the database, generating it on the first start."""
        while (stored := await _find(database, vault)) is None:
            await worker_ca.offer(database, await _new_ca(vault))
        return cls(database, vault, await _decrypt(vault, stored))

    async def refresh(self) -> None:
        """Pick up any rotation that another replica has made."""
        async with self._refreshing:
            stored = await _find(self._database, self._vault)
            if stored and stored.certificate != self.issuer.certificate:
                self._adopt(await _decrypt(self._vault, stored))

    async def rotate(self) -> None:
        """Store a new CA in place of the current CA."""
        await worker_ca.replace(self._database, await _new_ca(self._vault))

    def _adopt(self, issuer: Issuer) -> None:
        self.issuer = issuer
        self.tls = new_control_context(issuer)


def new_control_context(ca: Issuer) -> ssl.SSLContext:
    """Return a TLS client context with a new certificate for control."""
    key = new_private_key()
    certificate = ca.certify("control", key.public_key(), FOR_CLIENT)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    configure_mutual_tls(context, key, certificate, ca.certificate)
    return context


async def _find(database: Database, vault: Vault) -> EncryptedCa | None:
    """Return the current CA, after encrypting any that an older release has stored.

    The unencrypted row stays while an older replica runs, because that replica would make a new CA
    if it restarted without the row.
    """
    stored = await worker_ca.find(database)
    if (plain := await worker_ca.find_plain(database)) is None and stored:
        return stored
    if plain:
        is_in_use = await has_replica_older_than(database, ENCRYPTED_SINCE_SCHEMA)
        if stored and stored.certificate == plain.certificate and is_in_use:
            return stored
        # Replace any encrypted copy: the older replica may have rotated the master key since.
        encrypted = await _encrypt(vault, plain.certificate, plain.private_key)
        await worker_ca.store_encrypted_copy(database, encrypted)
        if not is_in_use:
            await worker_ca.erase_plain(database)
    return await worker_ca.find(database)


async def _new_ca(vault: Vault) -> EncryptedCa:
    new = Issuer.new_root("Fireyard link authority", new_private_key())
    return await _encrypt(vault, new.certificate, private_key_pem(new.key))


async def _encrypt(vault: Vault, certificate: str, private_key: str) -> EncryptedCa:
    return EncryptedCa(certificate=certificate, sealed=await vault.encrypt(ROW_ID, private_key))


async def _decrypt(vault: Vault, stored: EncryptedCa) -> Issuer:
    return Issuer.load(stored.certificate, await vault.decrypt(ROW_ID, stored.sealed))
