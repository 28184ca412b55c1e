import hashlib
import os
import random
import socket
import time
from itertools import islice

import pytest

from fireyard import ConflictError, ForbiddenError, InvalidRequestError, NotFoundError
from fireyard.guest.framing import ESCAPE
from harness.http import assert_problem, files_of
from harness.trees import SURVEY, make_odd_tree, survey_of
from harness.waiting import eventually

NAMES = ["two words", 'it\'s "quoted"', "100%25 a+b&c=d#?", "café", "数据.txt", "-rf", "a\nb"]


def hash_inside(box, path):
    return box.run('sha256sum <"$FILE"', env={"FILE": path}).stdout.split()[0]


def uploads_in_progress(box):
    return [entry for entry in box.files.list() if entry.name.startswith(".fireyard-upload")]


@pytest.mark.parametrize(
    "size",
    [
        0,
        19_000,
        256 * 1024,
        256 * 1024 + 1,
        5_000_000,
        pytest.param(200_000_000, marks=pytest.mark.slow),
    ],
)
def test_a_file_has_the_same_hash_inside_and_out(box, size, tmp_path):
    content = (ESCAPE + b"E" + random.Random(size).randbytes(size))[:size]
    (tmp_path / "file").write_bytes(content)
    expected = hashlib.sha256(content).hexdigest()

    with (tmp_path / "file").open("rb") as file:
        assert box.files.write("file", file).size == size

    assert hash_inside(box, "file") == expected
    assert hashlib.sha256(box.files.read("file")).hexdigest() == expected


@pytest.mark.parametrize("name", NAMES)
def test_any_name_means_the_same_inside_and_out(shared_box, name):
    folder = f"/tmp/names/{NAMES.index(name)}"

    shared_box.files.write(f"{folder}/{name}", name)

    assert hash_inside(shared_box, f"{folder}/{name}") == hashlib.sha256(name.encode()).hexdigest()
    assert shared_box.files.read_text(f"{folder}/{name}") == name
    assert [entry.name for entry in shared_box.files.list(folder)] == [name]


def test_a_name_that_is_not_utf8_does_not_break_its_listing(shared_box):
    shared_box.run(r"mkdir /tmp/latin; touch /tmp/latin/$'caf\xe9'")

    assert [entry.name for entry in shared_box.files.list("/tmp/latin")] == [r"caf\xe9"]


def test_files_are_made_and_read_as_the_user_that_was_asked_for(shared_box):
    files = shared_box.files
    files.write("~/new/deep/mine", "x")
    files.write("/etc/secret", "x", user="root", mode=0o600)

    owners = shared_box.run("stat -c '%U %a' new new/deep/mine /etc/secret").stdout
    assert owners.splitlines() == ["user 755", "user 644", "root 600"]
    for attempt in (
        lambda: files.read("/etc/secret"),
        lambda: files.write("/etc/other", "x"),
        lambda: files.remove("/etc/secret"),
        lambda: list(files.list("/root")),
    ):
        with pytest.raises(ForbiddenError, match="Permission denied"):
            attempt()
    assert files.read("/etc/secret", user="root") == b"x"


def test_replacing_a_file_keeps_its_mode_owner_and_links_to_it(shared_box):
    shared_box.run("echo old >script; chmod 750 script; ln -s script link; sudo touch roots")

    shared_box.files.write("/home/user/link", "new", user="root")

    assert shared_box.run("stat -c '%U %a' script; readlink link; cat script").stdout.split() == [
        *("user", "750", "script", "new")
    ]
    with pytest.raises(ForbiddenError):
        shared_box.files.write("roots", "mine")


@pytest.mark.parametrize("size", [1000, 600_000])
def test_a_range_reads_part_of_a_file(api, shared_box, size):
    content = random.Random(size).randbytes(size)
    shared_box.files.write("ranged", content)

    def get(wanted):
        return api.get(files_of(shared_box), params={"path": "ranged"}, headers={"Range": wanted})

    for wanted, part in [
        ("10-19", slice(10, 20)),
        ("900-", slice(900, None)),
        ("-5", slice(-5, None)),
    ]:
        response = get(f"bytes={wanted}")
        assert (response.status_code, response.content) == (206, content[part])
    assert get("bytes=990-99999999").headers["content-range"] == f"bytes 990-{size - 1}/{size}"
    assert get("bytes=0-1,5-6").content == content
    assert_problem(get(f"bytes={size}-"), 416, "range_not_satisfiable")
    assert get(f"bytes={size}-").headers["content-range"] == f"bytes */{size}"
    assert shared_box.files.read("ranged", start=5, end=8) == content[5:8]


