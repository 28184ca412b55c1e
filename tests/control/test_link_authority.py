"""The private key of the workers' CA is stored encrypted, through upgrades and rollbacks."""

import secrets

import pytest

from fireyard.control.secrets import rotation
from fireyard.control.secrets.worker_ca import WorkerCa
from fireyard.model.errors import UnavailableError
from fireyard.serving.certificates import Issuer, new_private_key, private_key_pem
from fireyard.store.database import open_database
from harness.postgres import an_old_replica
from harness.waiting import until


async def store_as_release_one_does(database_url):
    issuer = Issuer.new_root("Fireyard link authority", new_private_key())
    async with open_database(database_url) as database:
        statement = "INSERT INTO link_authority (certificate, private_key) VALUES (:pem, :key)"
        await database.value(statement, pem=issuer.certificate, key=private_key_pem(issuer.key))
    return issuer


async def holds_plaintext(database):
    """Reads the tables' files, which keep deleted rows until a vacuum."""
    await database.value("CHECKPOINT")
    return await database.value(
        """SELECT bool_or(position('PRIVATE KEY' IN pg_read_binary_file(file)) > 0)
        FROM unnest('{link_authority, sealed_link_authority}'::regclass[]) AS relation,
            pg_relation_filepath(relation) AS file"""
    )


async def key_after_a_restart(control):
    loaded = await WorkerCa.load(control.database, control.services.vault)
    return private_key_pem(loaded.issuer.key)


async def test_an_upgrade_keeps_the_ca_and_leaves_no_plaintext(start_control, database_url):
    old = await store_as_release_one_does(database_url)

    control = await start_control()

    assert await key_after_a_restart(control) == private_key_pem(old.key)
    assert not await holds_plaintext(control.database)


async def test_the_plaintext_stays_only_while_an_old_replica_runs(start_control, database_url):
    old = await store_as_release_one_does(database_url)
    async with an_old_replica(database_url):
        control = await start_control()

        assert await holds_plaintext(control.database)
        with pytest.raises(UnavailableError, match="encrypted worker CA"):
            await control.services.rotation.rotate("link-authority", None)

    async def is_erased():
        await control.services.worker_ca.refresh()
        return not await holds_plaintext(control.database)

    await until(is_erased)
    assert await key_after_a_restart(control) == private_key_pem(old.key)


async def test_the_ca_that_a_rolled_back_replica_makes_is_taken_up(start_control, database_url):
    control = await start_control()

    made = await store_as_release_one_does(database_url)
    await control.services.worker_ca.refresh()

    assert control.services.worker_ca.issuer.certificate == made.certificate
    assert await key_after_a_restart(control) == private_key_pem(made.key)


async def test_rotations_keep_the_key_encrypted_and_readable(start_control, monkeypatch):
    monkeypatch.setattr(rotation, "_POLL_SECONDS", 0.01)
    control = await start_control()
    first, key_file = await key_after_a_restart(control), control.settings.master_key_file

    await control.services.rotation.rotate("link-authority", None)
    second, new_master = await key_after_a_restart(control), secrets.token_hex(32)
    key_file.write_text(f"{new_master}\n{key_file.read_text()}")
    await control.services.rotation.rotate("master-key", None)
    key_file.write_text(new_master)

    assert first != second == await key_after_a_restart(control)
    assert not await holds_plaintext(control.database)
