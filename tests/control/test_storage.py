"""Saving, sharing, repairing and collecting, with hosts that store real bytes."""

import asyncio
import json
import os
import random
from copy import deepcopy

import pytest

from fireyard import ConflictError, RateLimitError, UnavailableError
from fireyard.control.controllers import evacuation, storage
from fireyard.model.storage import own_key
from fireyard.worker.storage.links import LinkClient
from fireyard.worker.storage.transfers import Requester
from harness.file_worker import content_of
from harness.storage_walk import DAY, charged_bytes, collect_everything, walk
from harness.waiting import until

CHANGE = 400_000


def stored_files(control):
    return {path for path in control.objects.rglob("*") if path.is_file()}


def stored_size(control):
    return sum(path.stat().st_size for path in stored_files(control))


async def write(control, box, start=200_000, length=CHANGE, name="root.ext4"):
    content = await content_of(control, box)
    content[name][start : start + length] = random.Random(start + length).randbytes(length)
    return deepcopy(content)


def forget_caches(control):
    for worker in control.workers.values():
        worker.forget_cache()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.unlink()
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, 10)


@pytest.mark.parametrize(
    ("seed", "steps"), [(1, 16), *(pytest.param(n, 60, marks=pytest.mark.slow) for n in (2, 3, 4))]
)
async def test_a_random_walk_never_loses_a_byte_and_leaks_nothing(storing, seed, steps):
    template = stored_files(storing)

    await walk(storing, seed, steps=steps)

    assert (stored_files(storing), await charged_bytes(storing)) == (template, 0)
    for table in ("packs", "pack_uses", "stored_objects"):
        assert await storing.database.value(f"SELECT count(*) FROM {table}") == 1


async def test_checkpoints_share_what_did_not_change_and_are_charged_for_it_once(storing):
    box = await storing.create()
    await write(storing, box)
    first = await box.checkpoint()
    after_first = stored_size(storing)

    later = []
    for number in range(5):
        await write(storing, box, 700_000 + 8192 * number, 4096)
        later.append(await box.checkpoint())

    assert stored_size(storing) - after_first < 5 * 10_000
    assert CHANGE < first.stored_bytes < await charged_bytes(storing) < CHANGE + 60_000
    await storing.client.delete_checkpoint(first.id)
    assert await charged_bytes(storing) > CHANGE
    await box.delete()
    for checkpoint in later:
        await storing.client.delete_checkpoint(checkpoint.id)
    assert await charged_bytes(storing) == 0


async def test_a_suspend_is_credited_only_with_what_it_would_free(storing):
    tenant = await storing.new_tenant("tenant", max_stored_mib=1)
    box = await storing.create(tenant)
    for name in ("memory", "root.ext4"):
        await write(storing, box, length=700_000, name=name)
    await box.suspend()
    await box.resume()
    await box.suspend()
    await storing.client.set_quota("tenant", max_stored_mib=None)
    await box.checkpoint()
    await box.resume()
    await box.suspend()
    await box.resume()
    await storing.client.set_quota("tenant", max_stored_mib=1)

    with pytest.raises(RateLimitError):
        await box.suspend()


async def test_a_long_copy_holds_up_no_other_move(control):
    slow, quick = await control.create(), await control.create()
    await quick.pause()  # A paused sandbox needs no copy in advance.
    await control.client.fleet.drain("host-1")

    with control.workers["host-2"].blocking("fetch"):
        await evacuation.evacuate_hosts(control.services)
        await until(lambda: quick.id not in control.workers["host-1"].vms)
        assert (await slow.refresh()).host == "host-1"
    await control.settle()

    assert (await slow.refresh()).host == "host-2"


async def test_a_worker_of_release_010_is_not_given_a_volume_that_is_in_packs(control):
    await control.client.volumes.create("data")
    volumes, host = [{"name": "data", "path": "/data"}], control.workers["host-1"]
    real_start, routes = host._on_start, []

    async def record(request):
        routes.append(request.match_info["version"])
        await real_start(request)

    host._on_start = record
    for _ in range(2):
        await (await control.create(volumes=volumes)).delete()

    assert routes == ["2", "3"]