def test_stat_move_and_remove(shared_box):
    files = shared_box.files
    files.write("/tmp/tree/a", "12345")
    files.symlink("/tmp/tree/link", "a")

    entry = files.stat("/tmp/tree/a")
    assert (entry.type, entry.size, entry.mode, entry.owner) == ("file", 5, 0o644, "user")
    assert int(entry.modified_at.timestamp()) == int(
        shared_box.run("stat -c %Y /tmp/tree/a").stdout
    )
    assert (files.stat("/tmp/tree/link").type, files.stat("/tmp/tree/link").target) == (
        "symlink",
        "a",
    )

    files.move("/tmp/tree", "/dev/shm/far/tree")
    assert shared_box.run("cat /dev/shm/far/tree/link; ls /tmp/tree").stdout == "12345"
    with pytest.raises(ConflictError, match="not empty"):
        files.remove("/dev/shm/far")
    files.remove("/dev/shm/far", recursive=True)
    assert not files.exists("/dev/shm/far")
    with pytest.raises(NotFoundError, match="/dev/shm/far") as missing:
        files.move("/dev/shm/far", "/tmp/near")
    assert missing.value.field == "source"
    with pytest.raises(InvalidRequestError, match="root directory"):
        files.remove("/tmp/..", recursive=True, user="root")


@pytest.mark.parametrize("destination", ["/tmp/mine", "/dev/shm/mine"])
def test_a_refused_move_changes_neither_end(shared_box, destination):
    shared_box.files.write(destination, "mine")

    with pytest.raises(ForbiddenError):
        shared_box.files.move("/etc/passwd", destination)

    assert shared_box.files.read(destination) == b"mine"


def test_removal_never_reaches_through_a_link_or_a_dot(shared_box):
    shared_box.run("mkdir -p kept/inner; ln -s kept pointer")

    shared_box.files.remove("pointer/", recursive=True)
    for path in ("kept/inner/..", ".", "~"):
        with pytest.raises(InvalidRequestError):
            shared_box.files.remove(path, recursive=True)

    assert shared_box.run("ls -d kept/inner pointer").stdout == "kept/inner\n"


def test_an_upload_acts_as_the_users_own_cat(shared_box):
    files = shared_box.files
    setup = shared_box.run(
        "mkdir /tmp/locked; cd /tmp/locked; echo old >owned; chown user owned; ln owned twin;"
        "echo old >/tmp/shared; chmod 666 /tmp/shared; touch bound; mount --bind owned bound;"
        "cp /bin/sleep /tmp/busy; mkfifo -m 666 pipe",
        user="root",
    )
    assert setup.exit_code == 0, setup.stderr
    shared_box.start("exec /tmp/busy 600")
    reader = shared_box.start("exec 3<>/tmp/locked/pipe; echo open; head -c 4 <&3")
    assert list(islice(reader.events(), 2))[1].text == "open\n"

    files.write("/tmp/locked/owned", "longer than before")
    files.write("/tmp/locked/bound", "new", user="root")
    files.write("/tmp/shared", "sticky")
    files.write("/tmp/busy", "replaced", user="root")
    files.write("/tmp/locked/pipe", "pipe")
    files.write("/dev/null", "discarded")
    files.write("/proc/sys/vm/swappiness", "17", user="root")

    seen = shared_box.run("cat /tmp/{locked/twin,shared,busy} /proc/sys/vm/swappiness /dev/null")
    assert seen.stdout == "newstickyreplaced17\n"
    assert reader.wait().stdout == "open\npipe"
    assert files.stat("/tmp/shared").owner == "root"
    for path in ("/proc/sys/vm/swappiness", "/tmp/locked/other"):
        with pytest.raises(ForbiddenError):
            files.write(path, "18")


def test_a_file_that_misstates_its_size_is_read_whole(shared_box, tmp_path):
    content = shared_box.files.read("/proc/kallsyms")
    shared_box.files.download("/proc/kallsyms", tmp_path)

    assert len(content) > 1_000_000
    assert hashlib.sha256(content).hexdigest() == hash_inside(shared_box, "/proc/kallsyms")
    assert (tmp_path / "kallsyms").read_bytes() == content


def test_a_tree_is_copied_in_and_out_exactly(box, tmp_path):
    make_odd_tree(tmp_path / "tree", depth=3)
    latin = os.fsdecode(b"r\xe9sum\xe9")

    sent = box.files.upload(tmp_path / "tree", latin)
    box.files.upload(tmp_path / "tree/run.sh", latin)
    received = box.files.download(f"~/{latin}", tmp_path / "back")

    inside = box.run(f"cd r?sum?; {SURVEY}", env={"LANG": "C"}).stdout_bytes
    assert inside == survey_of(tmp_path / "back")
    assert survey_of(tmp_path / "back/data") == survey_of(tmp_path / "tree/data")
    assert (sent.files, sent.bytes) == (received.files, received.bytes)
    assert [item for item in box.list_commands() if "python" in item.command] == []


