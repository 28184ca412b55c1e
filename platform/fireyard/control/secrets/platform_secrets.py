"""The platform's own secrets: the authority that guests trust, and a seed for derived keys."""

import asyncio
import base64
import hmac
import secrets
from collections.abc import Callable
from typing import Self

from fireyard.control.secrets.envelope import MasterKey, seal, unseal
from fireyard.model.errors import Code, ConflictError, InvalidRequestError
from fireyard.model.fields import Model
from fireyard.model.rotation import PlatformKey, RotationStep
from fireyard.serving.certificates import Issuer, new_private_key, private_key_pem
from fireyard.store.database import Database
from fireyard.store.egress.credentials import Encrypted
from fireyard.store.secrets import platform_secrets, rotations

_CONTEXT = {"fireyard": "platform"}


class _Authority(Model):
    certificate: str
    private_key: str


class _Stored(_Authority):
    seed: str
    next_authority: _Authority | None = None
    authority_has_changed: bool = False


class PlatformSecrets:
    """This replica's copy. Any replica may replace those in the database."""

    def __init__(
        self, database: Database, master: MasterKey, sealed: Encrypted, stored: _Stored
    ) -> None:
        self._database = database
        self._master = master
        self._refreshing = asyncio.Lock()
        self._hold(sealed, stored)

    @classmethod
    async def load(cls, database: Database, master: MasterKey) -> Self:
        while (sealed := await platform_secrets.find(database)) is None:
            new = _Stored(**vars(_new_authority()), seed=_new_seed())
            await platform_secrets.offer(database, await _seal(master, new))
        return cls(database, master, sealed, await _unseal(master, sealed))

    @property
    def next_guest_authority(self) -> str | None:
        coming = self._stored.next_authority
        return coming.certificate if coming else None

    @property
    def trusted_by_guests(self) -> str:
        return self.guest_authority.certificate + (self.next_guest_authority or "")

    @property
    def guest_authority_has_changed(self) -> bool:
        return self._stored.authority_has_changed

    def gateway_key(self, sandbox_id: str, generation: int) -> str:
        """A gateway holds it only while the sandbox is on its host."""
        return base64.urlsafe_b64encode(self._derive("gateway", sandbox_id, generation)).decode()

    def port_token(self, nonce: str) -> str:
        return self._derive("port", nonce).hex()

    def digest(self, *parts: str) -> str:
        """Unlike a plain hash, it lets nobody test a guess at the parts."""
        return self._derive("digest", *parts).hex()

    async def refresh(self) -> None:
        if await platform_secrets.find(self._database) == self._sealed:
            return
        async with self._refreshing:  # Read again, so that a slow call never undoes a later one.
            sealed = await platform_secrets.find(self._database)
            if sealed and sealed != self._sealed:
                self._hold(sealed, await _unseal(self._master, sealed))

    async def rotate_seed(self) -> None:
        await self._change("token-seed", lambda old: old.model_copy(update={"seed": _new_seed()}))

    async def rotate_guest_authority(self, step: RotationStep) -> None:
        await self._change("guest-authority", lambda old: _take_step(old, step))

    async def seal_afresh(self) -> None:
        await self._change("master-key", lambda old: old)

    async def _change(self, secret: PlatformKey, change: Callable[[_Stored], _Stored]) -> None:
        while True:
            await self.refresh()
            old, changed = self._sealed, change(self._stored)
            new = await _seal(self._master, changed)
            async with self._database.transaction() as together:
                if not await platform_secrets.replace(together, old, new):
                    continue
                if secret == "token-seed":
                    await rotations.outdate_egress_settings(together)
                if not (secret == "guest-authority" and changed.next_authority):
                    await rotations.note(together, secret)
                return

    def _hold(self, sealed: Encrypted, stored: _Stored) -> None:
        self.guest_authority = Issuer.load(stored.certificate, stored.private_key)
        self._sealed, self._stored, self._seed = sealed, stored, bytes.fromhex(stored.seed)

    def _derive(self, *parts: object) -> bytes:
        return hmac.digest(self._seed, "\0".join(map(str, parts)).encode(), "sha256")


def _take_step(old: _Stored, step: RotationStep) -> _Stored:
    if step == "begin":
        if old.next_authority:
            detail = "A new guest authority is waiting already. Finish that rotation."
            raise ConflictError(Code.ALREADY_EXISTS, detail, "step")
        changes = {"next_authority": _new_authority(), "authority_has_changed": True}
        return old.model_copy(update=changes)
    # One that is waiting was sealed with the old one, so a leak of either is a leak of both.
    new = _new_authority() if step == "now" else old.next_authority
    if new is None:
        detail = "step: no new guest authority is waiting. Begin a rotation first."
        raise InvalidRequestError(Code.INVALID_REQUEST, detail, "step")
    return _Stored(**vars(new), seed=old.seed, authority_has_changed=True)


def _new_authority() -> _Authority:
    # A guest may hold two, and some verifiers try only the first that has the name.
    name = f"Fireyard egress {secrets.token_hex(4)}"
    root = Issuer.new_root(name, new_private_key(), path_length=1)
    return _Authority(certificate=root.certificate, private_key=private_key_pem(root.key))


def _new_seed() -> str:
    return secrets.token_hex(32)


async def _seal(master: MasterKey, stored: _Stored) -> Encrypted:
    return await seal(master, stored.model_dump_json(), _CONTEXT)


async def _unseal(master: MasterKey, sealed: Encrypted) -> _Stored:
    return _Stored.model_validate_json(await unseal(master, sealed, _CONTEXT))
