"""A build's plan: stages of steps, with every variable expanded."""

import json
from dataclasses import asdict, dataclass, field

from fireyard.control.builds.instructions import Instruction
from fireyard.model.ids import derived_id
from fireyard.model.templates import TemplateVersion


@dataclass(frozen=True)
class Run:
    """A RUN step."""

    argv: list[str]
    env: dict[str, str]
    user: str
    workdir: str
    script: str | None = None
    """A script to write to `argv[0]` before the command runs."""


@dataclass(frozen=True)
class MakeFolder:
    """A WORKDIR step, which creates its folder."""

    path: str
    user: str


@dataclass(frozen=True)
class Copy:
    """A COPY or ADD step."""

    sources: list[str]
    written: dict[str, str]
    """The name and content of each here-document."""
    destination: str
    owner: str | None
    mode: int | None
    unpacks: bool


@dataclass(frozen=True)
class Step:
    """An instruction that changes the disk, with its cache key."""

    instruction: Instruction
    action: Run | MakeFolder | Copy
    key: str
    copies_from: "Stage | str | None" = None
    """The stage, or the SHA-256 of the upload, that a COPY reads."""


@dataclass(frozen=True)
class Stage:
    """A FROM and the instructions after it: their steps, and the settings that result."""

    base: TemplateVersion
    """The starting point. It has the size at which the steps run, and no start command."""
    steps: tuple[Step, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    args: dict[str, str] = field(default_factory=dict)
    user: str | None = None
    workdir: str | None = None
    shell: tuple[str, ...] = ("/bin/sh", "-c")
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] | None = None
    """None until the Dockerfile itself has a CMD or an ENTRYPOINT."""
    has_own_command: bool = False
    health_check: tuple[str, ...] | None = None
    parent: TemplateVersion | None = None

    @property
    def key(self) -> str:
        """The cache key of the disk after the last step."""
        if self.steps:
            return self.steps[-1].key
        return derived_id(self.base.disk_sha256, self.base.size.model_dump_json())

    def next_key(self, action: Run | MakeFolder | Copy, content: str = "") -> str:
        """Return the cache key for one more step. `content` identifies the files it copies."""
        return derived_id(self.key, json.dumps(asdict(action), sort_keys=True), content)
