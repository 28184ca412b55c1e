"""A volume keeps what was written to it, however slowly its guest flushes."""

import pytest

pytestmark = pytest.mark.slow

# The file is closed at once, and its pages then take 30 seconds to reach the disk.
WRITE_SLOWLY = """set -e; cd /sys/fs/cgroup; echo +io >cgroup.subtree_control; mkdir slow
echo $(mountpoint -d /data) wbps=100000 >slow/io.max; echo $$ >slow/cgroup.procs
head -c 3000000 /dev/urandom | tee /data/file | sha256sum"""


@pytest.mark.parametrize("steps", ["delete", "suspend delete", "pause save delete"])
def test_the_next_sandbox_reads_the_whole_file(platform, steps):
    volumes = platform.client.volumes
    name = volumes.create(steps.replace(" ", "-"), size_mib=64).name
    mounts = [{"name": name, "path": "/data"}]
    writer = platform.create(volumes=mounts)
    written = writer.run(WRITE_SLOWLY, user="root")
    assert written.exit_code == 0, written.stderr

    for step in steps.split():
        volumes.save(name) if step == "save" else getattr(writer, step)()

    with platform.create(volumes=mounts) as reader:
        assert reader.run("sha256sum </data/file").stdout == written.stdout
