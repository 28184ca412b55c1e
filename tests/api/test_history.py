"""Steps in real VMs. tests/control/test_history.py checks their numbering and their statuses."""

import subprocess

import pytest

from fireyard import ConflictError, Sandbox, TooLargeError
from harness.waiting import eventually

HOME = "/home/user"
COUNTER = "n=0; while read -r _ <ask; do n=$((n + 1)); echo $n >answer; done"
ASK = "echo >ask; cat answer"


@pytest.fixture
def box(platform):
    with platform.create(history=True, env={"TOKEN": "hunter2-hunter2"}) as sandbox:
        yield sandbox


def changes(box, start, end, **options):
    found = box.history.diff(start, end, **options)
    return {it.path.removeprefix(f"{HOME}/"): (it.change, it.note) for it in found}


def test_a_step_has_its_files_and_processes_even_after_a_delete(platform, box):
    box.run(f"mkfifo ask answer; ({COUNTER}) >/dev/null 2>&1 & echo one >note")
    box.files.write("uploaded", "between")
    box.run(f"{ASK}; {ASK}; echo two >note")
    box.run("pkill bash; rm note")
    box.delete()
    eventually(lambda: all(step.is_stored for step in box.history.list()))
    platform.forget_local_snapshots()
    deleted = Sandbox.connect(box.id, client=platform.client, allow_deleted=True)

    seen = []
    for step in (1, 2):
        with deleted.fork(step=step)[0] as fork:
            seen.append(fork.run(f"cat note uploaded; {ASK}; echo $TOKEN").stdout.split())

    assert seen == [["one", "1", "hunter2-hunter2"], ["two", "between3", "hunter2-hunter2"]]


def test_a_step_shows_its_output_and_egress_and_nobody_has_to_read_its_command(platform, box):
    box.run("curl -s http://example.test; echo $TOKEN $OWN >&2", env={"OWN": "own-secret"})
    box.run("curl -s http://example.test")
    box.start("echo first; seq 500000; echo last; exit 3")
    ended = f"SELECT count(*) FROM steps WHERE sandbox_id = '{box.id}' AND status = 'stored'"
    eventually(lambda: platform.sql(ended) == "4")
    box.files.download("/etc/ssl/private", platform.data_dir / "copied", user="root")

    _, first, second, third = box.history.list()

    assert first.output.endswith("[$TOKEN] [$OWN]\n")
    for step in (first, second):
        assert [(it.host, it.count) for it in step.egress if it.method] == [("example.test", 1)]
    assert (third.exit_code, third.egress) == (3, [])
    assert third.output.startswith("first\n1\n")
    assert third.output.endswith("500000\nlast\n")
    assert len(list(box.command_log())) == 3


def test_a_diff_lists_what_changed_whatever_the_guest_pretends(box, tmp_path):
    box.run(
        "mkdir -p old/deep kept; echo x >old/deep/file; touch touched moded swap kept/a;"
        "printf 'one\\ntwo\\n' >text; echo aaaa >forged; head -c 4096 /dev/zero | tr '\\0' a >raw;"
        "ln -s text link; echo same >rewritten"
    )
    overwrite_block = (
        "import fcntl, os, struct;"
        "block, = struct.unpack('i', fcntl.ioctl(os.open('raw', 0), 1, bytes(4)));"  # FIBMAP
        "os.pwrite(os.open('/dev/vda', os.O_WRONLY | os.O_SYNC), b'b', block * 4096)"
    )
    result = box.run(
        "rm -r old swap; mkdir swap empty; touch touched; chmod 600 moded; ln -sf /etc link;"
        "printf 'one\\n2' >text; printf '\\0' >$'bin\\xff\\nary'; echo same >new; mv new rewritten;"
        "touch -r forged /dev/shm/time; echo bbbb >forged; touch -r /dev/shm/time forged;"
        f'python3 -c "{overwrite_block}"; mount -n --bind /mnt kept; echo hidden >kept/b',
        user="root",
        cwd=HOME,
    )
    assert result.stderr == ""

    found = list(box.history.diff(1, 2, patch=True))

    assert {it.path.removeprefix(f"{HOME}/"): (it.change, it.note) for it in found} == {
        "bin\\xff\nary": ("added", "binary"),
        "empty": ("added", "directory"),
        "forged": ("modified", None),
        "link": ("modified", "was a link to text, is a link to /etc"),
        "moded": ("modified", "mode 644 to 600"),
        "old/deep/file": ("removed", None),
        "raw": ("modified", None),
        "rewritten": ("modified", "owner 1000:1000 to 0:0"),
        "swap": ("modified", "was a file, is a directory"),
        "text": ("modified", None),
        "/mnt/b": ("added", None),
    }
    (tmp_path / "text").write_text("one\ntwo\n")
    (patch,) = [it.patch for it in found if it.path.endswith("/text")]
    subprocess.run(["git", "apply", "-p3"], input=patch.encode(), cwd=tmp_path, check=True)
    assert (tmp_path / "text").read_text() == "one\n2"
    assert changes(box, 2, 1, path=f"{HOME}/old/") == {"old/deep/file": ("added", None)}


