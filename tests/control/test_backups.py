"""Making and verifying backups of a live control plane, and using the database of a backup."""

import asyncio
import io
import json
import os
import random
import shutil
import subprocess
import tarfile
from copy import deepcopy
from dataclasses import replace

import pytest

from fireyard.local.backup.create import Source, create_backup
from fireyard.local.backup.dumps import load_dump
from fireyard.local.backup.folder import reading
from fireyard.local.backup.index import read_index
from fireyard.local.backup.restored_database import adjust_database
from fireyard.local.backup.revocations import Revocations, list_revocations
from fireyard.local.backup.verify import verify_backup
from fireyard.objects.folder import FolderStore
from fireyard.store.database import open_database
from fireyard.store.fleet import host_losses
from fireyard.system.programs import HostError
from harness.file_worker import content_of
from harness.storage_walk import collect_everything


class Interrupted(FolderStore):
    """Runs `action` just before the first object is read."""

    def __init__(self, root, action):
        super().__init__(root)
        self._actions = [action]

    def open(self, key):
        if self._actions:
            self._actions.pop()()
        return super().open(key)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "backup"


@pytest.fixture
def back_up(storing, folder):
    def read_files():
        return {"master-key": (storing.folder / "master-key").read_bytes()}

    async def back_up(meanwhile=None, **changes):
        objects = Interrupted(storing.objects, meanwhile or (lambda: None))
        source = Source(storing.settings.database_url, objects, read_files)
        return await asyncio.to_thread(create_backup, replace(source, **changes), folder)

    return back_up


async def save_a_change(control, box, seed=1):
    content = await content_of(control, box)
    content["root.ext4"][:300_000] = random.Random(seed).randbytes(300_000)
    saved = deepcopy(content)
    await box.suspend()
    return saved


def files_in(folder):
    return {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}


def load_in_place(control, folder):
    """Lose the database's contents and the objects, and load the backup's instead."""
    url, index = control.settings.database_url, read_index(folder)
    drop = "DROP SCHEMA public, test_clock CASCADE; CREATE SCHEMA public"
    subprocess.run(["psql", "-Xqc", drop, url], check=True, capture_output=True)
    load_dump(url, index.postgres_version, folder / index.dump_path)
    shutil.rmtree(control.objects)
    shutil.copytree(folder / "objects", control.objects)
    for worker in control.workers.values():
        worker.forget_cache()


async def adjust(control, revocations=None, keeps_data_disk=False):
    async with open_database(control.settings.database_url) as database:
        return await adjust_database(database, revocations or Revocations(), keeps_data_disk)


async def test_a_backup_made_while_its_objects_are_collected_is_complete(storing, back_up, folder):
    box, loop = await storing.create(), asyncio.get_running_loop()
    await save_a_change(storing, box)
    before, latest = set(files_in(storing.objects)), []

    async def replace_the_save():
        await box.resume()
        latest.append(await save_a_change(storing, box, seed=2))
        await collect_everything(storing)

    await back_up(lambda: asyncio.run_coroutine_threadsafe(replace_the_save(), loop).result())

    assert before - set(files_in(storing.objects)), "the collector deleted nothing"
    load_in_place(storing, folder)
    await adjust(storing, keeps_data_disk=True)
    await box.resume()
    assert [await content_of(storing, box)] == latest


async def test_unused_objects_are_left_out_and_a_restore_forgets_them(storing, back_up, folder):
    kept, deleted = await storing.create(), await storing.create()
    await save_a_change(storing, kept)
    await save_a_change(storing, deleted, seed=2)
    await deleted.delete()
    await storing.reconcile()
    context = storing.folder / "context.tar"
    with tarfile.open(context, "w") as archive:
        archive.addfile(tarfile.TarInfo("Dockerfile"), io.BytesIO())
    await storing.client.templates.upload(context)

    await back_up()

    assert set(files_in(folder / "objects")) < set(files_in(storing.objects))
    assert list((folder / "objects").glob("uploads/v1/*"))
    load_in_place(storing, folder)
    await adjust(storing)
    assert json.loads(await storing.cli("storage", "verify", "--json"))["damage"] == []


async def test_a_second_backup_copies_only_new_objects_and_drops_old_files(
    storing, back_up, folder
):
    kept, deleted = await storing.create(), await storing.create()
    await save_a_change(storing, deleted)
    await back_up()
    first = {name: path.stat().st_ctime_ns for name, path in files_in(folder / "objects").items()}
    await save_a_change(storing, kept, seed=2)
    await deleted.delete()
    await collect_everything(storing)

    created = await back_up()

    second = files_in(folder / "objects")
    unchanged = {name for name in second if second[name].stat().st_ctime_ns == first.get(name)}
    assert unchanged == first.keys() & second.keys() != set()
    assert created.copied_objects == len(second.keys() - first.keys()) > 0
    assert first.keys() - second.keys()
    assert second.keys() == files_in(storing.objects).keys()
    assert len(list((folder / "state").iterdir())) == 1


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
async def test_an_interrupted_backup_leaves_the_previous_backup(storing, back_up, folder, failure):
    def fail():
        raise failure

    async def interrupted():
        source = Source(storing.settings.database_url, Interrupted(storing.objects, fail), dict)
        await asyncio.to_thread(pytest.raises, failure, create_backup, source, folder)

    await interrupted()
    with pytest.raises(HostError, match="no complete backup"):
        verify_backup(folder)
    good = await back_up()
    await save_a_change(storing, await storing.create())

    await interrupted()

    verified = verify_backup(folder)
    assert (verified.created_at, verified.damage) == (good.created_at, [])


