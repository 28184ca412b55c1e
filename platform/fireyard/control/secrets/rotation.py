"""Replacing the platform's own secrets while it runs.

A rotation is one write to the database. Replicas find it by polling, and workers through their
heartbeats. The old secret gets no time of grace, so the same procedure serves after a leak.
"""

import asyncio
import logging
from contextlib import suppress

from fireyard.control.secrets.envelope import KeyFile
from fireyard.control.secrets.platform_secrets import PlatformSecrets
from fireyard.control.secrets.vault import Vault
from fireyard.control.secrets.worker_ca import SEALED_SINCE_SCHEMA, WorkerCa
from fireyard.control.settings import ControlSettings
from fireyard.model.errors import Code, ConflictError, InvalidRequestError, UnavailableError
from fireyard.model.hosts import Heartbeat, authorities_id
from fireyard.model.rotation import KeyInfo, KeyStatus, PlatformKey, RotationStep
from fireyard.serving.certificates import fingerprint
from fireyard.store.database import Database
from fireyard.store.fleet import hosts
from fireyard.store.leadership import require_no_replica_older_than
from fireyard.store.lifecycle import sandboxes
from fireyard.store.secrets import encrypted_values, rotations
from fireyard.store.secrets.encrypted_values import EncryptedValue

log = logging.getLogger(__name__)

_KNOWN_SINCE_SCHEMA = 8
_POLL_SECONDS = 1
_SEALED_AT_ONCE = 8
_NAMED_IN_ERRORS = 10


class Rotation:
    def __init__(
        self,
        database: Database,
        link: WorkerCa,
        secrets: PlatformSecrets,
        vault: Vault,
        settings: ControlSettings,
    ) -> None:
        self._database = database
        self._link = link
        self._secrets = secrets
        self._vault = vault
        self._settings = settings

    async def refresh(self) -> None:
        await self._link.refresh()
        await self._secrets.refresh()

    async def follow(self) -> None:
        """Take up what other replicas rotate, for as long as this one runs."""
        last_fault = None
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                await self.refresh()
                last_fault = None
            except Exception as error:  # noqa: BLE001 - it must outlive any outage, and a restore
                if repr(error) != last_fault:
                    log.warning("cannot look for rotated keys: %r", error)
                last_fault = repr(error)

    async def finds_outdated(self, heartbeat: Heartbeat) -> bool:
        """Whether the authorities that the host holds have been replaced."""
        held = heartbeat.authorities
        if held not in (None, self._authorities):
            with suppress(UnavailableError):  # An outage of KMS must not silence a host.
                await self.refresh()  # It may be this replica that is behind.
                return held != self._authorities
        return False

    async def rotate(self, key: PlatformKey, step: RotationStep | None) -> None:
        if step and key != "guest-authority":
            detail = f"step: only guest-authority has steps. {key} is replaced at once."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail, "step")
        await require_no_replica_older_than(self._database, _KNOWN_SINCE_SCHEMA, "rotation")
        if key == "link-authority":
            feature = "an encrypted link authority"
            await require_no_replica_older_than(self._database, SEALED_SINCE_SCHEMA, feature)
        match key:
            case "link-authority":
                await self._require_workers_to_follow()
                await self._link.rotate()
            case "guest-authority":
                await self._require_workers_to_follow()
                await self._secrets.rotate_guest_authority(step or "begin")
            case "token-seed":
                await self._secrets.rotate_seed()
            case "master-key":
                await self._seal_everything_afresh()
        log.info("rotated %s%s", key, f" ({step})" if step else "")
        await self.refresh()
        await asyncio.sleep(2 * _POLL_SECONDS)  # By then the other replicas have it.

    async def status(self) -> KeyStatus:
        await self.refresh()
        secrets, master = self._secrets, self._vault.master
        times = await rotations.list_times(self._database)
        held = await rotations.list_held(self._database)
        coming = secrets.next_guest_authority

        def describe(name: PlatformKey, digest: str | None, then: str | None = None) -> KeyInfo:
            return KeyInfo(
                name=name,
                fingerprint=digest and digest[:16],
                next_fingerprint=then and then[:16],
                rotated_at=times.get(name),
            )

        return KeyStatus(
            keys=[
                describe("link-authority", fingerprint(self._link.issuer.certificate)),
                describe(
                    "guest-authority",
                    fingerprint(secrets.guest_authority.certificate),
                    coming and fingerprint(coming),
                ),
                describe("token-seed", secrets.digest("fingerprint")),
                describe(
                    "master-key", master.fingerprints()[0] if isinstance(master, KeyFile) else None
                ),
            ],
            hosts_behind=[host for host in held if held[host] != self._authorities],
            sandboxes_behind=len(await sandboxes.list_egress_behind(self._database, None)),
        )

    @property
    def _authorities(self) -> str:
        return authorities_id(self._link.issuer.certificate, self._secrets.trusted_by_guests)

    async def _require_workers_to_follow(self) -> None:
        held = await rotations.list_held(self._database)
        fleet = await hosts.list_all(self._database, self._settings.host_silence_seconds)
        if old := [host.name for host in fleet if host.is_ready and held.get(host.name) is None]:
            detail = f"Upgrade the workers first. These could not follow: {_some_of(old)}."
            raise ConflictError(Code.INVALID_REQUEST, detail)

    async def _seal_everything_afresh(self) -> None:
        """Each value gets a new key of its own too: a backup holds the old one."""
        master = self._vault.master
        if isinstance(master, KeyFile) and len(set(master.fingerprints())) < 2:
            detail = f"{master.path} holds one key. Put a new one on a line above it first."
            raise InvalidRequestError(Code.INVALID_REQUEST, detail)
        failed: list[str] = []

        async def seal_one(table: str, value: EncryptedValue) -> None:
            try:
                sealed = await self._vault.seal(
                    value.id, await self._vault.unseal(value.id, value.sealed)
                )
            except UnavailableError:
                failed.append(f"{table} {value.id}")
            else:
                await encrypted_values.replace(self._database, table, value, sealed)

        for table in encrypted_values.COLUMNS:
            after = ""
            while len(failed) < _NAMED_IN_ERRORS and (
                page := await encrypted_values.list_after(
                    self._database, table, after, _SEALED_AT_ONCE
                )
            ):
                await asyncio.gather(*(seal_one(table, value) for value in page))
                after = page[-1].id
        if failed:
            detail = (
                f"Keep the old key: these could not be sealed afresh: {_some_of(failed)}. If the "
                "key is in order, replace or revoke them. Then rotate again."
            )
            raise ConflictError(Code.KEYS_UNAVAILABLE, detail)
        await self._secrets.seal_afresh()


def _some_of(names: list[str]) -> str:
    more = " and others" if len(names) > _NAMED_IN_ERRORS else ""
    return ", ".join(names[:_NAMED_IN_ERRORS]) + more
