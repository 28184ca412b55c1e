"""What a build is to do, once every variable is filled in."""

import json
from dataclasses import asdict, dataclass, field

from fireyard.control.builds.instructions import Instruction
from fireyard.model.ids import derived_id
from fireyard.model.templates import TemplateVersion


@dataclass(frozen=True)
class Run:
    argv: list[str]
    env: dict[str, str]
    user: str
    workdir: str
    script: str | None = None
    """A program to put at `argv[0]` first."""


@dataclass(frozen=True)
class MakeFolder:
    path: str
    user: str


@dataclass(frozen=True)
class Copy:
    sources: list[str]
    written: dict[str, str]
    """The files that here-documents give."""
    destination: str
    owner: str | None
    mode: int | None
    unpacks: bool


@dataclass(frozen=True)
class Step:
    instruction: Instruction
    action: Run | MakeFolder | Copy
    key: str
    copies_from: "Stage | str | None" = None
    """A stage, or an upload."""


@dataclass(frozen=True)
class Stage:
    base: TemplateVersion
    """It has the size at which the steps run, and starts nothing."""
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
        if self.steps:
            return self.steps[-1].key
        return derived_id(self.base.disk_sha256, self.base.size.model_dump_json())

    def next_key(self, action: Run | MakeFolder | Copy, content: str = "") -> str:
        return derived_id(self.key, json.dumps(asdict(action), sort_keys=True), content)
