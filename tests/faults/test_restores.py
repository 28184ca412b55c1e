"""Sandboxes come back with their files, whatever became of their VM, host or stored objects."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from fireyard import FireyardError, State
from fireyard.model import limits
from fireyard.system.files import discard_folder, remove_tree
from harness.waiting import eventually


@pytest.fixture
def writer(platform):
    """A sandbox with a volume at /data."""
    platform.client.volumes.create("data", size_mib=64)
    with ExitStack() as stack:
        stack.callback(platform.client.volumes.delete, "data")
        yield stack.enter_context(platform.create(volumes=[{"name": "data", "path": "/data"}]))


def crash(platform, box, with_reboot):
    with ExitStack() as stack:
        if with_reboot:
            stack.enter_context(platform.without(box.info.host))
            (file,) = platform.data_dir.glob(f"volume/*/vms/*/{box.id}/record.json")
            file.write_text(json.dumps(json.loads(file.read_text()) | {"host_boot": "earlier"}))
        platform.vmm_of(box.id).kill()
    eventually(lambda: box.refresh().state == State.FAILED)


def forget_fetched(platform):
    for kind in ("snapshots", "volumes"):
        for folder in platform.data_dir.glob(f"volume/*/{kind}/*/" + "?" * 20):
            remove_tree(discard_folder(folder))


@pytest.mark.slow
def test_after_a_reboot_a_sandbox_that_was_never_saved_boots_from_its_disk(platform, writer):
    home = writer.info.host
    writer.run("echo root >note; echo volume >/data/note; sync")
    crash(platform, writer, with_reboot=True)
    assert "host restarted" in writer.info.reason
    refused = platform.cli("sandbox", "exec", writer.id, "true", check=False)
    assert f"fireyard sandbox resume {writer.id} --from-disk" in refused.stderr

    with platform.full(home):
        assert platform.cli("sandbox", "resume", writer.id, "--from-disk").stdout == "running\n"

    assert writer.refresh().host != home
    assert writer.run("cat note /data/note; uname -n").stdout == f"root\nvolume\n{writer.id}\n"


@pytest.mark.slow
def test_the_memory_that_a_boot_from_disk_fills_counts_against_the_quota(platform, box):
    box.run("echo kept >note; sync")
    crash(platform, box, with_reboot=False)
    box.resume(from_disk=True)
    box.run("echo new >/dev/shm/note")

    box.suspend()

    charged = platform.sql(
        f"SELECT bytes FROM stored_objects WHERE id = '{platform.last_save_of(box)}'"
    )
    forget_fetched(platform)
    assert box.run("cat note /dev/shm/note").stdout == "kept\nnew\n"
    assert int(charged) > 15 * limits.MIB


@pytest.mark.slow
def test_volume_data_that_a_rollback_or_recovery_removes_is_in_a_backup(platform, writer):
    def newest_backup():
        name = max(platform.client.volumes.list(), key=lambda volume: volume.created_at).name
        with platform.create(volumes=[{"name": name, "path": "/old"}]) as reader:
            note = reader.run("cat /old/note").stdout
        platform.client.volumes.delete(name)
        return note

    writer.run("echo early >/data/note")
    writer.checkpoint("early")
    writer.run("echo unsynced >/data/note")
    writer.rollback("early")
    assert (writer.run("cat /data/note").stdout, newest_backup()) == ("early\n", "unsynced\n")

    writer.run("echo synced >/data/note; sync")
    crash(platform, writer, with_reboot=True)
    writer.resume(recover=True)
    assert (writer.run("cat /data/note").stdout, newest_backup()) == ("early\n", "synced\n")


@pytest.mark.slow
def test_a_suspend_repairs_every_object_that_it_depends_on(platform, bucket, writer):
    home = writer.info.host
    writer.run("echo memory >/dev/shm/note; echo volume >/data/note")
    platform.client.volumes.save("data")
    version = platform.sql("SELECT version FROM volumes")
    needed = platform.packs_of(platform.last_save_of(writer)) | platform.packs_of(version)
    # Other tests need the template and the anchor. The collector deletes the other damaged packs.
    lasting = platform.sql(
        """SELECT id FROM stored_objects WHERE kind = 'disk'
        UNION SELECT snapshot_id FROM checkpoints WHERE name = 'anchor'"""
    )
    good = {key: bucket.read(key) for it in lasting.split() for key in platform.packs_of(it)}
    for key in needed:
        content = bytearray(bucket.read(key))
        content[len(content) // 2] ^= 1
        bucket.write(key, bytes(content))

    writer.suspend()

    forget_fetched(platform)
    with platform.full(home):
        assert writer.run("cat /dev/shm/note /data/note").stdout == "memory\nvolume\n"
    for key, content in good.items():
        bucket.write(key, content)
    eventually(lambda: platform.client.verify_storage().damage == [])


@pytest.mark.slow
def test_the_boots_of_deleted_sandboxes_are_dropped(platform):
    def creating():
        return list(platform.client.list_sandboxes(states=["creating"]))

    def bases():
        return set(platform.data_dir.glob("volume/*/base-snapshots/*/" + "?" * 20))

    before = bases()
    with ThreadPoolExecutor() as threads:
        creates = [threads.submit(platform.create, memory_mib=258 + 2 * n) for n in range(4)]
        eventually(lambda: len(creating()) == 4 and platform.traces_of("base-*"))
        for sandbox in creating():
            platform.delete(sandbox.id)

    assert all(isinstance(create.exception(), FireyardError) for create in creates)
    assert platform.traces_of("base-*") == []
    assert len(bases() - before) < 2  # The first boot may have finished before its delete.
