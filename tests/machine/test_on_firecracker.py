"""This package's Docker and systemd tests, run again on Firecracker on an emulated host."""

import gzip
import tarfile

import pytest

from fireyard import Sandbox
from harness.emulated_host import emulated_host, require_firecracker
from harness.layers import write_image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * 3600)]

TESTS = "tests/machine/test_docker.py tests/machine/test_systemd.py -k 'not benchmark'"


def export_image(client, template, folder):
    """Save a template's files as an OCI archive, for a host that cannot reach Debian."""
    with Sandbox.create(template=template, client=client) as box:
        pack = "tar --create --file /dev/shm/root.tar.gz --one-file-system --directory / ."
        box.run(f"{pack} --use-compress-program 'gzip -1' --warning=none", user="root")
        box.files.download("/dev/shm/root.tar.gz", folder / "root.tar.gz")
    layer = gzip.decompress((folder / "root.tar.gz").read_bytes())
    layout = write_image(folder / "layout", layer, User="user", WorkingDir="/home/user")
    with tarfile.open(folder / "image.tar", "w") as archive:
        archive.add(layout, ".")
    return folder / "image.tar"


@pytest.fixture(scope="module")
def firecracker_dir():
    return require_firecracker()


@pytest.fixture
def archive(firecracker_dir, platform, docker, tmp_path):
    return export_image(platform.client, docker, tmp_path)


def test_docker_and_systemd_work_on_firecracker(firecracker_dir, archive, tmp_path):
    with emulated_host(tmp_path, firecracker_dir) as host:
        host.upload(archive, "/data/docker.tar")
        done = host.run(
            "set -o pipefail; FIREYARD_TEST_DOCKER_ARCHIVE=/data/docker.tar"
            f" python3 -m pytest --all {TESTS} -v --basetemp /data/tests | tee /data/tests.log"
        )

    print(done.stdout)
    assert done.returncode == 0
