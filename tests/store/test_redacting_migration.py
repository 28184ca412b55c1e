from types import SimpleNamespace

from fireyard.model.ids import hash_api_key
from fireyard.model.tenancy import CreateOrganisation
from fireyard.store import schema
from fireyard.store.database import open_database
from fireyard.store.tenancy import audit, organisations


async def test_keys_leave_old_audit_entries_and_an_old_replica_adds_none(postgres, monkeypatch):
    released = {number: path for number, path in schema._MIGRATIONS.items() if number <= 9}
    async with postgres.new_database(migrated=False) as url, open_database(url) as database:
        with monkeypatch.context() as patch:
            patch.setattr(schema, "_MIGRATIONS", released)
            await schema.migrate(database)
        await organisations.create(database, CreateOrganisation(name="acme"))
        key = SimpleNamespace(id="leaked", key="e2b_" + "5e" * 20)
        await database.value(
            """INSERT INTO api_keys (id, project_id, name, role, hash, hint)
            SELECT :id, id, 'ci', 'user', :hash, '5e5e' FROM projects""",
            id=key.id,
            hash=hash_api_key(key.key),
        )
        acme = await database.value("SELECT id FROM organisations")
        caller = SimpleNamespace(id=key.id, organisation_id=acme)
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
