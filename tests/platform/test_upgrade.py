import shutil

import pytest

from harness.platform import REPOSITORY


@pytest.mark.slow
def test_a_new_release_resumes_a_sandbox_whose_agent_is_older(spare_platform, tmp_path):
    shutil.copytree(REPOSITORY / "platform/fireyard", tmp_path / "old/fireyard")
    table = tmp_path / "old/fireyard/guest/dispatch.py"
    table.write_text(table.read_text().replace('"machine.freeze"', '"an.older.name"'))
    platform = spare_platform()
    platform.env["PYTHONPATH"] = str(tmp_path / "old")
    platform.up()
    suspended, paused = platform.create(), platform.create()
    for box in (suspended, paused):
        box.run("echo kept >/dev/shm/note")
    suspended.suspend()
    paused.pause()
    platform.cli("down")

    del platform.env["PYTHONPATH"]
    platform.up()

    assert paused.refresh().state == "paused"
    is_old = "grep -rl an.older.name /.fireyard/lib/*/fireyard_agent --include '*.py' | wc -l"
    assert platform.create().run(is_old).stdout == "0\n"
    for box in (suspended, paused):
        for _ in range(2):
            assert box.run(f"cat /dev/shm/note; {is_old}").stdout == "kept\n1\n"
            box.suspend()
            platform.forget_local_snapshots()
