"""What the released commit stored is used with the current code."""

import json
import os
import secrets
import subprocess
import sys

import pytest

from fireyard import Sandbox, State
from fireyard.system.files import discard_folder, is_partial, remove_tree
from harness.release import extract_release
from harness.sealed_platform import sealed_platform
from harness.trees import make_odd_tree, survey_of

CURL = "curl -sS https://allowed.test/"

BUILD_IMAGES = """
from fireyard.images.bundle import guest_bundle
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.template import base_template

cache = BuildCache(default_cache_dir())
guest_bundle(cache), base_template(cache)
"""

# This runs with the release's own SDK.
STORE = """
import json, sys
from fireyard import Client, Sandbox

client = Client()
client.credentials.create("token", hosts=["allowed.test"], value=sys.argv[1])
client.templates.build("app", parent="base", steps=[{"run": "echo built >/mark"}])
client.volumes.create("data", size_mib=64)
with Sandbox.create(volumes=[{"name": "data", "path": "/data"}]) as writer:
    volume_hash = writer.run("head -c 3M /dev/urandom | tee /data/file | sha256sum").stdout

box = Sandbox.create(template="app", network={"allow": ["allowed.test"]})
box.run("echo checkpointed | tee note >/dev/shm/note")
box.checkpoint("before")
box.run("echo suspended | tee note >/dev/shm/note")
reader = box.start("cat", stdin=True)
box.suspend()

running = Sandbox.create()
running.run("echo running >/dev/shm/note")
print(json.dumps(
    {"suspended": box.id, "reader": reader.id, "running": running.id, "volume_hash": volume_hash}
))
"""


@pytest.fixture
def release_path(tmp_path):
    """The PYTHONPATH of the release, whose images are built."""
    extract_release(tmp_path / "release", "platform")
    path = str(tmp_path / "release/platform")
    python(BUILD_IMAGES, env=os.environ | {"PYTHONPATH": path})
    return path


def python(script, *arguments, env):
    command = [sys.executable, "-P", "-c", script, *arguments]
    return subprocess.check_output(command, env=env, text=True)


def copy_a_tree_in_and_out(box, folder):
    make_odd_tree(folder / "in", depth=3)

    box.files.upload(folder / "in", "/tmp/tree")
    box.files.download("/tmp/tree", folder / "out")

    assert box.run("/tmp/tree/run.sh").stdout == "ran\n"
    assert survey_of(folder / "out/data") == survey_of(folder / "in/data")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_everything_that_the_release_stored_works_after_an_upgrade(
    release_path, tmp_path, monkeypatch
):
    value = f"sk-{secrets.token_hex(16)}"
    monkeypatch.setenv("PYTHONPATH", release_path, prepend=os.pathsep)
    with sealed_platform(tmp_path, pools="{}") as (platform, internet, _):
        monkeypatch.undo()
        assert not (platform.data_dir / "settings.json").exists(), "the current code is running"
        stored = json.loads(python(STORE, value, env=platform.env))
        platform.cli("down")

        platform.env["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
        platform.up()
        assert (platform.data_dir / "settings.json").exists(), "the release is still running"
        platform.forget_local_snapshots()
        for cached in ("volumes/*/*", "templates/*/"):
            for folder in platform.data_dir.glob(f"volume/*/{cached}"):
                if not (folder / "manifest").exists() and not is_partial(folder):
                    remove_tree(discard_folder(folder))

        def notes(box):
            return box.run("cat /mark note /dev/shm/note").stdout.split()

        def sends_the_credential(box):
            internet.forget()
            box.run(CURL)
            sent = [request.headers.get("authorization") for request in internet.web.requests]
            return sent == [f"Bearer {value}"]

        def assert_is_stored_in_packs(box):
            assert platform.packs_of(platform.last_save_of(box))
            platform.forget_local_snapshots()

        check = platform.client.verify_storage()
        assert (check.damage, check.objects > 20) == ([], True)
        with Sandbox.connect(stored["running"], client=platform.client) as running:
            assert running.info.checkpoint_every == 300
            running.suspend()
            assert_is_stored_in_packs(running)
            assert running.run("cat /dev/shm/note").stdout == "running\n"

        # The suspended sandbox has the release's guest agent in its memory.
        with Sandbox.connect(stored["suspended"], client=platform.client) as box:
            assert box.info.state == State.SUSPENDED
            assert notes(box) == ["built", "suspended", "suspended"]
            assert sends_the_credential(box)
            copy_a_tree_in_and_out(box, tmp_path / "trees")
            with box.fork()[0] as fork:
                assert notes(fork) == ["built", "suspended", "suspended"]
                assert fork.run("uname -n").stdout == f"{fork.id}\n"

            box.run("echo again | tee note >/dev/shm/note")
            box.suspend()
            assert_is_stored_in_packs(box)
            assert notes(box) == ["built", "again", "again"]
            reader = box.command(stored["reader"])
            reader.write("still reading")
            reader.close_stdin()
            assert reader.wait().stdout == "still reading"

            box.rollback("before")
            assert notes(box) == ["built", "checkpointed", "checkpointed"]

        with platform.create(checkpoint="before") as clone:
            assert notes(clone) == ["built", "checkpointed", "checkpointed"]

        volumes = [{"name": "data", "path": "/data"}]
        network = {"allow": ["allowed.test"]}
        with platform.create(template="app", volumes=volumes, network=network) as new:
            assert new.run("cat /mark").stdout == "built\n"
            assert new.run("sha256sum </data/file").stdout == stored["volume_hash"]
            assert sends_the_credential(new)
            new.run("echo added >/data/other")
        with platform.create(volumes=volumes) as later:
            found = later.run("sha256sum </data/file; cat /data/other").stdout
            assert found == stored["volume_hash"] + "added\n"
        assert platform.packs_of(platform.sql("SELECT version FROM volumes"))

        release_cli = platform.cli("run", "echo compatible", env={"PYTHONPATH": release_path})
        assert release_cli.stdout == "compatible\n"
