"""What Image Builder is given. A recipe's name is a hash of it, so equal inputs bake nothing."""

import hashlib
import io
import json
import shlex
import tarfile
from dataclasses import dataclass
from functools import cached_property
from string import Template

from fireyard.images.pins import pins
from infra.paths import ROOT
from infra.pins import PINS

_SOURCE_SUFFIXES_LEFT_OUT = (".pyc", ".orig", ".rej", ".swp", "~")
_SNAPSHOTS = "http://snapshot.debian.org/archive"
_DOWNLOAD = "/var/tmp/fireyard-sources.tar"
_STEP_SECONDS = 3600


@dataclass(frozen=True)
class Recipe:
    kind: str
    parent: str
    files: dict[str, bytes]
    script: str
    """The path in `files` of the script that does the work."""
    dockerfile: str = ""

    @cached_property
    def archive(self) -> bytes:
        """The same bytes on any machine: sorted, with no owner, time or mode of the checkout's."""
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
            for name, content in sorted(self.files.items()):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                member.mtime = 10**9  # A wheel is a zip file, which has no dates before 1980.
                archive.addfile(member, io.BytesIO(content))
        return packed.getvalue()

    @cached_property
    def hash(self) -> str:
        inputs = json.dumps([self.parent, self.dockerfile, self.component("", "")])
        return hashlib.sha256(inputs.encode()).hexdigest()[:12]

    @property
    def version(self) -> str:
        """Image Builder tags a container with this, so two recipes must not share one."""
        return f"1.0.{int(self.hash[:7], 16)}"

    def component(self, archive_url: str, bucket_owner: str) -> str:
        """An Image Builder document. It is JSON, which is also YAML."""
        download = {
            "source": archive_url,
            "destination": _DOWNLOAD,
            "expectedBucketOwner": bucket_owner,
        }
        commands = [
            "set -euo pipefail",
            f"echo '{hashlib.sha256(self.archive).hexdigest()}  {_DOWNLOAD}' | sha256sum --check",
            "sources=$(mktemp -d --tmpdir=/var/tmp)",
            f'tar --extract --file {_DOWNLOAD} --directory "$sources"',
            f'(cd "$sources" && bash {self.script})',
            f'rm -r "$sources" {_DOWNLOAD}',
        ]
        steps = [
            {"name": "Download", "action": "S3Download", "inputs": [download]},
            {
                "name": "Build",
                "action": "ExecuteBash",
                "timeoutSeconds": _STEP_SECONDS,
                "inputs": {"commands": commands},
            },
        ]
        phases = [{"name": "build", "steps": steps}]
        return json.dumps({"name": self.kind, "schemaVersion": 1.0, "phases": phases}, indent=1)


def host_recipe(parent_ami: str) -> Recipe:
    """No platform code goes in, so changing it replaces no host."""
    pinned = "".join(
        f"FIRECRACKER_{name.upper()}={shlex.quote(value)}\n" for name, value in pins().firecracker
    )
    earlier = "".join(
        f"{pin.version} {pin.url} {pin.sha256}\n" for pin in pins().earlier_firecrackers
    )
    pinned += f"EARLIER_FIRECRACKERS={shlex.quote(earlier)}\n"
    files = _read("hostimage/ami") | {"hostimage/ami/pins.env": pinned.encode()}
    return Recipe("host", parent_ami, files, "hostimage/ami/bake.sh")


def container_recipe() -> Recipe:
    files = _read(
        "hostimage/container", "platform/fireyard", "pyproject.toml", "uv.lock", "LICENSE"
    )
    files["README.md"] = b""  # The package needs one, and editing ours should bake nothing.
    suite, container = pins().debian.suite, PINS.container
    sources = [
        f"deb {_SNAPSHOTS}/debian/{container.debian_snapshot} {suite} main",
        f"deb {_SNAPSHOTS}/debian-security/{container.debian_snapshot} {suite}-security main",
    ]
    dockerfile = Template(files["hostimage/container/Dockerfile"].decode()).substitute(
        PARENT_IMAGE=container.parent_image,
        PARENT_DIGEST=container.parent_digest,
        DEBIAN_SOURCES="\\n".join(sources),
    )
    script = "hostimage/container/build.sh"
    return Recipe("container", container.parent_image, files, script, dockerfile)


def _read(*paths: str) -> dict[str, bytes]:
    found = [path for name in paths for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    return {
        # A checkout on Windows must bake the same image.
        path.relative_to(ROOT).as_posix(): path.read_bytes().replace(b"\r\n", b"\n")
        for path in found
        if path.is_file()
        and not path.name.startswith(".")
        and not path.name.endswith(_SOURCE_SUFFIXES_LEFT_OUT)
    }
