"""This package's Docker and systemd tests, run again on Firecracker on an emulated host."""

import gzip
import tarfile

import pytest

from fireyard import Sandbox
from harness.emulated_host import emulated_host, require_firecracker
from harness.layers import write_image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3 * 3600)]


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


@pytest.mark.parametrize("subject", ["docker", "systemd"])
def test_the_tests_pass_on_firecracker(firecracker_dir, platform, subject, request, tmp_path):
    archive = export_image(platform.client, request.getfixturevalue(subject), tmp_path)

    with emulated_host(tmp_path, firecracker_dir) as host:
        host.upload(archive, f"/data/{subject}.tar")
        done = host.run(
            "set -o pipefail; FIREYARD_TEST_ARCHIVES=/data python3 -m pytest --all -v"
            f" tests/machine/test_{subject}.py -k 'not benchmark' --basetemp /data/tests"
            " | tee /data/tests.log"
        )

    print(done.stdout)
    assert done.returncode == 0
