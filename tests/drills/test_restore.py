"""runbooks/restore-from-backup.md, pasted into a shell."""

import subprocess

import pytest

from fireyard import State
from fireyard.local.layout import DataDir
from fireyard.local.postgres import Postgres
from fireyard.local.service import stop_all
from harness.platform import SHORT_LIMITS, free_metrics_ports
from harness.prometheus import prometheus
from harness.runbooks import Runbook
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

STOP = ["2. Check the dump", "3. Stop the control plane"]
LOAD = "5. Load the dump"
START = ["7. Start the control plane", "Verify"]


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
    runbook = Runbook("restore-from-backup")

    with prometheus(tmp_path, platform) as watcher:
        subprocess.run(["psql", database_url, "-qc", "DROP SCHEMA public CASCADE"], check=True)
        _, page = watcher.until_firing("DatabaseUnavailable")
        assert "restore-from-backup.md" in Runbook(page).sections["Diagnosis"]

        runbook.run(STOP, platform, **variables)
        (platform.data_dir / "volume.btrfs").unlink()  # No host has anything of it either.
        runbook.run([LOAD, *START], platform, **variables)
        watcher.until_clear("DatabaseUnavailable")

    assert box.refresh().state == State.SUSPENDED
    assert box.run("cat /dev/shm/note note").stdout == "memory\ndisk\n"
    assert sleeper.info().exit is None


def test_the_built_in_database_is_backed_up_and_restored(spare_platform, tmp_path):
    platform = spare_platform(pools="{}", **SHORT_LIMITS)
    platform.up()
    box = platform.create()
    box.run("echo memory >/dev/shm/note")
    box.suspend()
    runbook, dump, truncated = Runbook("restore-from-backup"), tmp_path / "a", tmp_path / "b"
    runbook.run("Make a backup on one machine", platform, DUMP=str(dump))
    truncated.write_bytes(dump.read_bytes()[:-300])
    platform.sql("DROP SCHEMA public CASCADE")

    with pytest.raises(AssertionError, match="end of file"):
        runbook.run("2. Check the dump", platform, DUMP=str(truncated))
    load = ["4. Start the built-in PostgreSQL", LOAD, "6. Stop the built-in PostgreSQL"]
    runbook.run([*STOP, *load, *START], platform, DUMP=str(dump))

    assert box.run("cat /dev/shm/note").stdout == "memory\n"
