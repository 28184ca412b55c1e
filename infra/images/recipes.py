"""The inputs of each image build. A recipe is named by its hash, so equal inputs build nothing."""

import hashlib
import io
import json
import re
import shlex
import tarfile
from dataclasses import dataclass, field
from functools import cached_property
from string import Template

from fireyard.images.pins import pins
from infra.config.builds import BakeConfig
from infra.paths import ROOT
from infra.pins import PINS

_EXCLUDED_SUFFIXES = (".pyc", ".orig", ".rej", ".swp", "~")
_SNAPSHOTS = "http://snapshot.debian.org/archive"
_DOWNLOAD = "/var/tmp/fireyard-sources.tar"
_STEP_SECONDS = 3600
# This is a symbolic link, which a search of its parent does not follow.
_CONSOLE_RUNBOOKS = "platform/fireyard/control/http/console/static/runbooks"
# The builder gets its credentials from instance metadata, and its sources from S3.
_NEVER_PROXIED = ("localhost", "127.0.0.1", "169.254.169.254", ".amazonaws.com")


@dataclass(frozen=True)
class Recipe:
    """The parent image, source files and script from which one image is built."""

    kind: str
    parent: str
    files: dict[str, bytes]
    script: str
    """The path in `files` of the script that does the work."""
    dockerfile: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    """The script's environment variables."""

    @cached_property
    def archive(self) -> bytes:
        """Return the files as a tar archive that has the same bytes on every machine."""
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
        """Return a short digest of every input of the build."""
        inputs = json.dumps([self.parent, self.dockerfile, self.component("", "")])
        return hashlib.sha256(inputs.encode()).hexdigest()[:12]

    @property
    def version(self) -> str:
        """Return a version unique to the recipe, because Image Builder uses it as an image tag."""
        return f"1.0.{int(self.hash[:7], 16)}"

    def component(self, archive_url: str, bucket_owner: str) -> str:
        """Return the Image Builder document that downloads, verifies and runs the sources.

        The document is JSON, which Image Builder reads as YAML.
        """
        download = {
            "source": archive_url,
            "destination": _DOWNLOAD,
            "expectedBucketOwner": bucket_owner,
        }
        commands = [
            "set -euo pipefail",
            *(f"export {name}={shlex.quote(value)}" for name, value in self.variables.items()),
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

    def as_build_context(self) -> dict[str, bytes]:
        """Return the files with which an ordinary builder does what Image Builder does."""
        commands = json.loads(self.component("", ""))["phases"][0]["steps"][1]["inputs"]["commands"]
        # Only Image Builder needs the first stage, which names the parent by tag.
        dockerfile = re.sub(r"FROM .* AS by-tag\n", "", self.dockerfile)
        dockerfile = dockerfile.replace(
            "{{{ imagebuilder:environments }}}",
            f"COPY sources.tar {_DOWNLOAD}\nCOPY component.sh /var/tmp/",
        ).replace(
            "{{{ imagebuilder:components }}}",
            "RUN bash /var/tmp/component.sh && rm /var/tmp/component.sh",
        )
        texts = {"Dockerfile": dockerfile, "component.sh": "\n".join(commands)}
        return {"sources.tar": self.archive} | {name: it.encode() for name, it in texts.items()}


def proxy_variables(config: BakeConfig) -> dict[str, str]:
    """Return the variables that send a build's downloads through the proxy, if there is one."""
    if not config.proxy:
        return {}
    direct = ",".join([*_NEVER_PROXIED, *config.no_proxy])
    return {"http_proxy": config.proxy, "https_proxy": config.proxy, "no_proxy": direct}


def host_recipe(parent_ami: str, config: BakeConfig) -> Recipe:
    """Return the host AMI's recipe. It has no platform code, so a code change replaces no host."""
    pinned = "".join(
        f"FIRECRACKER_{name.upper()}={shlex.quote(value)}\n" for name, value in pins().firecracker
    )
    earlier = "".join(
        f"{pin.version} {pin.url} {pin.sha256}\n" for pin in pins().earlier_firecrackers
    )
    pinned += f"EARLIER_FIRECRACKERS={shlex.quote(earlier)}\n"
    files = read_sources("hostimage/ami") | {"hostimage/ami/pins.env": pinned.encode()}
    return Recipe(
        "host", parent_ami, files, "hostimage/ami/bake.sh", variables=proxy_variables(config)
    )


def container_recipe(config: BakeConfig) -> Recipe:
    """Return the recipe of the container image that every platform component runs from."""
    files = read_sources(
        *("hostimage/container", "platform/fireyard", "pyproject.toml", "uv.lock", "LICENSE"),
        *("hatch_build.py", "package-lock.json", _CONSOLE_RUNBOOKS),
    )
    files["README.md"] = b""  # Packaging needs the file, but edits must not cause a rebuild.
    suite, container = pins().debian.suite, PINS.container
    sources = config.debian_sources or [
        f"deb {_SNAPSHOTS}/debian/{container.debian_snapshot} {suite} main",
        f"deb {_SNAPSHOTS}/debian-security/{container.debian_snapshot} {suite}-security main",
    ]
    proxy = proxy_variables(config)
    dockerfile = Template(files["hostimage/container/Dockerfile"].decode()).substitute(
        PARENT_IMAGE=config.parent_image
        or f"docker.io/library/{container.parent_image}@{container.parent_digest}",
        PROXY_ARGUMENTS="\n".join(f"ARG {name}={value}" for name, value in proxy.items()),
        DEBIAN_SOURCES="\\n".join(sources),
    )
    script = "hostimage/container/build.sh"
    parent = config.parent_image or container.parent_image
    return Recipe("container", parent, files, script, dockerfile, proxy)


def read_sources(*paths: str) -> dict[str, bytes]:
    """Return the files at or below these paths of the repository, by path."""
    found = [path for name in paths for path in (ROOT / name, *(ROOT / name).rglob("*"))]
    return {
        # A checkout on Windows must bake the same image.
        path.relative_to(ROOT).as_posix(): path.read_bytes().replace(b"\r\n", b"\n")
        for path in found
        if path.is_file()
        and not path.name.startswith(".")
        and not path.name.endswith(_EXCLUDED_SUFFIXES)
    }