@pytest.mark.slow
def test_a_tree_copy_names_what_it_cannot_read_or_write(shared_box, tmp_path):
    shared_box.run("mkdir partly; echo a >partly/a; sudo install -m600 /dev/null partly/secret")

    with pytest.raises(ForbiddenError, match="partly/secret: Permission denied"):
        shared_box.files.download("partly", tmp_path)
    with pytest.raises(NotFoundError, match="/home/user/absent"):
        shared_box.files.download("absent", tmp_path)
    with pytest.raises(ForbiddenError, match="/etc/partly: Permission denied"):
        shared_box.files.upload(tmp_path / "partly", "/etc")

    assert os.listdir(tmp_path / "partly") == ["a"]


@pytest.mark.parametrize("path", ["/tmp/fifo", "/tmp"])
def test_a_directory_or_an_unread_pipe_is_neither_read_nor_written(api, shared_box, path):
    shared_box.run("mkfifo /tmp/fifo")

    for method in ("GET", "PUT"):
        reply = api.request(method, files_of(shared_box), params={"path": path})
        assert_problem(reply, 400, "invalid_path", "path")
    endless = api.get(files_of(shared_box), params={"path": "/dev/zero"})
    assert_problem(endless, 400, "invalid_path", "path")


@pytest.mark.slow
def test_throttled_transfers_outlast_every_server_time_out(api, box):
    content = random.Random(2).randbytes(16_000_000)
    box.files.write("slow-out", content)

    def trickle():
        yield content[:300_000]
        for offset in range(300_000, 300_010):
            time.sleep(2)  # The test platform's longest limit on a stream is 17 seconds.
            yield content[offset : offset + 1]

    with api.stream("GET", files_of(box), params={"path": "slow-out"}) as download:
        api.put(files_of(box), params={"path": "slow-in"}, content=trickle()).raise_for_status()
        assert download.read() == content
    assert box.files.read("slow-in") == content[:300_010]


def test_an_upload_that_is_cut_half_way_leaves_the_old_file(platform, box):
    box.files.write("report", "old")
    head = (
        f"PUT {files_of(box)}?path=report HTTP/1.1\r\nHost: test\r\n"
        f"Authorization: Bearer {platform.api_key}\r\nContent-Length: 2000000\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", platform.port)) as connection:
        connection.sendall(head.encode() + bytes(1_000_000))
        eventually(lambda: any(entry.size for entry in uploads_in_progress(box)))
        assert box.files.read("report") == b"old"

    eventually(lambda: not uploads_in_progress(box))
    assert box.files.read("report") == b"old"


@pytest.mark.slow
@pytest.mark.parametrize("length_is_known", [True, False])
def test_an_upload_larger_than_the_free_space_is_a_507(api, box, length_is_known):
    box.files.write("report", "old")
    box.run("fallocate -l $(($(df -B1 --output=avail . | tail -1) - 2000000)) filler")
    content = bytes(5_000_000) if length_is_known else iter([bytes(1_000_000)] * 5)

    reply = api.put(files_of(box), params={"path": "report"}, content=content)

    assert_problem(reply, 507, "disk_full")
    assert box.files.read("report") == b"old"
    eventually(lambda: not uploads_in_progress(box))


def test_commands_and_removal_work_on_a_full_disk(box):
    box.run("fallocate -l 100G filler; cat /dev/zero >rest")
    assert "No space" in box.run("head -c 1M /dev/zero >more").stderr

    box.files.remove("filler")

    assert box.files.write("more", bytes(1_000_000)).size == 1_000_000


@pytest.mark.slow
@pytest.mark.parametrize("count", [2500, 200_000])
def test_a_huge_directory_is_listed_in_pages_in_bounded_memory(api, box, count):
    def agent_peak_kib():
        return int(box.run("awk '/VmHWM/ {print $2}' /proc/$PPID/status").stdout)

    box.run(f"mkdir many; cd many; seq {count} | xargs touch")
    before = agent_peak_kib()

    first = api.get(f"{files_of(box)}/list", params={"path": "many"}).json()
    names = [entry.name for entry in box.files.list("many")]

    assert (len(first["items"]), bool(first["next_cursor"])) == (1000, True)
    assert sorted(map(int, names)) == list(range(1, count + 1))
    assert agent_peak_kib() - before < 10_000
