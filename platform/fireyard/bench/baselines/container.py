"""`runc run` of `/bin/true`, on the base template's root filesystem."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import zstandard

from fireyard.bench.scratch import scratch_data
from fireyard.bench.timing import Probe, seconds_of
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.template import base_template
from fireyard.model.ids import new_id
from fireyard.system.programs import run


@contextmanager
def container(runc: str, folder: Path) -> Iterator[Probe]:
    """Unpack the root filesystem, and yield a probe that times one container's whole run."""
    with scratch_data(folder):
        # This disk was built here and no guest has written to it, so it is safe to parse.
        packed = base_template(BuildCache(default_cache_dir())).disk
        with packed.open("rb") as source, (folder / "disk").open("wb") as disk:
            zstandard.ZstdDecompressor().copy_stream(source, disk)
        (folder / "rootfs").mkdir()
        run("debugfs", "-R", "rdump / rootfs", "disk", cwd=folder)
        (folder / "disk").unlink()
        run(runc, "spec", cwd=folder)
        config = json.loads((folder / "config.json").read_text())
        config["process"] |= {"args": ["/bin/true"], "terminal": False}
        (folder / "config.json").write_text(json.dumps(config))
        run("sync")
        yield lambda: seconds_of(lambda: run(runc, "run", f"bench-{new_id()}", cwd=folder))
