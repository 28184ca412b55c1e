import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from fireyard import (
    ConflictError,
    FireyardError,
    InvalidRequestError,
    NotFoundError,
    Sandbox,
    UnavailableError,
)
from fireyard.client import Client
from fireyard.system.mounts import mounts
from harness.waiting import eventually


@pytest.fixture
def volumes(platform):
    return platform.client.volumes


@pytest.fixture
def name(volumes):
    return volumes.create(f"data-{secrets.token_hex(4)}", size_mib=64).name


@pytest.fixture
def mount(platform):
    def create(name, **options):
        return platform.create(volumes=[{"name": name, "path": "/data", **options}])

    return create


@pytest.fixture
def saved(volumes, mount):
    """What a volume's file held when it was last saved, read through a clone."""

    def read(name):
        with mount(volumes.clone(name, f"clone-{secrets.token_hex(4)}").name) as box:
            return box.run("cat /data/file").stdout

    return read


def test_a_volume_outlives_its_sandbox_and_works_on_another_host(platform, volumes, name, mount):
    with mount(name) as writer:
        assert writer.run("ls -A /data").stdout == ""
        written = writer.run("head -c 5M /dev/urandom | tee /data/file | sha256sum").stdout
        assert volumes.get(name).writer == writer.id
        on_the_host = {m.path for m in mounts() if m.path.is_relative_to(platform.data_dir)}
        assert on_the_host == {platform.data_dir / "volume"}

    assert 5 << 20 < volumes.get(name).stored_bytes < 6 << 20
    with platform.full(writer.info.host), mount(name, read_only=True) as reader:
        assert reader.info.host != writer.info.host
        assert reader.run("sha256sum </data/file").stdout == written


@pytest.mark.slow
def test_there_is_one_writer_or_many_readers(platform, volumes, name, mount):
    def try_to_write(_):
        with suppress(ConflictError):
            return mount(name)

    with ThreadPoolExecutor(4) as pool:
        (writer,) = filter(None, pool.map(try_to_write, range(4)))
    with writer:
        writer.run("echo original >/data/file")
        with pytest.raises(ConflictError, match=f"{writer.id} has volume {name} for writing"):
            mount(name, read_only=True)
        with pytest.raises(ConflictError, match=writer.id):
            volumes.delete(name)

    with mount(name, read_only=True) as one, mount(name, read_only=True) as other:
        assert "Read-only" in one.run("touch /data/new").stderr
        forced = one.run("mount -o remount,rw /data && echo forced >/data/file", user="root")
        assert forced.exit_code == 0
        one.suspend()
        assert sorted(volumes.get(name).readers) == sorted([one.id, other.id])
        with pytest.raises(ConflictError, match="for reading") as refusal:
            mount(name)
        assert (refusal.value.status, refusal.value.code) == (409, "volume_in_use")
    with mount(name) as later:
        assert later.files.read("/data/file") == b"original\n"


@pytest.mark.slow
def test_it_is_durable_on_request_and_at_suspend(platform, volumes, name, mount, saved):
    with mount(name) as box:
        box.run("echo asked >/data/file")
        volumes.save(name)
        box.run("echo suspended >/data/file")
        assert saved(name) == "asked\n"

        host = box.info.host
        box.suspend()
        assert saved(name) == "suspended\n"

        with platform.full(host):
            assert (
                box.run("echo resumed >>/data/file; cat /data/file").stdout
                == "suspended\nresumed\n"
            )
        assert box.refresh().host != host
    assert saved(name) == "suspended\nresumed\n"


def test_a_fork_gets_a_copy_and_a_rollback_takes_the_volume_back(platform, name, mount, saved):
    with mount(name) as parent:
        parent.run("echo early >/data/file")
        checkpoint = parent.checkpoint()
        parent.run("echo late >/data/file")
        (child,) = parent.fork()
        with child, platform.create(checkpoint=checkpoint.id) as restored:
            assert [box.info.volumes[0].is_copy for box in (parent, child, restored)] == [0, 1, 1]
            assert child.run("cat /data/file; echo child >/data/file").stdout == "late\n"
            assert restored.files.read("/data/file") == b"early\n"
            child.suspend()
            platform.forget_local_snapshots()
            assert child.files.read("/data/file") == b"child\n"
            with pytest.raises(InvalidRequestError, match="is from another sandbox"):
                child.rollback(checkpoint.id)
        parent.suspend()
        assert saved(name) == "late\n"

        parent.rollback(checkpoint.id)

        assert parent.files.read("/data/file") == b"early\n"
        assert saved(name) == "early\n"


