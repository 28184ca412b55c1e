"""Container images, built with buildah into OCI folders, and a registry to serve them."""

import json
import os
import shutil
from contextlib import contextmanager
from unittest.mock import patch

from fireyard.images import debian
from fireyard.system.files import remove_tree
from fireyard.system.programs import run
from harness import servers
from harness.platform import free_port
from infra.config.builds import BakeConfig
from infra.images.buildah import build_platform_image
from stand_in.pulumi_tools import TOOLS

_PARENT = "localhost/parent:latest"
# Without skip_mount_home, buildah leaves a bind mount behind.
_STORAGE = """[storage]
driver = "overlay"
graphroot = "{0}/images"
runroot = "{0}/run"
[storage.options.overlay]
skip_mount_home = "true"
"""


@contextmanager
def building():
    """In the block, buildah keeps its images with the other tools. Yields the build's settings.

    Only the parent image and Debian's mirror differ from a user's build.
    """
    folder = TOOLS.root / "buildah"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "storage.conf").write_text(_STORAGE.format(folder))
    variables = {
        "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        "BUILDAH_ISOLATION": "chroot",
    }
    with patch.dict(os.environ, variables):
        parent = TOOLS.get("parent-image", ["in storage"], "Making a parent image", _make_parent)
        sources = (parent / "sources.list").read_text().strip().splitlines()
        yield BakeConfig(parent_image=_PARENT, debian_sources=sources)
        for image in _outdated():
            run("buildah", "rmi", image)


def container_image():
    """The image that Image Builder would bake, as an OCI folder."""
    with building() as config:
        image = build_platform_image(config)

        def export(folder):
            run("buildah", "push", "--disable-compression", image, f"oci:{folder}/image:latest")

        built = TOOLS.get("container", [image], "Exporting the container image", export)
    for earlier in set(TOOLS.root.glob("container-" + "?" * 16)) - {built}:
        remove_tree(earlier)
    return built / "image"


def pause_image():
    def build(folder):
        shutil.copy("/bin/busybox", folder / "sleep")
        dockerfile = 'FROM scratch\nCOPY sleep /\nUSER 65535\nCMD ["/sleep", "inf"]\n'
        (folder / "Dockerfile").write_text(dockerfile)
        with building():
            run("buildah", "build", "--tag", "oci:image:latest", ".", cwd=folder)

    return TOOLS.get("pause", [], "Building a pause image", build) / "image"


def _outdated():
    """Every image of the platform but the newest of its kind. Each takes about a gigabyte."""
    images = json.loads(run("buildah", "images", "--json"))
    newest, outdated = set(), []
    for image in sorted(images, key=lambda image: image["created"], reverse=True):
        for name in image["names"] or []:
            kind = name.rpartition(":")[0]
            outdated += [name] * (kind in newest)
            newest.add(kind)
    return outdated


@contextmanager
def registry(folder, login=None, tls=None):
    """Yields its port. `login` is a user's name and password, and `tls` a PEM file with a key."""
    port = free_port()
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "registry")}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    if login:
        (folder / "users").write_bytes(run("htpasswd", "-Bbn", *login))
        config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "users")}}
    if tls:
        config["http"]["tls"] = {"certificate": str(tls), "key": str(tls)}
    (folder / "registry.yaml").write_text(json.dumps(config))
    command = ["docker-registry", "serve", folder / "registry.yaml"]
    url = f"{'https' if tls else 'http'}://127.0.0.1:{port}/v2/"
    is_ready = servers.answers(url, auth=login, verify=False)
    with servers.running(command, folder / "registry.log", is_ready):
        yield port


def push(image, port, name, login=None):
    """Returns its digest."""
    there = f"docker://127.0.0.1:{port}/{name}:latest"
    options = ["tls-verify=false", *([f"creds={':'.join(login)}"] if login else [])]
    run(
        "skopeo", "copy", "--quiet", *(f"--dest-{o}" for o in options), f"oci:{image}:latest", there
    )
    return json.loads(run("skopeo", "inspect", *(f"--{o}" for o in options), there))["Digest"]


def push_unpacked(source, port, name, scratch):
    """With layers not compressed, for a slow machine. `source` is in skopeo's notation."""
    plain, there = f"dir:{scratch / name}", f"docker://127.0.0.1:{port}/{name}:latest"
    run("skopeo", "copy", "--quiet", "--dest-decompress", source, plain)
    run("skopeo", "copy", "--quiet", "--dest-tls-verify=false", "--preserve-digests", plain, there)
    remove_tree(scratch / name)
    return json.loads(run("skopeo", "inspect", "--tls-verify=false", there))["Digest"]


def _make_parent(folder):
    root = folder / "root"
    debian.bootstrap(root, "minbase", ["ca-certificates"])
    shutil.copy(root / "etc/apt/sources.list", folder)
    # The package registries may be behind a proxy whose authority this machine trusts.
    trusted = "usr/local/share/ca-certificates"
    shutil.copytree(f"/{trusted}", root / trusted, dirs_exist_ok=True)
    run("chroot", root, "update-ca-certificates")
    container = run("buildah", "from", "scratch").decode().strip()
    run("buildah", "add", container, root, "/")
    run("buildah", "commit", "--rm", container, _PARENT)
    remove_tree(root)
