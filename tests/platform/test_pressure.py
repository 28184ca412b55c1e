"""Guests use all that they were promised, which is more than their host has."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

import psutil
import pytest

from fireyard import State
from harness.http import assert_problem
from harness.platform import SHORT_LIMITS, Platform
from harness.waiting import eventually

pytestmark = pytest.mark.slow

MIB = 2**20
REAL_MIB = 1024
DIRTY_MEMORY = """python3 -c '
import os, time, zlib
block = os.urandom(4096) * 256
kept = [bytearray(block) for _ in range(370)]
open("dirty", "w").close()
while not os.path.exists("check"):
    time.sleep(0.5)
print({zlib.crc32(piece) for piece in kept} == {zlib.crc32(block)})'"""


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    platform = Platform(
        tmp_path_factory.mktemp("tight"),
        pools="{}",
        host_memory_mib=REAL_MIB,
        memory_overcommit=2,
        volume_gib=8,
        disk_reserve_mib=256,
        **SHORT_LIMITS,
    )
    with platform.cleaned_up():
        platform.up_with_workers(2)
        yield platform
    platform.assert_clean_logs("control", "worker-1", "worker-2")


@contextmanager
def sampling(measure):
    samples, is_over = [], Event()

    def sample():
        while not is_over.wait(0.1):
            samples.append(measure())

    with ThreadPoolExecutor() as threads:
        sampler = threads.submit(sample)
        try:
            yield samples
        finally:
            is_over.set()
        sampler.result()


def guest_memory_mib(platform, worker):
    """The private pages of each VM's memory file, by the host kernel's account."""
    total = 0
    for cgroup in {path.name: path for path in platform.cgroups(f"{worker}/*/")}.values():
        with suppress(OSError, psutil.Error):
            for pid in (cgroup / "cgroup.procs").read_text().split():
                maps = psutil.Process(int(pid)).memory_maps()
                total += sum(area.anonymous for area in maps if area.path.endswith("/memory"))
    return total // MIB


def test_when_every_clone_dirties_its_memory_some_are_moved_and_none_is_hurt(tight):
    with tight.create() as parent:
        boxes = parent.fork(3)
    boxes.append(tight.create())
    (home,) = {box.info.host for box in boxes}

    with sampling(lambda: guest_memory_mib(tight, home[-1])) as used:
        commands = [box.start(DIRTY_MEMORY) for box in boxes]
        for box in boxes:
            eventually(lambda box=box: box.files.exists("dirty"))
        eventually(lambda: all(h.pressure in ("none", "tight") for h in tight.client.list_hosts()))

    # A host gives guests three quarters of its memory. Unchecked, these would take half as much
    # again as that.
    assert REAL_MIB * 0.7 < max(used) < REAL_MIB * 4 / 3
    assert {box.refresh().host for box in boxes} != {home}
    for box, command in zip(boxes, commands, strict=True):
        box.run("touch check")
        assert command.wait().stdout == "True\n"
        box.delete()


def test_when_every_clone_rewrites_its_disk_some_are_suspended_and_none_is_hurt(tight):
    eventually(lambda: all(host.pressure == "none" for host in tight.client.list_hosts()))
    boxes = [tight.create() for _ in range(3)]
    filler = tight.data_dir / "volume/filler"
    os.sync()
    with filler.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(filler).free - 1600 * MIB)
    os.sync()

    with sampling(lambda: shutil.disk_usage(filler).free // MIB) as free, tight.http() as api:
        # A freeze cuts a read of /dev/zero short, and only `fullblock` makes dd read the rest.
        write = "dd if=/dev/zero of=big bs=4M count=160 iflag=fullblock oflag=direct status=none"
        commands = [box.start(f"{write} && stat -c %s big") for box in boxes]
        eventually(lambda: all(host.pressure != "none" for host in tight.client.list_hosts()))
        assert (
            "free disk" in assert_problem(api.post("/v1/sandboxes"), 503, "no_capacity")["detail"]
        )
        eventually(lambda: State.SUSPENDED in [box.refresh().state for box in boxes])
        time.sleep(3)  # The others write on meanwhile.

    assert min(free) > 100
    filler.unlink()
    os.sync()
    assert [command.wait().stdout for command in commands] == [f"{640 * MIB}\n"] * 3
