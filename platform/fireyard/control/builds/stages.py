"""A build's plan: stages of steps, with every variable expanded."""

import json
from dataclasses import asdict, dataclass, field, replace

from fireyard.control.builds.instructions import Instruction
from fireyard.model.ids import derived_id
from fireyard.model.templates import TemplateVersion

# Raise this when the guest's build programs change, because a cached step keeps its own copies.
_KEY_VERSION = "2"


@dataclass(frozen=True)
class Mount:
    """One mount of a RUN step. The fields are the arguments of `guest.mounting.mount`."""

    kind: str
    source: str
    """The path in the build's sandbox that is bound at `target`."""
    target: str
    is_read_only: bool
    mode: int
    uid: int
    gid: int
    size_bytes: int | None = None
    content: str | None = None


@dataclass(frozen=True)
class Secret:
    """A secret that a RUN step asks for. The step gets a credential's placeholder."""

    id: str
    is_required: bool
    env: str | None
    mount: Mount | None


@dataclass(frozen=True)
class Run:
    """A RUN step."""

    argv: list[str]
    env: dict[str, str]
    user: str
    workdir: str
    script: str | None = None
    """A script to write to `argv[0]` before the command runs."""
    mounts: tuple[Mount, ...] = ()
    secrets: tuple[Secret, ...] = ()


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
    mode: str | None
    unpacks: bool


@dataclass(frozen=True)
class Download:
    """An ADD step for one URL. The fields are the arguments of `guest.downloading.download`."""

    url: str
    sha256: str | None
    destination: str
    owner: str | None
    mode: str | None


Action = Run | MakeFolder | Copy | Download


@dataclass(frozen=True)
class Step:
    """An instruction that changes the disk, with its cache key."""

    instruction: Instruction
    action: Action
    key: str
    copies_from: "Stage | str | None" = None
    """The stage, or the SHA-256 of the upload, that a COPY reads."""
    only_prepares: bool = False
    """The step copies the source of a mount, for the RUN step that follows."""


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
        return derived_id(_KEY_VERSION, self.base.boot_id, self.base.size.model_dump_json())

    def with_step(
        self,
        instruction: Instruction,
        action: Action,
        copies_from: "Stage | str | None" = None,
        content: str = "",
        only_prepares: bool = False,
    ) -> "Stage":
        """Return the stage with one more step. `content` identifies the files that it copies."""
        key = derived_id(self.key, json.dumps(asdict(action), sort_keys=True), content)
        step = Step(instruction, action, key, copies_from, only_prepares)
        return replace(self, steps=(*self.steps, step))
