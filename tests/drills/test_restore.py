"""runbooks/restore-from-backup.md, pasted into a shell."""

import os
import re
import subprocess
from contextlib import suppress

import pytest

from fireyard import Sandbox, State
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.local.service import stop_all
from harness.bucket import GatedBucket, minio
from harness.platform import SHORT_LIMITS, free_metrics_ports
from harness.prometheus import prometheus
from harness.runbooks import Runbook
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FIND = "1. On one server, find an intact backup"
RESTORE = "2. On one server, restore the backup"
RECOVER = "3. On one server, recover the sandboxes that were running"
CHECK_DUMP = "2. On AWS, check the dump"
LOAD_DUMP = "4. On AWS, load the dump"


@pytest.fixture
def database_url(tmp_path):
    data = DataDir(tmp_path / "database")
    for folder in (data.logs, data.pid_files):
        folder.mkdir(parents=True)
    postgres = Postgres(data)
    postgres.prepare()
    postgres.service().start()
    ask = ["pg_isready", "--quiet", "--dbname", postgres.url]
    eventually(lambda: subprocess.run(ask).returncode == 0)
    yield postgres.url
    stop_all([postgres.stoppable()])
    postgres.release()


def test_suspended_sandboxes_come_back_from_a_dump_and_the_object_store(
    database_url, spare_platform, tmp_path
):
    """The steps for AWS, with `down` and `up` in place of kubectl."""
    platform = spare_platform(
        database_url=database_url, metrics_port=free_metrics_ports(), pools="{}", **SHORT_LIMITS
    )
    platform.up()
    box = platform.create()
    box.run("echo memory >/dev/shm/note; echo disk >note")
    sleeper = box.start("sleep infinity")
    box.suspend()
    variables = {"DATABASE_URL": database_url, "DUMP": str(tmp_path / "backup.dump")}
    dump = ["pg_dump", "--format", "custom", "--file", variables["DUMP"], database_url]
    subprocess.run(dump, check=True)
    decoy = tmp_path / "newer.dump"
    decoy.write_bytes((tmp_path / "backup.dump").read_bytes()[:-300])
    runbook = Runbook("restore-from-backup")

    with prometheus(tmp_path, platform) as watcher:
        subprocess.run(["psql", database_url, "-qc", "DROP SCHEMA public CASCADE"], check=True)
        _, page = watcher.until_firing("DatabaseUnavailable")
        assert "restore-from-backup.md" in Runbook(page).sections["Diagnosis"]

        with pytest.raises(AssertionError, match="end of file"):
            runbook.run(CHECK_DUMP, platform, DUMP=str(decoy))
        runbook.run(CHECK_DUMP, platform, **variables)
        platform.cli("down")
        (platform.data_dir / "volume.btrfs").unlink()  # No host has anything of it either.
        runbook.run(LOAD_DUMP, platform, **variables)
        platform.up()
        runbook.run("Verify", platform)
        watcher.until_clear("DatabaseUnavailable")

    assert box.refresh().state == State.SUSPENDED
    assert box.run("cat /dev/shm/note note").stdout == "memory\ndisk\n"
    assert sleeper.info().exit is None


def first_intact(runbook, platform, folders):
    for folder in folders:
        with suppress(AssertionError):
            runbook.run(FIND, platform, BACKUP=str(folder))
            return folder
    return None


def status_with(platform, key):
    with platform.http(key.key) as http:
        return http.get("/v1/sandboxes").status_code


def test_one_server_returns_to_its_newest_intact_backup(spare_platform, tmp_path):
    platform = spare_platform(pools="{}", **SHORT_LIMITS)
    platform.up()
    runbook, monday, tuesday = Runbook("restore-from-backup"), tmp_path / "mon", tmp_path / "tue"
    box = Sandbox.create(client=platform.new_tenant("acme"))
    leaked, innocent = (platform.client.create_key(name) for name in ("leaked", "innocent"))
    for folder in (monday, tuesday):
        box.run(f"echo {folder.name} >/dev/shm/note")
        box.checkpoint()
        platform.cli("backup", "create", folder)
    (dump,) = tuesday.glob("state/*/database.dump")
    os.truncate(dump, dump.stat().st_size - 3000)
    box.run("echo wed >/dev/shm/note")
    platform.client.revoke_key(leaked.id)

    chosen = first_intact(runbook, platform, [tuesday, monday])
    assert chosen == monday
    with pytest.raises(AssertionError, match=r"Nothing was restored, .*dump is truncated"):
        runbook.run(RESTORE, platform, BACKUP=str(tuesday))
    printed = runbook.run(RESTORE, platform, BACKUP=str(chosen))
    (host,) = re.findall(r"`fireyard fleet recover (\S+)`", printed)
    report = runbook.run([RECOVER, "Verify"], platform, HOST=host)

    assert re.search(rf"acme/default\n +{box.id} +recovered .* Lost the work after ", report)
    assert box.run("cat /dev/shm/note").stdout == "mon\n"
    assert f"API keys that stay revoked: {leaked.id}\n" in printed
    assert [status_with(platform, key) for key in (leaked, innocent)] == [401, 200]

    (replaced,) = re.findall(r"The replaced platform is in (\S+)\.", printed)
    runbook.run("Roll back", platform, REPLACED=replaced)
    (platform.data_dir / "volume.btrfs.~1~").unlink()
    assert box.run("cat /dev/shm/note").stdout == "wed\n"


@pytest.fixture
def bucket(tmp_path):
    with minio(tmp_path) as port, (bucket := GatedBucket(port)).running():
        yield bucket


def test_an_external_database_and_bucket_are_copied_and_never_written(
    database_url, bucket, spare_platform, tmp_path
):
    external = {"database_url": database_url, "object_store": f"s3://{bucket.name}"}
    platform, backup = spare_platform(pools="{}", **external, **SHORT_LIMITS), tmp_path / "backup"
    platform.env = {k: v for k, v in platform.env.items() if not k.startswith("AWS_")} | bucket.env
    platform.up()
    box, leaked = platform.create(), platform.client.create_key("leaked")
    box.run("echo memory >/dev/shm/note")
    box.suspend()
    platform.cli("backup", "create", backup)
    platform.client.revoke_key(leaked.id)
    platform.cli("down")
    objects = bucket.list()
    del platform.env["FIREYARD_DATABASE_URL"], platform.env["FIREYARD_OBJECT_STORE"]

    printed = Runbook("restore-from-backup").run([FIND, RESTORE], platform, BACKUP=str(backup))

    assert "FIREYARD_DATABASE_URL FIREYARD_OBJECT_STORE" in printed
    assert box.run("cat /dev/shm/note").stdout == "memory\n"
    assert status_with(platform, leaked) == 401
    box.checkpoint()
    states = subprocess.check_output(["psql", database_url, "-AtXc", "SELECT state FROM sandboxes"])
    assert (states, bucket.list()) == (b"suspended\n", objects)
