"""A tree with awkward names, and a description of a tree that `find` makes on either side."""

import os
import random
import subprocess

SURVEY = (
    r"find . ! -type p -printf '%p %y %m %T@ %l\n' | sort;"
    "find . -type f -exec md5sum {} + | sort"
)
ODD_NAMES = [b"caf\xe9", b"\xff", rb"\xff", b"a\nb", b"-rf", "数据 100%".encode(), b"x" * 255, b" "]


def make_odd_tree(root, depth):
    """Make `root/run.sh`, and under `root/data` odd names, odd links and `depth` nested folders."""
    data = root / "data"
    data.mkdir(parents=True)
    (root / "run.sh").write_text("#!/bin/sh\necho ran\n")
    (root / "run.sh").chmod(0o750)
    for name in ODD_NAMES:
        (data / os.fsdecode(name)).write_bytes(name)
    (data / "large").write_bytes(random.Random(4).randbytes(700_001))
    (data / "empty").touch()
    os.utime(data / "empty", ns=(0, 86_400_000_000_123))
    for number, target in enumerate([b"caf\xe9", b"/etc/passwd", b"../..", b"0", b"\xfe/" * 200]):
        (data / str(number)).symlink_to(os.fsdecode(target))
    folder = data
    for _ in range(depth):
        (folder := folder / "d").mkdir()
    (folder / "bottom").write_text("deep")
    (data / "d").chmod(0o550)


def survey_of(folder):
    return subprocess.check_output(SURVEY, shell=True, cwd=folder, env={"LANG": "C"})
