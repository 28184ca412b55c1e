"""Copying a tree of small files, against moving one tar file and running tar."""

import io
import os
import tarfile
import tempfile
from functools import partial
from pathlib import Path

from fireyard.bench.results import Row, Rows, figure
from fireyard.bench.target import Target, run_or_fail
from fireyard.bench.timing import milliseconds, sample_interleaved, seconds_of
from fireyard.model.ids import new_id

_FILE_BYTES = 800
_FILES_PER_FOLDER = 25


def measure(target: Target) -> Rows:
    """Time both directions, each from the files on one side to the files on the other."""
    count = target.effort.of(500, quick=50)
    with tempfile.TemporaryDirectory() as scratch, target.create() as box:
        tree = Path(scratch, "tree")
        for number in range(count):
            (folder := tree / str(number // _FILES_PER_FOLDER)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.txt").write_bytes(os.urandom(_FILE_BYTES))
        box.files.upload(tree, "tree")

        def upload_with_tar() -> None:
            with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
                archive.add(tree, new_id())
            box.files.write("tree.tar", packed.getvalue())
            run_or_fail(box, "tar -xf tree.tar")

        def download_with_tar() -> None:
            run_or_fail(box, "tar -cf tree.tar tree")
            with tarfile.open(fileobj=io.BytesIO(box.files.read("tree.tar"))) as archive:
                archive.extractall(Path(scratch, new_id()), filter="data")

        pairs = {
            "Upload": (lambda: box.files.upload(tree, new_id()), upload_with_tar),
            "Download": (
                lambda: box.files.download("tree", Path(scratch, new_id())),
                download_with_tar,
            ),
        }
        for name, pair in pairs.items():
            probes = (partial(seconds_of, copy) for copy in pair)
            ours, theirs = sample_interleaved(target.effort.of(7, quick=1), *probes)
            yield Row(
                measure=f"{name} of {count} small files",
                value=milliseconds(ours),
                unit="ms",
                baseline=figure("tar", theirs, milliseconds),
                at_most=1.5,
                is_emulated=target.is_emulated,
            )
