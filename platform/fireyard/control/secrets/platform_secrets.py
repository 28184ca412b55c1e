"""The platform's own secrets: the egress CA that guests trust, and the seed for derived keys.

The egress CA's public name is `guest-authority`, and the seed's is `token-seed`.
"""

import asyncio
import base64
import hmac
import secrets
from collections.abc import Callable
from typing import Self

from fireyard.control.secrets.envelope import MasterKey, decrypt, encrypt
from fireyard.model.errors import Code, ConflictError, InvalidRequestError
from fireyard.model.fields import Model
from fireyard.model.rotation import PlatformKey, RotationStep
from fireyard.serving.certificates import Issuer, new_private_key, private_key_pem
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted
from fireyard.store.secrets import platform_secrets, rotations

_CONTEXT = {"fireyard": "platform"}


class _Ca(Model):
    certificate: str
    private_key: str


class _Stored(_Ca):
    seed: str
    next_authority: _Ca | None = None
    authority_has_changed: bool = False


class PlatformSecrets:
    """This replica's copy of the secrets. Any replica may replace the stored secrets."""

    def __init__(
        self, database: Database, master: MasterKey, encrypted: Encrypted, stored: _Stored
    ) -> None:
        self._database = database
        self._master = master
        self._refreshing = asyncio.Lock()
        self._adopt(encrypted, stored)

    @classmethod
    async def load(cls, database: Database, master: MasterKey) -> Self:
        """Read the secrets from the database, generating them on the first start."""
        while (encrypted := await platform_secrets.find(database)) is None:
            new = _Stored(**vars(_new_ca()), seed=_new_seed())
            await platform_secrets.offer(database, await _encrypt(master, new))
        return cls(database, master, encrypted, await _decrypt(master, encrypted))

    @property
    def next_egress_ca(self) -> str | None:
        """The certificate of the next egress CA, while a rotation is in progress."""
        coming = self._stored.next_authority
        return coming.certificate if coming else None

    @property
    def trusted_by_guests(self) -> str:
        """The certificates that guests must trust: the current egress CA and any next CA."""
        return self.egress_ca.certificate + (self.next_egress_ca or "")

    @property
    def egress_ca_has_changed(self) -> bool:
        """Whether the egress CA has ever been rotated, so that snapshots may trust an old CA."""
        return self._stored.authority_has_changed

    def gateway_key(self, sandbox_id: str, generation: int) -> str:
        """Return the key with which a gateway asks for one sandbox generation's credentials."""
        return base64.urlsafe_b64encode(self._derive("gateway", sandbox_id, generation)).decode()

    def port_token(self, nonce: str) -> str:
        """Return the access token of an exposed port."""
        return self._derive("port", nonce).hex()

    def digest(self, *parts: str) -> str:
        """Return a keyed hash. Unlike a plain hash, it does not let anyone test a guess."""
        return self._derive("digest", *parts).hex()

    async def refresh(self) -> None:
        """Pick up any rotation that another replica has made."""
        if await platform_secrets.find(self._database) == self._encrypted:
            return
        async with self._refreshing:  # Read again, so that a slow call never undoes a later one.
            encrypted = await platform_secrets.find(self._database)
            if encrypted and encrypted != self._encrypted:
                self._adopt(encrypted, await _decrypt(self._master, encrypted))

    async def rotate_seed(self) -> None:
        """Replace the seed, which invalidates every derived key and token."""
        await self._change("token-seed", lambda old: old.model_copy(update={"seed": _new_seed()}))

    async def rotate_egress_ca(self, step: RotationStep) -> None:
        """Take one step in replacing the egress CA."""
        await self._change("guest-authority", lambda old: _take_step(old, step))

    async def reencrypt(self) -> None:
        """Encrypt the secrets again, with the current master key."""
        await self._change("master-key", lambda old: old)

    async def _change(self, secret: PlatformKey, change: Callable[[_Stored], _Stored]) -> None:
        while True:
            await self.refresh()
            old, changed = self._encrypted, change(self._stored)
            new = await _encrypt(self._master, changed)
            async with self._database.transaction() as transaction:
                if not await platform_secrets.replace(transaction, old, new):
                    continue
                if secret == "token-seed":
                    await rotations.outdate_egress_settings(transaction)
                if not (secret == "guest-authority" and changed.next_authority):
                    await rotations.note(transaction, secret)
                return

    def _adopt(self, encrypted: Encrypted, stored: _Stored) -> None:
        self.egress_ca = Issuer.load(stored.certificate, stored.private_key)
        self._encrypted, self._stored, self._seed = encrypted, stored, bytes.fromhex(stored.seed)

    def _derive(self, *parts: object) -> bytes:
        return hmac.digest(self._seed, "\0".join(map(str, parts)).encode(), "sha256")


def _take_step(old: _Stored, step: RotationStep) -> _Stored:
    if step == "begin":
        if old.next_authority:
            detail = "A rotation of guest-authority has already begun. Run its `finish` step."
            raise ConflictError(Code.ALREADY_EXISTS, detail, "step")
        changes = {"next_authority": _new_ca(), "authority_has_changed": True}
        return old.model_copy(update=changes)
    # A waiting CA is stored with the current CA, so a leak exposes both. `now` replaces both.
    new = _new_ca() if step == "now" else old.next_authority
    if new is None:
        detail = "step: no rotation of guest-authority has begun. Run its `begin` step first."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "step")
    return _Stored(**vars(new), seed=old.seed, authority_has_changed=True)


def _new_ca() -> _Ca:
    # Names must differ: a guest may trust two CAs, and some clients try only the first name match.
    name = f"Fireyard egress {secrets.token_hex(4)}"
    root = Issuer.new_root(name, new_private_key(), path_length=1)
    return _Ca(certificate=root.certificate, private_key=private_key_pem(root.key))


def _new_seed() -> str:
    return secrets.token_hex(32)


async def _encrypt(master: MasterKey, stored: _Stored) -> Encrypted:
    return await encrypt(master, stored.model_dump_json(), _CONTEXT)


async def _decrypt(master: MasterKey, encrypted: Encrypted) -> _Stored:
    return _Stored.model_validate_json(await decrypt(master, encrypted, _CONTEXT))