def test_bisect_finds_the_step_and_changes_nothing(platform):
    box_id = platform.cli("sandbox", "create", "--history", "--network", "internet").stdout.strip()
    with Sandbox.connect(box_id, client=platform.client) as box:
        for command in ("touch a", "touch broken", "touch b"):
            box.run(command)
        check = "touch checked; curl -s example.test | grep -q 'mode .none' && ! test -e broken"

        found = platform.cli("sandbox", "bisect", box.id, "--", check)

        assert found.stdout.startswith("Step 2 is the first at which the check fails: touch broken")
        assert box.run("ls").stdout.split() == ["a", "b", "broken"]
        assert [it for it in platform.client.list_sandboxes() if it.parent == box.id] == []
        box.rollback(step=1)
        assert box.run("ls").stdout.split() == ["a"]


@pytest.mark.slow
def test_a_diff_covers_volumes_and_a_grown_disk_and_is_paged(platform):
    platform.client.volumes.create("stepped", size_mib=64)
    with platform.create(history=True, volumes=[{"name": "stepped", "path": "/data"}]) as box:
        box.update(disk_mib=200_000)
        box.run(
            "echo 1 >/data/a; for n in $(seq 40); do mkdir /d$n; echo 1 >/d$n/f; done", user="root"
        )
        box.run("cd /data; echo 2 >a; seq 2500 | xargs touch; echo 2 | tee /d*/f", user="root")

        found = changes(box, 1, 2)

        assert sum(change == "added" for change, _ in found.values()) == 2500
        assert sum(change == "modified" for change, _ in found.values()) == 41
        box.rollback(step=1)
        assert box.run("ls /data; cat /data/a").stdout.split() == ["a", "1"]


@pytest.mark.slow
def test_a_diff_of_a_corrupt_filesystem_fails_cleanly(platform, box):
    # The freeze empties the journal, which would otherwise repair the directory.
    box.run("mkdir folder; touch folder/file; sudo sh -c 'fsfreeze -f /; fsfreeze -u /'")
    corrupt = (
        "import fcntl, os, struct; ask = struct.pack('QQIIII', 0, 4096, 1, 0, 1, 0) + bytes(56);"
        "extents = fcntl.ioctl(os.open('folder', 0), 0xC020660B, ask);"  # FIEMAP
        "offset, = struct.unpack_from('Q', extents, 40);"
        "os.pwrite(os.open('/dev/vda', os.O_WRONLY), os.urandom(1024), offset)"
    )
    assert box.run(["python3", "-c", corrupt], user="root", cwd=HOME).stderr == ""

    with pytest.raises(ConflictError, match="could not be compared") as raised:
        list(box.history.diff(1, 2))

    assert raised.value.code == "diff_failed"
    assert changes(box, 0, 1, path=HOME) == {"folder/file": ("added", None)}
    assert platform.cgroups("/base-*") == []


@pytest.mark.slow
def test_a_diff_of_too_many_files_is_refused(box):
    links = "import os\nfor n in range(100_001): os.link(f'f{n % 2}', f'many/{n}')"
    box.run(f'touch f0 f1; mkdir many; python3 -c "{links}"')

    with pytest.raises(TooLargeError, match="more than 100000 files"):
        list(box.history.diff())

    assert changes(box, 0, 1, path=f"{HOME}/f0") == {"f0": ("added", None)}
