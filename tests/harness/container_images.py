"""Container images, built with buildah into OCI folders, and a registry to serve them."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

from fireyard.images import debian
from fireyard.system.files import remove_tree
from fireyard.system.programs import run
from harness import servers
from harness.platform import free_port
from infra.images.recipes import container_recipe
from infra.k8s.pods import IMAGES_DIR
from stand_in.pulumi_tools import TOOLS

# It adds nothing to the image, and fails the build if the image could not do its work.
_CHECK = f"""
RUN test "$(id -u)" = 10001 && fireyard smoke --help && command -v nft setsid \\
    && command -v bwrap && command -v skopeo && command -v umoci && command -v mkfs.ext4 \\
    && python -c 'import fireyard.control.__main__, fireyard.worker.__main__' \\
    && cat {IMAGES_DIR}/*/* | wc -c && ! python -c 'import hatchling' \\
    && grep -l format_version {IMAGES_DIR}/bundle/bundle.json \\
    && grep -l format_version {IMAGES_DIR}/base/release.json
"""


def container_image():
    """Only the parent image and Debian's mirror differ from what Image Builder is given."""
    recipe = container_recipe()
    parent = TOOLS.get("parent-image", [], "Making a parent image", _make_parent)

    def build(folder):
        context = folder / "context"
        context.mkdir()
        shutil.copy(parent / "parent.tar", context)
        download, steps = json.loads(recipe.component("", ""))["phases"][0]["steps"]
        (context / "sources.tar").write_bytes(recipe.archive)
        (context / "component.sh").write_text("\n".join(steps["inputs"]["commands"]))
        mirrors = (parent / "sources.list").read_text().strip().replace("\n", "\\n")
        bundle = "/etc/ssl/certs/ca-certificates.crt"
        dockerfile = re.sub(r"(FROM .*\n)+", "FROM scratch\nADD parent.tar /\n", recipe.dockerfile)
        dockerfile = re.sub(r"'deb http.* main\\n'", lambda _: f"'{mirrors}\\n'", dockerfile)
        dockerfile = dockerfile.replace(
            "{{{ imagebuilder:environments }}}",
            f"COPY sources.tar {download['inputs'][0]['destination']}\nCOPY component.sh /tmp/",
        ).replace(
            "{{{ imagebuilder:components }}}",
            f"RUN SSL_CERT_FILE={bundle} PIP_CERT={bundle} bash /tmp/component.sh",
        )
        _build(folder, dockerfile + _CHECK)

    built = TOOLS.get("container", [recipe.hash], "Building the container image", build)
    for earlier in set(TOOLS.root.glob("container-" + "?" * 16)) - {built}:
        remove_tree(earlier)
    return built / "image"


def pause_image():
    def build(folder):
        (folder / "context").mkdir()
        shutil.copy("/bin/busybox", folder / "context/sleep")
        _build(folder, 'FROM scratch\nCOPY sleep /\nUSER 65535\nCMD ["/sleep", "inf"]\n')

    return TOOLS.get("pause", [], "Building a pause image", build) / "image"


@contextmanager
def registry(folder, login=None):
    """Yields its port. `login` is a user's name and password."""
    port = free_port()
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "registry")}},
        "http": {"addr": f"127.0.0.1:{port}"},
    }
    if login:
        (folder / "users").write_bytes(run("htpasswd", "-Bbn", *login))
        config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "users")}}
    (folder / "registry.yaml").write_text(json.dumps(config))
    command = ["docker-registry", "serve", folder / "registry.yaml"]
    is_ready = servers.answers(f"http://127.0.0.1:{port}/v2/", auth=login)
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


def push_unpacked(image, port, name, scratch):
    """With its layers not compressed, for a machine that is slow to inflate them."""
    plain, there = f"dir:{scratch / name}", f"docker://127.0.0.1:{port}/{name}:latest"
    run("skopeo", "copy", "--quiet", "--dest-decompress", f"oci:{image}:latest", plain)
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
    run("tar", "-C", root, "-cf", folder / "parent.tar", ".")
    remove_tree(root)


def _build(folder, dockerfile):
    (folder / "context/Dockerfile").write_text(dockerfile)
    storage = ["--root", folder / "storage", "--runroot", folder / "run", "--storage-driver=vfs"]
    options = ["--isolation=chroot", "--cap-add=MKNOD", "--tag", "oci:image:latest"]
    done = subprocess.run(
        ["unshare", "--mount", "buildah", *storage, "build", *options, "context"],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    for scratch in ("context", "storage", "run"):
        remove_tree(folder / scratch)
    assert done.returncode == 0, done.stdout[-5000:]
