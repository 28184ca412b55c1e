"""Rotating the platform's own keys while it runs.

A rotation is one write to the database. Replicas notice it by polling, and workers through their
heartbeats. The old key gets no grace period, so the same procedure works after a leak.
"""

import asyncio
import logging
from contextlib import suppress

from fireyard.control.secrets.envelope import KeyFile
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.secrets.vault import Vault
from fireyard.control.secrets.worker_ca import ENCRYPTED_SINCE_SCHEMA, WorkerCa
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, UnavailableError
from fireyard.model.hosts import Heartbeat, ca_set_id
from fireyard.model.rotation import KeyInfo, KeyStatus, PlatformKey, RotationStep
from fireyard.serving.certificates import fingerprint
from fireyard.store.database import Database
from fireyard.store.leadership import require_no_replica_older_than
from fireyard.store.lifecycle import sandboxes
from fireyard.store.secrets import encrypted_values, rotations
from fireyard.store.secrets.encrypted_values import EncryptedValue

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_REENCRYPTED_AT_ONCE = 8
_NAMED_IN_ERRORS = 10


class Rotation:
    """Rotates keys, and reports who has picked up the new keys."""

    def __init__(
        self,
        database: Database,
        worker_ca: WorkerCa,
        secrets: PlatformSecrets,
        vault: Vault,
    ) -> None:
        self._database = database
        self._worker_ca = worker_ca
        self._secrets = secrets
        self._vault = vault

    async def refresh(self) -> None:
        """Reload the keys from the database."""
        await self._worker_ca.refresh()
        await self._secrets.refresh()

    async def poll_forever(self) -> None:
        """Poll forever for rotations that other replicas make."""
        last_fault = None
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.refresh()
                last_fault = None
            except Exception as error:  # noqa: BLE001 - polling must survive any outage
                if repr(error) != last_fault:
                    log.warning("cannot look for rotated keys: %r", error)
                last_fault = repr(error)

    async def has_outdated_cas(self, heartbeat: Heartbeat) -> bool:
        """Return whether the host's CAs have been replaced, so that it must register again."""
        held = heartbeat.authorities
        if held != self._ca_set_id:
            with suppress(UnavailableError):  # An outage of KMS must not silence a host.
                await self.refresh()  # This replica may be the one that is out of date.
                return held != self._ca_set_id
        return False

    async def rotate(self, key: PlatformKey, step: RotationStep | None) -> None:
        """Rotate a key, and return once the other replicas have had time to load it."""
        if step and key != "guest-authority":
            detail = f"step: only guest-authority has steps. {key} is replaced at once."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "step")
        if key == "link-authority":
            feature = "an encrypted worker CA"
            await require_no_replica_older_than(self._database, ENCRYPTED_SINCE_SCHEMA, feature)
        match key:
            case "link-authority":
                await self._worker_ca.rotate()
            case "guest-authority":
                await self._secrets.rotate_egress_ca(step or "begin")
            case "token-seed":
                await self._secrets.rotate_seed()
            case "master-key":
                await self._reencrypt_everything()
        log.info("rotated %s%s", key, f" ({step})" if step else "")
        await self.refresh()
        await asyncio.sleep(2 * _POLL_SECONDS)  # Let the other replicas poll.

    async def status(self) -> KeyStatus:
        """Describe each key, and list the hosts and sandboxes that still use old keys."""
        await self.refresh()
        secrets, master = self._secrets, self._vault.master
        times = await rotations.list_times(self._database)
        held = await rotations.list_held(self._database)
        coming = secrets.next_egress_ca

        def describe(name: PlatformKey, digest: str | None, then: str | None = None) -> KeyInfo:
            return KeyInfo(
                name=name,
                fingerprint=digest and digest[:16],
                next_fingerprint=then and then[:16],
                rotated_at=times.get(name),
            )

        return KeyStatus(
            keys=[
                describe("link-authority", fingerprint(self._worker_ca.issuer.certificate)),
                describe(
                    "guest-authority",
                    fingerprint(secrets.egress_ca.certificate),
                    coming and fingerprint(coming),
                ),
                describe("token-seed", secrets.digest("fingerprint")),
                describe(
                    "master-key", master.fingerprints()[0] if isinstance(master, KeyFile) else None
                ),
            ],
            hosts_behind=[host for host in held if held[host] != self._ca_set_id],
            sandboxes_behind=len(await sandboxes.list_egress_behind(self._database, None)),
        )

    @property
    def _ca_set_id(self) -> str:
        return ca_set_id(self._worker_ca.issuer.certificate, self._secrets.trusted_by_guests)

    async def _reencrypt_everything(self) -> None:
        """Re-encrypt every stored secret, with new data keys because backups hold the old keys."""
        master = self._vault.master
        if isinstance(master, KeyFile) and len(set(master.fingerprints())) < 2:
            detail = f"{master.path} holds one key. Add a new key as its first line, then retry."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail)
        failed: list[str] = []

        async def reencrypt(table: str, value: EncryptedValue) -> None:
            try:
                encrypted = await self._vault.encrypt(
                    value.id, await self._vault.decrypt(value.id, value.sealed)
                )
            except UnavailableError:
                failed.append(f"{table} {value.id}")
            else:
                await encrypted_values.replace(self._database, table, value, encrypted)

        for table in encrypted_values.COLUMNS:
            after = ""
            while len(failed) < _NAMED_IN_ERRORS and (
                page := await encrypted_values.list_after(
                    self._database, table, after, _REENCRYPTED_AT_ONCE
                )
            ):
                await asyncio.gather(*(reencrypt(table, value) for value in page))
                after = page[-1].id
        if failed:
            detail = (
                f"Keep the old key. Cannot re-encrypt: {_some_of(failed)}. If the old "
                "key is correct, replace or revoke those secrets. Then rotate again."
            )
            raise ConflictError(Code.KEYS_UNAVAILABLE, detail)
        await self._secrets.reencrypt()


def _some_of(names: list[str]) -> str:
    more = " and others" if len(names) > _NAMED_IN_ERRORS else ""
    return ", ".join(names[:_NAMED_IN_ERRORS]) + more
