"""A host can reach only the objects of its own operations."""

import pytest

from fireyard.model.storage import sha256_in
from fireyard.store.storage import grants, packs, stored_objects


@pytest.fixture
async def others(storing):
    """The snapshot of another organisation's sandbox, which only host-1 has ever had."""
    box = await storing.create(await storing.new_tenant("other"))
    await box.suspend()
    assert storing.workers["host-1"].count("store") == 1
    return await storing.database.value("SELECT id FROM snapshots")


async def begin_own_save(control, host="host-2"):
    owner = await control.database.value("SELECT id FROM organisations WHERE is_operator")
    await stored_objects.add(control.database, "snapshot", owner, ["own"])
    await grants.give(control.database, host, ["own"], may_write=True)


def access(control, object_id, host="host-2"):
    return control.workers[host].storage.transfers.access_to("snapshot", object_id)


async def test_a_host_is_denied_the_objects_of_other_hosts(storing, others):
    await begin_own_save(storing)
    key = (await packs.list_of(storing.database, others))[0].key
    theirs, own = access(storing, others), access(storing, "own")

    for request in (
        theirs.locate,
        lambda: theirs.links_to_read([key]),
        lambda: own.links_to_read([key]),
        lambda: theirs.begin(None, True, None),
        lambda: theirs.begin(None, True, on_behalf_of="own"),
        lambda: theirs.link_to_write(key, 1),
        lambda: theirs.commit(key),
    ):
        with pytest.raises(PermissionError, match="host-2 has no operation"):
            await request()
    assert (await own.begin(others, True, None)).parent is None


@pytest.mark.parametrize("kind", ["snapshot", "base"])
async def test_a_host_cannot_claim_what_release_010_stored(storing, others, kind):
    await storing.database.value("DELETE FROM stored_objects WHERE id = :id", id=others)
    await storing.database.value("INSERT INTO bases (object_id, base_id) VALUES ('old', 'old')")
    await storing.database.value("UPDATE snapshots SET base_object = 'old'")
    await begin_own_save(storing)
    transfers = storing.workers["host-2"].storage.transfers
    theirs = transfers.access_to(kind, others if kind == "snapshot" else "old")

    for request in (lambda: theirs.begin(None, True, on_behalf_of="own"), theirs.locate):
        with pytest.raises(PermissionError):
            await request()


async def test_a_save_cannot_inherit_or_claim_another_organisations_packs(storing, others):
    await begin_own_save(storing, "host-1")
    own, links = access(storing, "own", "host-1"), storing.workers["host-1"].storage.transfers.links
    stolen = (await stored_objects.find(storing.database, others)).manifest
    content = (storing.objects / stolen).read_bytes()

    plan = await own.begin(others, True, None)
    await links.write(lambda: own.link_to_write(stolen, len(content)), content)

    assert plan.parent is None
    with pytest.raises(OSError, match="is missing or damaged"):
        await own.commit(plan.prefix + sha256_in(stolen))


async def test_the_host_that_stored_an_object_cannot_write_it_again(storing, others):
    theirs = access(storing, others, "host-1")

    assert (await theirs.begin(None, True, None)).prefix is None
    with pytest.raises(PermissionError):
        await theirs.link_to_write("0" * 64, 1)


async def test_access_ends_soon_after_the_operation(storing, others):
    theirs = access(storing, others, "host-1")
    assert (await theirs.locate()).is_manifest

    await storing.advance(grants.GRANT_SECONDS + 1)

    with pytest.raises(PermissionError):
        await theirs.locate()


async def test_only_an_operator_verifies_the_store_and_only_a_worker_gets_links(control):
    tenant = await control.new_tenant("tenant")
    body = {"host": "host-1", "kind": "disk", "object_id": "0" * 64}

    async with control.http_with(tenant.key) as http:
        assert (await http.get("/v1/storage/check")).status_code == 403
    assert (await control.http.post("/internal/v1/storage/locate", json=body)).status_code == 401
