"""The certificate authority of the link between control and its workers.

Control's certificates are good only for calling, and a worker's only for answering under its own
name. So one worker can neither command another nor pass for it.
"""

import asyncio
import ssl
from typing import Self

from fireyard.serving.certificates import FOR_CLIENT, Issuer, new_private_key, private_key_pem
from fireyard.serving.tls import configure_mutual_tls
from fireyard.store import hosts, rotations
from fireyard.store.database import Database


class LinkAuthority:
    """This replica's copy. Any replica may replace the one in the database."""

    def __init__(self, database: Database, stored: hosts.LinkAuthority) -> None:
        self._database = database
        self._refreshing = asyncio.Lock()
        self._hold(stored)

    @classmethod
    async def load(cls, database: Database) -> Self:
        while (stored := await hosts.find_authority(database)) is None:
            await hosts.offer_authority(database, _new_authority())
        return cls(database, stored)

    async def refresh(self) -> None:
        async with self._refreshing:
            stored = await hosts.find_authority(self._database)
            if stored and stored.certificate != self.issuer.certificate:
                self._hold(stored)

    async def rotate(self) -> None:
        await rotations.replace_link_authority(self._database, _new_authority())

    def _hold(self, stored: hosts.LinkAuthority) -> None:
        self.issuer = Issuer.load(stored.certificate, stored.private_key)
        self.tls = new_control_context(self.issuer)


def new_control_context(authority: Issuer) -> ssl.SSLContext:
    key = new_private_key()
    certificate = authority.certify("control", key.public_key(), FOR_CLIENT)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    configure_mutual_tls(context, key, certificate, authority.certificate)
    return context


def _new_authority() -> hosts.LinkAuthority:
    new = Issuer.new_root("Fireyard link authority", new_private_key())
    return hosts.LinkAuthority(certificate=new.certificate, private_key=private_key_pem(new.key))
