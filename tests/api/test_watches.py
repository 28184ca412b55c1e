from itertools import takewhile

import pytest

from fireyard import InvalidRequestError, NotFoundError
from harness.http import files_of, read_events
from harness.waiting import eventually


def until_done(changes):
    return [(c.type, c.path) for c in takewhile(lambda change: change.path != "done", changes)]


def test_a_watch_reports_changes_in_order(box):
    box.files.mkdir("w/below")
    with box.files.watch("w") as changes:
        box.run("cd w; echo x >a; mv a b; rm b; touch below/unseen")
        box.files.write("w/uploaded", "x")
        box.run("touch w/done")

        assert until_done(changes) == [
            ("created", "a"),
            ("modified", "a"),
            ("removed", "a"),
            ("created", "b"),
            ("removed", "b"),
            ("created", "uploaded"),
        ]


@pytest.mark.slow
def test_a_recursive_watch_follows_new_and_moved_directories(box):
    box.files.mkdir("w/old")
    with box.files.watch("w", recursive=True) as changes:
        box.run("cd w; mkdir -p new/deep; touch new/deep/a old/b; mv old moved; touch done")
        seen = until_done(changes)
        box.run("cd w; touch moved/c; rm done")
        seen += until_done(change for change in changes if change.type != "modified")

    assert {("created", "new/deep/a"), ("created", "old/b"), ("created", "moved/c")} <= set(seen)


@pytest.mark.slow
def test_a_watch_that_falls_behind_says_so(api, box):
    box.run("mkdir /dev/shm/w; sudo sysctl fs.inotify.max_queued_events=64")
    with api.stream("GET", f"{files_of(box)}/watch", params={"path": "/dev/shm/w"}) as response:
        # With the agent stopped nothing drains the queue, however quick the machine is.
        box.run(
            "cd /dev/shm/w; kill -STOP $PPID; seq 500 | xargs mkdir; touch done; kill -CONT $PPID",
            user="root",
        )

        changes = (event.data for event in read_events(response) if event.name == "change")
        assert next(c for c in changes if c["path"] in ("", "done"))["type"] == "overflow"


def test_a_watch_ends_with_an_error_when_its_directory_goes(shared_box):
    shared_box.files.mkdir("doomed")
    with shared_box.files.watch("doomed") as changes:
        shared_box.files.remove("doomed")

        with pytest.raises(NotFoundError, match="was removed"):
            next(changes)


def test_only_a_directory_can_be_watched(shared_box):
    with pytest.raises(InvalidRequestError), shared_box.files.watch("/etc/passwd"):
        pass


@pytest.mark.slow
def test_a_closed_watch_frees_its_descriptor(box):
    def watches():
        return box.run("ls -l /proc/$PPID/fd | grep -c inotify", user="root").stdout

    with box.files.watch("/tmp"):
        assert watches() == "1\n"

    eventually(lambda: watches() == "0\n")
