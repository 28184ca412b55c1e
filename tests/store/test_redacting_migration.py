from fireyard.model.tenancy import CreateKey, CreateOrganisation
from fireyard.store import schema
from fireyard.store.database import open_database
from fireyard.store.tenancy import audit, keys, organisations


async def test_keys_leave_old_audit_entries_and_an_old_replica_adds_none(postgres, monkeypatch):
    released = {number: path for number, path in schema._MIGRATIONS.items() if number <= 9}
    async with postgres.new_database(migrated=False) as url, open_database(url) as database:
        with monkeypatch.context() as patch:
            patch.setattr(schema, "_MIGRATIONS", released)
            await schema.migrate(database)
        await organisations.create(database, CreateOrganisation(name="acme"))
        key = await keys.create(database, "acme", CreateKey(name="leaked"))
        caller = await keys.authenticate(database, key.key)
        await audit.begin(database, caller, "a", "revoke_key", f"/v1/keys/{key.key}", None)
        await audit.begin(database, caller, key.key, "create_key", "/v1/keys", f'"{key.key[:30]}')

        await schema.migrate(database)
        await audit.begin(database, caller, "b", "revoke_key", f"/v1/keys/{key.key}", "")

        entries = await audit.list_before(database, None, None, 100, 100)
    assert [(entry.request_id, entry.path, entry.body) for entry in reversed(entries)] == [
        ("a", f"/v1/keys/{key.id}", None),
        ("e2b_[removed]", "/v1/keys", '"e2b_[removed]'),
        ("b", "/v1/keys/e2b_[removed]", ""),
    ]