async def test_the_children_of_a_fork_store_their_parents_memory_and_volume_once(storing):
    await storing.client.volumes.create("data", size_mib=64)
    parent = await storing.create(volumes=[{"name": "data", "path": "/data"}])
    for name in ("memory", "volume0"):
        await write(storing, parent, name=name)
    children = await parent.fork(3)
    await storing.heartbeats()
    assert stored_size(storing) < 1000

    for child in children:
        await write(storing, child, 900_000, 100, name="volume0")
        await child.suspend()

    assert 2 * CHANGE < await charged_bytes(storing) < 2.2 * CHANGE


async def test_a_move_copies_only_the_last_changes_while_the_guest_is_paused(storing, monkeypatch):
    box = await storing.create()
    expected, home = await write(storing, box), storing.workers[box.info.host]
    moved_while_paused = []

    def measure(method):
        async def measured(*arguments):
            result = await method(*arguments)
            if home.count("capture") > 1:
                moved_while_paused.append(len(result or arguments[-1]))
            return result

        return measured

    for name in ("read", "write"):
        monkeypatch.setattr(LinkClient, name, measure(getattr(LinkClient, name)))
    await storing.client.fleet.drain(home.name)
    await storing.reconcile(evacuation.evacuate_hosts)

    assert (await content_of(storing, box) == expected, home.vms) == (True, {})
    assert 0 < sum(moved_while_paused) < 10_000
    assert await charged_bytes(storing) == 0


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, os.unlink])
async def test_a_damaged_pack_is_named_by_a_resume_and_by_verify(storing, damage):
    box = await storing.create()
    expected = await write(storing, box)
    checkpoint = await box.checkpoint()
    await box.suspend()
    forget_caches(storing)
    pack = min(stored_files(storing), key=lambda path: abs(path.stat().st_size - CHANGE))
    key, good = str(pack.relative_to(storing.objects)), pack.read_bytes()
    damage(pack)

    with pytest.raises(ConflictError, match=key) as refused:
        await box.resume()

    assert (refused.value.code, (await box.refresh()).state) == ("snapshot_damaged", "suspended")
    for quick in (False, True):
        (found,) = (await storing.client.verify_storage(quick=quick)).damage
        assert (found.key, found.sandboxes, found.checkpoints) == (key, [box.id], [checkpoint.id])
    pack.write_bytes(good)
    report = json.loads(await storing.cli("storage", "verify", "--json"))
    assert (report["damage"], report["objects"]) == ([], len(stored_files(storing)))
    await box.resume()
    assert await content_of(storing, box) == expected


@pytest.mark.parametrize("damage", [flip_a_bit, os.unlink])
@pytest.mark.parametrize("least_size", [0, 50_000], ids=["manifests too", "only packs"])
async def test_a_suspend_stores_again_whatever_it_needs_from_damaged_packs(
    storing, damage, least_size
):
    await storing.client.volumes.create("data", size_mib=64)
    box = await storing.create(volumes=[{"name": "data", "path": "/data"}])
    await write(storing, box, name="volume0")
    expected = await write(storing, box)
    await storing.client.volumes.save("data")
    await asyncio.sleep(0.02)  # File times are as coarse as the kernel's tick.
    for path in stored_files(storing):
        if path.stat().st_size > least_size:
            damage(path)

    await box.suspend()

    forget_caches(storing)
    await box.resume()
    assert await content_of(storing, box) == expected
    for found in (await storing.client.verify_storage()).damage:
        assert found.sandboxes == found.volumes == []


async def test_a_copied_object_store_is_read_once_and_not_stored_again(storing):
    box = await storing.create()
    await write(storing, box)
    await box.checkpoint()
    for path in stored_files(storing):
        content = path.read_bytes()
        path.rename(storing.folder / path.name)
        path.write_bytes(content)
    before = stored_size(storing)

    await box.suspend()

    assert stored_size(storing) - before < 2000


async def test_an_interrupted_save_is_continued_or_collected(storing, monkeypatch):
    box, written = await storing.create(), []
    await box.checkpoint("first")
    host, real_write = storing.workers[box.info.host], LinkClient.write
    before = stored_files(storing)

    async def fail_at_the_manifest(self, new_link, content):
        written.append(len(content))
        if len(content) < CHANGE and len(written) < 5:
            raise OSError("The connection broke.")
        await real_write(self, new_link, content)

    async def store_twice(request):
        with pytest.raises(UnavailableError):
            await real_store(request)
        await real_store(request)

    monkeypatch.setattr(LinkClient, "write", fail_at_the_manifest)
    await write(storing, box)
    with pytest.raises(UnavailableError, match="The connection broke"):
        await box.suspend()
    assert stored_files(storing) > before
    await collect_everything(storing)
    assert before >= stored_files(storing) != set()

    real_store, host._on_store = host._on_store, store_twice
    await box.suspend()
    assert [size >= CHANGE for size in written] == [True, False, True, False, False]