async def test_verify_finds_any_damage_to_any_file(storing, back_up, folder):
    await save_a_change(storing, await storing.create())
    await back_up()
    files = files_in(folder)
    assert len(files) == verify_backup(folder).files + 1 > 5

    for name, path in files.items():
        intact = path.read_bytes()
        flipped = intact[:-9] + bytes([intact[-9] ^ 1]) + intact[-8:]
        for damaged in (None, b"", intact[:-1], intact + b"\n", flipped):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            if path.name == "backup.json":
                with pytest.raises(HostError, match=r"backup\.json is (missing|truncated or alt)"):
                    verify_backup(folder)
            else:
                assert [found.path for found in verify_backup(folder).damage] == [name]
        path.write_bytes(intact)


async def test_the_next_backup_repairs_a_damaged_copy(back_up, folder):
    await back_up()
    (path,) = files_in(folder / "objects").values()
    path.write_bytes(bytes(path.stat().st_size))

    assert (await back_up()).copied_objects == 1
    assert verify_backup(folder).damage == []


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 9)])
async def test_a_damaged_platform_does_not_replace_a_good_backup(storing, back_up, folder, damage):
    good = await back_up()
    await save_a_change(storing, await storing.create())
    query = "SELECT manifest FROM stored_objects WHERE kind = 'snapshot'"
    victim = await storing.database.value(query)
    damage(storing.objects / victim)

    with pytest.raises(HostError, match=f"{victim} is (missing|truncated).*storage verify"):
        await back_up()

    verified = verify_backup(folder)
    assert (verified.created_at, verified.damage) == (good.created_at, [])


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("DROP SCHEMA public CASCADE", "holds no platform"),
        ("INSERT INTO schema_migrations VALUES (9999)", "A newer Fireyard"),
        ("DELETE FROM schema_migrations WHERE version > 8", "release without `fireyard backup`"),
        (
            """WITH old AS (UPDATE organisations SET is_operator = false RETURNING 1)
            INSERT INTO organisations (id, name, is_operator) SELECT 'x', 'x', true FROM old""",
            "a different platform",
        ),
    ],
    ids=["empty", "newer", "older", "other"],
)
async def test_a_wrong_database_does_not_replace_a_good_backup(
    storing, back_up, folder, statement, complaint
):
    await back_up()
    before = {name: path.read_bytes() for name, path in files_in(folder).items()}
    await storing.database.value(statement)

    with pytest.raises(HostError, match=complaint):
        await back_up()

    assert {name: path.read_bytes() for name, path in files_in(folder).items()} == before


async def test_a_master_key_that_changes_during_the_dump_is_read_again(back_up, folder):
    keys = iter([b"old", b"new", b"new", b"new"])

    await back_up(read_files=lambda: {"master-key": next(keys)})

    assert [path.read_bytes() for path in folder.glob("state/*/master-key")] == [b"new"]


async def test_only_the_owner_can_read_a_backup(back_up, folder):
    folder.mkdir(mode=0o755)

    await back_up()

    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.rglob("*"))} == {0}


async def test_a_folder_with_other_files_or_another_user_is_refused(back_up, folder):
    (folder / "objects").mkdir(parents=True)
    (folder / "objects/photo.jpg").write_text("mine")
    with pytest.raises(HostError, match="is not empty, and holds no backup"):
        await back_up()
    assert list(files_in(folder).values()) == [folder / "objects/photo.jpg"]

    shutil.rmtree(folder)
    await back_up()
    with reading(folder), pytest.raises(HostError, match="Another `fireyard backup` command"):
        await back_up()


async def test_a_restore_repeats_later_revocations_and_no_others(storing, back_up, folder):
    client = storing.client
    leaked, innocent = [await client.create_key(name) for name in ("leaked", "innocent")]
    stolen, safe = [
        await client.credentials.create(name, hosts=[f"{name}.example.com"], value="s3cret-value")
        for name in ("stolen", "safe")
    ]
    await back_up()
    await client.revoke_key(leaked.id)
    await client.credentials.revoke(stolen.id)
    revocations = await list_revocations(storing.database)
    load_in_place(storing, folder)

    adjusted = await adjust(storing, revocations)

    assert (adjusted.revoked_keys, adjusted.revoked_credentials) == ([leaked.id], [stolen.id])
    async with storing.http_with(innocent.key) as http, storing.http_with(leaked.key) as thief:
        replies = [await it.get("/v1/sandboxes") for it in (http, thief)]
    assert [reply.status_code for reply in replies] == [200, 401]
    assert [it.id async for it in client.credentials.list()] == [safe.id]
    erased = "SELECT array_agg(id) FROM credentials WHERE sealed IS NULL"
    assert await storing.database.value(erased) == [stolen.id]


async def test_running_sandboxes_are_reported_and_fail_at_their_last_save(storing, back_up):
    saved, unsaved, suspended = [await storing.create() for _ in range(3)]
    host = saved.info.host
    await saved.checkpoint()
    await suspended.suspend()

    created = await back_up()
    adjusted = await adjust(storing)

    assert (created.running_sandboxes, created.unsaved_sandboxes) == (2, 1)
    assert (adjusted.recoverable, adjusted.never_saved) == ([saved.id], [unsaved.id])
    assert adjusted.hosts_to_recover == sorted({host, unsaved.info.host})
    states = [(await box.refresh()).state for box in (saved, unsaved, suspended)]
    assert states == ["failed", "failed", "suspended"]
    losses = await host_losses.list_failed(storing.database, host)
    assert {loss.lost_seconds for loss in losses} == {None}, "the backup cannot know the time"