@pytest.mark.slow
def test_the_cli_and_what_it_refuses(platform, volumes):
    platform.cli("volume", "create", "notes", "--size-mib", 32)
    platform.cli("volume", "create", "large", "--size-mib", 20_000)
    mounts = ("-v", "notes:/home/user/my notes", "-v", "large:/large")
    size = platform.cli("run", *mounts, "cd my*; echo hi >a; df -m --output=size /large").stdout
    platform.cli("volume", "clone", "notes", "copy")
    platform.cli("volume", "delete", "notes")

    assert 19_000 < int(size.split()[1]) <= 20_000
    assert platform.cli("run", "-v", "copy:/in:ro", "cat /in/a").stdout == "hi\n"
    assert json.loads(platform.cli("volume", "show", "copy", "--json").stdout)["size_mib"] == 32
    for option, cause in [
        ("notes:/a", "no volume 'notes'"),
        ("copy:a", "absolute"),
        ("copy:/proc/x", "itself needs /proc/x"),
        ("copy", "NAME:PATH"),
    ]:
        assert cause in platform.cli("run", "-v", option, "true", check=False).stderr
    with pytest.raises(ConflictError, match="already has"):
        volumes.create("copy")
    with pytest.raises(NotFoundError):
        platform.new_tenant("stranger").volumes.get(volumes.get("copy").id)


@pytest.mark.slow
def test_a_delete_says_so_while_the_volume_is_not_saved(platform, volumes, name, mount, saved):
    box = mount(name)
    box.run("echo precious >/data/file")
    impatient = Sandbox.connect(
        box.id, client=Client(platform.url, platform.api_key, retry_seconds=0)
    )

    with platform.unwritable(platform.data_dir / "objects/packs/v2"):
        with pytest.raises(UnavailableError, match="volumes are not saved yet"):
            impatient.delete()
        with pytest.raises(ConflictError):
            mount(name)
        platform.kill(box.info.host)

    eventually(lambda: volumes.get(name).writer is None)
    assert saved(name) == "precious\n"
    assert platform.traces_of(box.id) == []


@pytest.mark.slow
def test_a_volume_is_not_put_over_a_folder_that_the_start_command_uses(platform, volumes, name):
    steps = [{"workdir": "/data"}]
    platform.client.templates.build("busy", parent="base", steps=steps, start="exec sleep 9999")

    with pytest.raises(ConflictError, match="sleep, which the template started, is using /data"):
        platform.create(template="busy", volumes=[{"name": name, "path": "/data"}])

    assert volumes.get(name).writer is None
    for failed in platform.client.list_sandboxes(states=["failed"]):
        platform.delete(failed.id)


@pytest.mark.slow
def test_what_a_crashed_guest_had_synced_is_kept(platform, volumes, name, mount, saved):
    with mount(name) as box:
        box.run("echo early >/data/file")
        volumes.save(name)
        box.run("echo synced >/data/file; sync")
        with pytest.raises(FireyardError):
            box.run("echo c >/proc/sysrq-trigger", user="root")
        eventually(lambda: saved(name) == "synced\n")

        box.resume(recover=True)

        assert saved(name) == box.run("cat /data/file").stdout == "early\n"


@pytest.mark.slow
def test_a_volume_follows_a_move_a_boot_from_disk_and_a_restart(platform, name, mount, saved):
    with mount(name) as box:
        source = box.info.host
        box.run("echo moved >/data/file")
        platform.client.fleet.drain(source)
        eventually(lambda: box.refresh().host != source)
        platform.client.fleet.uncordon(source)
        box.run("echo booted >>/data/file")
        box.suspend()
        box.resume(from_disk=True)
        box.run("echo parked >>/data/file")
        platform.cli("down")
        platform.up()
        box.run("echo last >>/data/file")

    assert saved(name).split() == ["moved", "booted", "parked", "last"]


@pytest.mark.slow
def test_versions_are_stored_only_if_changed_and_removed_when_unused(platform):
    client = platform.new_tenant("frugal")
    folder = platform.data_dir / "objects"
    client.volumes.create("data", size_mib=64)

    def version():
        query = "SELECT manifest FROM volumes JOIN stored_objects AS it ON it.id = version"
        return platform.sql(f"{query} WHERE name = 'data'")

    with Sandbox.create(client=client, volumes=[{"name": "data", "path": "/data"}]) as box:
        box.run("echo one >/data/file; sync")
        client.volumes.save("data")
        first = version()
        client.volumes.save("data")
        assert version() == first
        box.run("echo two >/data/file")
    last = version()

    eventually(lambda: not (folder / first).exists())
    assert (folder / last).exists()
    client.volumes.delete("data")
    assert client.get_organisation("frugal").used_stored_bytes == 0
    eventually(lambda: not (folder / last).exists())