async def test_the_parent_of_a_save_in_progress_is_not_collected(storing, monkeypatch):
    box = await storing.create()
    expected = await write(storing, box)
    await storing.client.fleet.drain(box.info.host)
    await storing.reconcile(evacuation.evacuate_hosts)  # Nothing refers to a move's snapshot.
    real_write = LinkClient.write

    async def collect_first(*arguments):
        await collect_everything(storing)
        await storing.database.value("UPDATE storage_grants SET expires_at = now() + '1h'")
        await real_write(*arguments)

    monkeypatch.setattr(LinkClient, "write", collect_first)
    await box.suspend()

    await collect_everything(storing)
    forget_caches(storing)
    await box.resume()
    assert await content_of(storing, box) == expected


async def test_packs_are_kept_for_as_long_as_a_backup_may_refer_to_them(storing):
    box = await storing.create()
    await write(storing, box)
    await box.suspend()
    needed = await storing.database.value(
        """SELECT array_agg(key) FROM stored_objects JOIN packs ON packs.id = ANY (packs)
        WHERE kind = 'snapshot'"""
    )
    await storing.advance(5 * DAY)
    await box.delete()

    for seconds, is_kept in ((DAY - 600, True), (601, False)):
        await storing.advance(seconds)
        await storing.reconcile(storage.collect_garbage)
        assert {(storing.objects / key).exists() for key in needed} == {is_kept}


async def test_what_release_010_stored_is_collected_by_the_same_rule(control):
    box = await control.create()
    await box.suspend()
    (snapshot_id,) = control.workers["host-1"].snapshots
    await control.database.value("DELETE FROM stored_objects")
    await control.database.value("INSERT INTO bases (object_id, base_id) VALUES ('old', 'old')")
    await control.database.value("UPDATE snapshots SET base_object = 'old'")
    paths = [control.objects / own_key(*of) for of in (("snapshot", snapshot_id), ("base", "old"))]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_text("not an archive")
    await collect_everything(control)
    damage = (await control.client.verify_storage()).damage
    assert [found.sandboxes for found in damage] == [[box.id]] * 3, "the template is missing too"
    await box.delete()

    for seconds, is_kept in ((0, True), (DAY - 600, True), (601, False)):
        await control.advance(seconds)
        await control.reconcile(storage.collect_garbage)
        assert {path.exists() for path in paths} == {is_kept}


async def test_one_tenants_stuck_transfers_hold_up_no_other_tenant_and_no_cache_hit(storing):
    box = await storing.create(await storing.new_tenant("quiet"))
    host, release, held = storing.workers[box.info.host], asyncio.Event(), []
    busy = await storing.create()
    await busy.suspend()
    tenant = await storing.database.value("SELECT id FROM organisations WHERE is_operator")

    async def hold(direction, requester):
        async with host.storage.transfers.slot(direction, requester):
            held.append(direction)
            await release.wait()

    stuck = [
        asyncio.create_task(hold(direction, requester))
        for direction in ("upload", "download")
        for requester in [Requester(tenant)] * 100
    ]
    await until(lambda: len(held) == 24)

    await busy.resume()
    await box.suspend()
    host.forget_cache()
    await box.resume()

    assert (len(held), box.info.host, busy.info.host) == (24, host.name, host.name)
    release.set()
    await asyncio.gather(*stuck)


async def test_background_work_waits_for_downloads(storing):
    transfers, order = storing.workers["host-1"].storage.transfers, []

    async def in_the_background():
        async with transfers.slot("upload", Requester("a", is_background=True)):
            order.append("background")

    async with transfers.slot("download", Requester("b")):
        waiting = asyncio.create_task(in_the_background())
        await asyncio.sleep(0.05)
        order.append("download")
    await waiting

    assert order == ["download", "background"]
