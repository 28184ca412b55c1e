"""How long the fingerprints of sent values are kept."""

from fireyard.model import limits
from fireyard.store.egress import sent_values
from fireyard.store.egress.sent_values import NewSentValue


async def add(database, name, credential_id, days_ago, owner="project"):
    await sent_values.add(database, "org", NewSentValue(name, owner, credential_id, [name], b""))
    age = "UPDATE sent_values SET last_sent_at = now() - make_interval(days => :n) WHERE id = :id"
    await database.value(age, id=name, n=days_ago)


async def test_a_current_value_is_kept_and_retired_ones_are_bounded(database, monkeypatch):
    monkeypatch.setattr(limits, "RETIRED_VALUES", 2)
    await database.value(
        """WITH owner AS (INSERT INTO organisations (id, name) VALUES ('org', 'org') RETURNING id)
        INSERT INTO credentials (
            id, name, scope, owner_id, organisation_id, hosts, path_prefix, header, uses_per_minute
        ) SELECT 'live', 'token', 'organisation', id, id, '{}', '/', 'A', 1 FROM owner"""
    )
    await add(database, "current-but-idle", "live", 90)
    await add(database, "rotated-long-ago", "live", 91, owner="other")
    await add(database, "other-owners", "revoked", 20, owner="other")
    for days in (1, 2, 3):
        await add(database, f"revoked-{days}", "revoked", days)

    await sent_values.purge_retired(database)

    kept = await sent_values.list_hosts(database, ["project", "other"], 10)
    assert kept == ["current-but-idle", "other-owners", "revoked-1", "revoked-2"]
