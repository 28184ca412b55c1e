"""Tree copies with no VM: the guest's program runs here, exactly as control sends it."""

import io
import json
import os
import subprocess
import sys
import tarfile
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fireyard import ForbiddenError, GuestError
from fireyard.client.trees import unpack
from fireyard.control.guest.archives import program_arguments
from fireyard.guest.archives import ERROR_MARK, pack
from harness.trees import make_odd_tree, survey_of

DIRECTORY, FILE, LINK = tarfile.DIRTYPE, tarfile.REGTYPE, tarfile.SYMTYPE


def run_program(action, path, stdin=b""):
    """Return the program's stdout and its report."""
    command = [sys.executable, "-I", "-S", *program_arguments(action, os.fsencode(path), 5)]
    done = subprocess.run(command, input=stdin, capture_output=True)
    return done.stdout, json.loads(done.stderr)


def archive_of(root):
    return b"".join(pack(str(root), root.name, lambda *_: None))


def forged(*entries):
    """An archive of (name, type, link target) entries. Each file holds `guest`."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, kind, *target in entries:
            member = tarfile.TarInfo(name)
            member.type, member.mode, member.linkname = kind, 0o4755, "".join(target)
            member.size = 5 if kind == FILE else 0
            archive.addfile(member, io.BytesIO(b"guest"))
    return buffer.getvalue()


def download(archive, target):
    return unpack(io.BufferedReader(io.BytesIO(archive)), str(target), "/t")


def test_a_tree_keeps_its_names_links_modes_and_times_in_both_directions(tmp_path):
    make_odd_tree(tmp_path / "tree", depth=600)
    os.mkfifo(tmp_path / "tree/pipe")

    _, report = run_program("unpack", tmp_path / "guest/new", archive_of(tmp_path / "tree"))
    os.mkfifo(tmp_path / "guest/new/tree/data/d/d/pipe")
    copied = download(run_program("pack", tmp_path / "guest/new/tree")[0], tmp_path / "back")

    assert report == {"files": copied.files, "bytes": copied.bytes, "skipped": 1}
    assert (copied.files, copied.skipped) == (12, ["/t/data/d/d/pipe"])
    assert survey_of(tmp_path / "back") == survey_of(tmp_path / "guest/new/tree")
    os.unlink(tmp_path / "guest/new/tree/data/d/d/pipe")
    for root in ("tree", "guest/new/tree"):
        os.utime(tmp_path / root / "data/d/d", (1, 1))
    assert survey_of(tmp_path / "guest/new/tree") == survey_of(tmp_path / "tree")


def test_gnu_tar_reads_our_archives_and_we_read_its_archives(tmp_path):
    make_odd_tree(tmp_path / "tree", depth=3)
    os.link(tmp_path / "tree/run.sh", tmp_path / "tree/twin")
    (tmp_path / "theirs").mkdir()

    extract = ["tar", "-xp", "-C", tmp_path / "theirs"]
    subprocess.run(extract, input=archive_of(tmp_path / "tree"), check=True)
    theirs = subprocess.check_output(["tar", "-c", "--format=pax", "-C", tmp_path / "tree", "."])
    run_program("unpack", tmp_path / "ours", theirs)

    expected = survey_of(tmp_path / "tree")
    assert survey_of(tmp_path / "theirs/tree") == survey_of(tmp_path / "ours") == expected


def test_a_path_that_linux_cannot_open_gets_a_clear_error(tmp_path):
    _, report = run_program("unpack", tmp_path, forged(("/".join(["x" * 200] * 30), FILE)))

    assert report["code"] == "invalid_path"
    assert report["detail"].endswith("File name too long.")


@pytest.mark.parametrize("length", [0, 100, 512, 1024, 1027, 1536])
def test_a_cut_archive_fails_and_leaves_no_partial_file(tmp_path, length):
    cut = forged(("t", DIRECTORY), ("t/a", FILE))[:length]
    for side in ("local", "t"):
        (tmp_path / side).mkdir()
        (tmp_path / side / "a").write_text("old")

    with pytest.raises(GuestError, match="archive"):
        download(cut, tmp_path / "local")
    _, report = run_program("unpack", tmp_path, cut)

    assert report["code"] == "invalid_request"
    for side in ("local", "t"):
        assert os.listdir(tmp_path / side) == ["a"]
        assert (tmp_path / side / "a").read_text() == ("guest" if length == 1536 else "old")


def test_a_cut_archive_leaves_no_partial_file_in_a_new_folder(tmp_path):
    cut = forged(("t", DIRECTORY), ("t/whole", FILE), ("t/partial", FILE))[: 4 * 512 + 3]

    _, report = run_program("unpack", tmp_path, cut)

    assert report["code"] == "invalid_request"
    assert os.listdir(tmp_path / "t") == ["whole"]


def test_a_later_entry_replaces_an_earlier_one_in_a_new_folder(tmp_path):
    twice = forged(("t/a", FILE), ("t/a", FILE), ("t/b", FILE), ("t/b", LINK, "a"))

    run_program("unpack", tmp_path, twice)

    assert (tmp_path / "t/a").read_text() == "guest"
    assert os.readlink(tmp_path / "t/b") == "a"


def test_an_error_in_the_stream_is_raised_as_itself(tmp_path):
    problem = ForbiddenError("permission_denied", "x" * 900 + ": Permission denied.").to_problem()
    report = ERROR_MARK + problem.model_dump_json().encode() + b"\n"

    with pytest.raises(ForbiddenError, match="Permission denied"):
        download(forged(("t", DIRECTORY))[:512] + report, tmp_path / "copy")


@pytest.mark.parametrize(
    "entries",
    [
        [("t/../escaped", FILE)],
        [("/escaped", FILE)],
        [("t/a", LINK, ".."), ("t/a/escaped", FILE)],
        [("t/a", LINK, ".."), ("t/a", DIRECTORY)],
        [("t/a", DIRECTORY), ("t/a", LINK, ".."), ("t/a/escaped", FILE)],
        [("t", LINK, "precious")],
        [("t/a", tarfile.LNKTYPE, "precious")],
        [("t/" + "x" * 40_000, FILE)],
    ],
    ids=[
        *("dot-dot", "absolute", "through a link", "a link then a directory"),
        *("a directory then a link", "a link as the root", "a hard link", "a huge header"),
    ],
)
def test_a_hostile_archive_is_refused(tmp_path, entries):
    with pytest.raises((GuestError, NotADirectoryError, IsADirectoryError)):
        download(forged(*entries), tmp_path / "copy")

    assert set(os.listdir(tmp_path)) <= {"copy"}
    assert not (tmp_path / "copy").is_symlink()


def test_a_download_writes_through_no_link_and_sets_no_setuid_bit(tmp_path):
    (tmp_path / "precious").write_text("ours")

    download(forged(("t/a", LINK, "../precious")), tmp_path / "copy")
    download(forged(("other/a", FILE)), tmp_path / "copy")

    assert (tmp_path / "precious").read_text() == "ours"
    assert (tmp_path / "copy/a").lstat().st_mode == 0o100755


NAMES = st.lists(st.sampled_from(["a", "b", ".", "..", "", "precious"]), max_size=3).map("/".join)
ENTRIES = st.tuples(
    NAMES.map("t/".__add__),
    st.sampled_from([DIRECTORY, FILE, LINK]),
    st.sampled_from(["..", "../..", "../precious", "a", "b", "OUTSIDE"]),
)


@given(st.lists(st.lists(ENTRIES, min_size=1, max_size=4), min_size=1, max_size=3))
def test_no_series_of_downloads_changes_anything_outside_the_target(tmp_path_factory, archives):
    outside = tmp_path_factory.mktemp("outside") / "one/two"
    (outside / "copy").mkdir(parents=True)
    (outside / "precious").write_text("ours")

    def everything_else():
        found = [outside.parent, *outside.parent.iterdir(), *outside.iterdir()]
        statuses = {path: path.lstat() for path in found if path != outside / "copy"}
        return {path: (s.st_mode, s.st_mtime_ns, s.st_size) for path, s in statuses.items()}

    os.utime(outside, (1, 1))
    before = everything_else()
    for entries in archives:
        entries = [(*head, target.replace("OUTSIDE", str(outside))) for *head, target in entries]
        with suppress(GuestError, OSError):
            download(forged(*entries), outside / "copy")

    assert everything_else() == before


@pytest.mark.parametrize("name", ["t/.git", "t/deep/.git/hooks/pre-commit"])
def test_a_guest_that_ignores_exclude_is_refused(tmp_path, name):
    source = io.BytesIO(forged(("t", tarfile.DIRTYPE), (name, FILE)))

    with pytest.raises(GuestError, match="is not allowed"):
        unpack(io.BufferedReader(source), str(tmp_path), "/t", [".git"])

    assert list(tmp_path.iterdir()) == []
