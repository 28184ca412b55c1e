"""A container image of busybox alone, laid out as files for the test hosts to serve."""

import json
import shutil
import subprocess

from harness.layers import BUSYBOX, entry, folder, symlink, tar_of, write_image

REGISTRY = "registry.test"
IMAGE = f"{REGISTRY}/busybox"
MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"


def publish_small_image(web_folder):
    applets = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    layer = tar_of(
        entry("bin/busybox", BUSYBOX, mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in applets if name != "busybox"),
        entry("etc/passwd", b"root:x:0:0::/:/bin/sh\nguest:x:1000:1000::/:/bin/sh\n"),
        folder("tmp", mode=0o1777),
        # With these links, a container that mounts the sandbox's /usr can run its programs.
        *(symlink(name, f"usr/{name}") for name in ("lib", "lib64")),
    )
    shutil.rmtree(served := web_folder / "v2/busybox", ignore_errors=True)
    write_image(served, layer)
    for blob in (served / "blobs/sha256").iterdir():
        shutil.copy(blob, served / f"blobs/sha256:{blob.name}")
    digest = json.loads((served / "index.json").read_text())["manifests"][0]["digest"]
    (served / "manifests").mkdir()
    for name in (digest, "latest"):
        shutil.copy(served / "blobs" / digest, served / "manifests" / name)
