"""Two hosts, and a real S3-compatible server. Every test ends with a search for leaks."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

from harness.bucket import GatedBucket, minio
from harness.platform import SHORT_LIMITS, Platform
from harness.waiting import eventually


@pytest.fixture(scope="package")
def bucket(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("s3")) as port, (bucket := GatedBucket(port)).running():
        yield bucket


@pytest.fixture(scope="package")
def platform(tmp_path_factory, bucket):
    platform = Platform(
        tmp_path_factory.mktemp("faults"),
        object_store=f"s3://{bucket.name}",
        pools="{}",
        object_retention_seconds=2,
        host_silence_seconds=5,
        host_lost_seconds=6,
        **SHORT_LIMITS,
    )
    platform.env = {k: v for k, v in platform.env.items() if not k.startswith("AWS_")} | bucket.env
    with platform.cleaned_up():
        platform.up_with_workers(2)
        with platform.create() as box:
            box.run("echo anchor >/dev/shm/note")
            box.checkpoint("anchor")
        yield platform

        platform.client.delete_checkpoint("anchor")
        template = platform.sql("SELECT id FROM stored_objects WHERE kind = 'disk'")
        eventually(lambda: bucket.list() == platform.packs_of(template))
    platform.assert_clean_logs("control", "worker-1", "worker-2", "gateway-1", "gateway-2")


@pytest.fixture
def box(platform):
    """It has a durable point, whose note says `anchor`. Its own now says `latest`."""
    box = platform.create(checkpoint="anchor")
    box.run("echo latest >/dev/shm/note")
    return box


@pytest.fixture(autouse=True)
def nothing_leaks(platform, bucket):
    yield
    for sandbox in platform.client.list_sandboxes():
        platform.delete(sandbox.id)
    for checkpoint in platform.client.list_checkpoints():
        if checkpoint.name != "anchor":
            platform.client.delete_checkpoint(checkpoint.id)

    def leaks():
        anchor = platform.sql("SELECT snapshot_id FROM checkpoints")
        template = platform.sql("SELECT id FROM stored_objects WHERE kind = 'disk'")
        # The collector would wait five minutes for the links of an interrupted save to expire.
        platform.sql("UPDATE stored_objects SET writable_until = NULL WHERE prefix IS NOT NULL")
        cached = platform.data_dir.glob("volume/*/snapshots/*/*")
        gateways = [p for n in (1, 2) for p in platform.process(f"gateway-{n}").children()]
        found = {
            "VMs": platform.traces_of("[a-z0-9]" * 20),
            "objects": bucket.list() ^ (platform.packs_of(anchor) | platform.packs_of(template)),
            "local snapshots": [path for path in cached if path.name != anchor],
            # Only a VMM, or a gateway's listeners, can keep a namespace alive.
            "namespaces": [fd for process in gateways for fd in udp_sockets_of(process)],
            "operations": platform.sql("SELECT id FROM sandboxes WHERE operation IS NOT NULL"),
            "room": platform.sql("SELECT name FROM hosts WHERE used_memory_mib <> 0"),
            "quota": platform.sql(
                """SELECT * FROM organisations WHERE used_sandboxes <> 0 OR used_stored_bytes <>
                (SELECT bytes FROM stored_objects AS it JOIN checkpoints ON snapshot_id = it.id)"""
            ),
        }
        return {kind: left for kind, left in found.items() if left}

    eventually(lambda: not leaks(), explain=leaks)


def udp_sockets_of(process):
    """By their own account, because /proc lists only those of the process's own namespace."""
    found = []
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(OSError):
            if os.getxattr(descriptor, "system.sockprotoname").startswith(b"UDP"):
                found.append(descriptor)
    return found
