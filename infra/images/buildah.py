"""Building the container images on this machine, and pushing them to a registry."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from fireyard.system.programs import HostError, run
from infra.config.builds import BakeConfig
from infra.images.recipes import container_recipe, proxy_variables, read_sources
from infra.pins import PINS

_KVM_CHECK = "hostimage/ami/root/usr/local/lib/fireyard/check_kvm.py"


def build_platform_image(config: BakeConfig) -> str:
    """Build the image that Image Builder bakes on AWS, and return its local name."""
    return _build("platform", container_recipe(config).as_build_context(), {})


def build_node_image(config: BakeConfig, platform: str, firecracker: Mapping[str, Path]) -> str:
    """Add Firecracker and the node set-up's tools. `firecracker` maps subfolders to releases."""
    files = _folder("hostimage/node") | {"check_kvm.py": read_sources(_KVM_CHECK)[_KVM_CHECK]}
    for subfolder, release in firecracker.items():
        for program in ("firecracker", "jailer"):
            files[str(Path("firecracker", subfolder, program))] = (release / program).read_bytes()
    return _build("node", files, {"PLATFORM": platform, **proxy_variables(config)})


def build_trial_image(config: BakeConfig, platform: str) -> str:
    """Add PostgreSQL and MinIO."""
    minio = {"MINIO_URL": PINS.minio.url, "MINIO_SHA256": PINS.minio.sha256}
    arguments = {"PLATFORM": platform, **minio, **proxy_variables(config)}
    return _build("trial", _folder("hostimage/trial"), arguments)


def push(image: str, repository: str, options: list[str]) -> str:
    """Push a local image, and return the repository with the image's digest."""
    tag = image.rpartition(":")[2]
    with TemporaryDirectory() as scratch:
        digest = Path(scratch, "digest")
        _buildah("push", *options, f"--digestfile={digest}", image, f"docker://{repository}:{tag}")
        return f"{repository}@{digest.read_text().strip()}"


def _folder(path: str) -> dict[str, bytes]:
    return {name.removeprefix(f"{path}/"): content for name, content in read_sources(path).items()}


def _build(kind: str, files: Mapping[str, bytes], arguments: Mapping[str, str]) -> str:
    """Build an image, unless one with the same inputs exists. The tag is a hash of the inputs."""
    inputs = [arguments, {name: hashlib.sha256(it).hexdigest() for name, it in files.items()}]
    tag = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12]
    image = f"localhost/fireyard-{kind}:{tag}"
    if image in run("buildah", "images", "--format={{.Name}}:{{.Tag}}").decode().split():
        return image
    with TemporaryDirectory() as context:
        for name, content in files.items():
            Path(context, name).parent.mkdir(parents=True, exist_ok=True)
            Path(context, name).write_bytes(content)
        options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        # The build makes the guests' root filesystems, which contain device nodes.
        _buildah("build", "--cap-add=MKNOD", f"--tag={image}", *options, context)
    return image


def _buildah(*arguments: str) -> None:
    # Progress goes to stderr, so that stdout has only the result.
    if subprocess.run(["buildah", *arguments], stdout=sys.stderr).returncode != 0:
        raise HostError(f"`buildah {arguments[0]}` failed. Its output, above, has the cause.")
