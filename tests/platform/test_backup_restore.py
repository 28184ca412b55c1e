"""`fireyard backup` on real VMs. tests/drills/test_restore.py restores in place of a platform."""

import json
import shutil

import pytest

from fireyard import Client, Sandbox, State
from harness.platform import SHORT_LIMITS, free_port
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# The secret exists only in the process's memory.
ANSWER = "s=$(cat secret); rm secret; while sleep 0.2; do [ -e ask ] && echo $s >answer; done"


def status_with(platform, key):
    with platform.http(key.key) as http:
        return http.get("/v1/sandboxes").status_code


def start_answering(platform, secret):
    box = platform.create()
    box.run(f"echo {secret} >secret; head -c 3000000 /dev/urandom >data")
    box.start(ANSWER)
    eventually(lambda: "secret" not in box.run("ls").stdout)
    return box, box.run("sha256sum data").stdout


def ask(box):
    script = "touch ask; until [ -s answer ]; do sleep 0.2; done; cat answer; sha256sum data"
    return box.run(script, timeout=60).stdout


def test_a_deleted_platform_is_restored_into_an_empty_folder(spare_platform, tmp_path):
    settings = {"pools": "{}", "listen": f"127.0.0.1:{free_port()}", **SHORT_LIMITS}
    original, backup = spare_platform("original", **settings), tmp_path / "backup"
    original.up()
    suspended, suspended_sum = start_answering(original, "first")
    suspended.suspend()
    first = json.loads(original.cli("backup", "create", backup, "--json").stdout)
    running, running_sum = start_answering(original, "second")
    running.checkpoint()
    kept, revoked = (original.client.create_key(name) for name in ("kept", "revoked"))
    original.client.revoke_key(revoked.id)
    second = json.loads(original.cli("backup", "create", backup, "--json").stdout)
    assert 0 < second["copied_objects"] <= second["objects"] - first["objects"]
    assert running.run("echo still running").stdout == "still running\n"
    ca = (original.data_dir / "tls/generated/ca.crt").read_text()
    original.cli("down", "--discard")
    shutil.rmtree(original.data_dir)

    restored = spare_platform("elsewhere")
    assert "all intact" in restored.cli("backup", "verify", backup).stdout
    done = restored.cli("backup", "restore", backup)
    shutil.rmtree(backup)
    restored.up()
    restored.cli("fleet", "recover", running.info.host)

    assert "may work again" in done.stderr, "later revocations went with the original"
    assert f"`fireyard fleet recover {running.info.host}`" in done.stdout
    client = Client(restored.url, original.api_key)
    suspended, running = (Sandbox.connect(box.id, client=client) for box in (suspended, running))
    assert suspended.info.state == State.SUSPENDED
    assert ask(suspended) == f"first\n{suspended_sum}"
    assert ask(running) == f"second\n{running_sum}"
    assert [status_with(restored, key) for key in (kept, revoked)] == [200, 401]
    assert (restored.data_dir / "tls/generated/ca.crt").read_text() == ca
    assert settings["listen"] in restored.cli("config", "show").stdout
    restored.cli("storage", "verify")


def test_a_lost_database_is_restored_under_the_sandboxes_latest_state(spare_platform, tmp_path):
    platform, backup = spare_platform(pools="{}", **SHORT_LIMITS), tmp_path / "backup"
    platform.up()
    box = platform.create()
    platform.cli("backup", "create", backup)
    box.run("echo later >/dev/shm/note")

    def complaint(*words):
        done = platform.cli("backup", *words, check=False)
        assert done.returncode == 1
        return done.stderr

    assert "Run `fireyard down` first" in complaint("restore", backup, "--yes")
    platform.cli("down")
    platform.cli("backup", "create", backup)
    assert platform.processes() == []
    assert "add --yes" in complaint("restore", backup)
    shutil.rmtree(platform.data_dir / "postgres")
    assert "is missing" in complaint("create", backup)

    platform.cli("backup", "restore", backup, "--yes", "--keep-data-disk")
    platform.up()

    assert box.run("cat /dev/shm/note").stdout == "later\n"
