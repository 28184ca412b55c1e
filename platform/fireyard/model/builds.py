"""Template builds: the request, its steps, its status and its log."""

from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from fireyard.model import limits
from fireyard.model.commands import Argv
from fireyard.model.fields import (
    Environment,
    GuestPath,
    Label,
    Model,
    Name,
    Request,
    Sha256,
    ShellText,
    Tag,
    TaggedName,
    TemplateReference,
    text_within,
)
from fireyard.model.files import OctalMode
from fireyard.model.image_references import ImageReference
from fireyard.model.images import Login
from fireyard.model.network import SetNetwork
from fireyard.model.sandboxes import CredentialNames, DiskMib, MemoryMib, Vcpus

BuildStatus = Literal["building", "ready", "failed", "cancelled"]
Owner = Annotated[str, Field(pattern=r"^[\w.$-]{1,63}(:[\w.$-]{1,63})?$")]
Registry = Annotated[str, Field(pattern=r"^[a-z0-9.-]{1,253}(:[0-9]{1,5})?$")]

Init = Literal["systemd", "auto", "none"]
ComposeFile = Annotated[GuestPath, Field(pattern=r"^[^/:$][^:$]*$")]

DOCKER_TEMPLATE = "docker"
BUILD_LABEL = "fireyard-build"
"""The metadata key that names the build to which a sandbox belongs."""
COMPOSE_FOLDER = "/srv/compose"
COMPOSE_UP = "docker compose --progress plain up --wait --no-build --pull missing"

_SOURCES = ("image", "archive", "parent", "checkpoint", "dockerfile", "recipe")
_MAX_LOGINS = _MAX_TAGS = _MAX_COMPOSE_FILES = 16
_COMPOSE_STEPS = 4


class CopyFiles(Request):
    """A build step that copies files, like a Dockerfile's COPY but with no variables."""

    sources: Annotated[list[GuestPath], Field(min_length=1, max_length=limits.ARGV_ITEMS)] = Field(
        description="Paths or patterns in the context."
    )
    destination: GuestPath = Field(description="The path in the template.")
    context: Sha256 | None = Field(
        None,
        description="The SHA-256 of an uploaded tar to copy from. The default is the build's "
        "context.",
    )
    owner: Owner | None = Field(None, description="`user` or `user:group`, as for COPY --chown.")
    mode: OctalMode | None = None


class BuildStep(Request):
    """One build step. Set exactly one field, or `run` with the `user` to run that command as."""

    run: ShellText | Argv | None = Field(
        None, description="A command: shell text, or a program and its arguments."
    )
    files: CopyFiles | None = None
    env: Environment | None = Field(
        None, description="Variables to set. Values may refer to other variables, such as `$PATH`."
    )
    workdir: GuestPath | None = Field(
        None, description="The working directory for later steps and for sandboxes."
    )
    user: Owner | None = Field(None, description="The user for later steps and for sandboxes.")

    @model_validator(mode="after")
    def _check_one_action(self) -> Self:
        given = {name for name, value in self if value is not None}
        if len(given) != 1 and given != {"run", "user"}:
            raise ValueError("give one of `run`, `files`, `env`, `workdir` and `user` in each step")
        return self


class BuildTemplate(Request):
    """A request to build a template.

    Set exactly one source: `image`, `archive`, `parent`, `checkpoint`, `dockerfile` or `recipe`.
    With `compose`, the default source is the template `docker`.
    """

    name: TaggedName
    tags: Annotated[list[Tag], Field(max_length=_MAX_TAGS)] = Field(
        [], description="More tags to give the new template version."
    )
    shared: bool = Field(
        False,
        description="Make the template available to every organisation. Needs an operator's key.",
    )

    image: ImageReference | None = Field(
        None, description="An image in a registry, such as `python:3.13-slim`."
    )
    archive: Sha256 | None = Field(
        None, description="The SHA-256 of an uploaded OCI or `docker save` archive."
    )
    parent: TemplateReference | None = Field(None, description="An existing template to build on.")
    checkpoint: Name | None = Field(
        None, description="The id or name of a checkpoint, whose files the template gets."
    )
    dockerfile: Annotated[str, AfterValidator(text_within(limits.DOCKERFILE_BYTES))] | None = Field(
        None, description="The text of a Dockerfile."
    )
    recipe: Name | None = Field(
        None,
        description="A recipe that ships with Fireyard: `browser`, `code-interpreter-v1` or "
        "`docker`.",
    )

    context: Sha256 | None = Field(
        None, description="The SHA-256 of an uploaded tar of the files that COPY reads."
    )
    compose: Annotated[list[ComposeFile], Field(max_length=_MAX_COMPOSE_FILES)] = Field(
        [],
        description="Compose files in the context. Their project is healthy in every new sandbox.",
    )
    args: Environment = Field(
        default_factory=dict, description="Values for the Dockerfile's ARG instructions."
    )
    target: Label | None = Field(
        None, description="The Dockerfile stage to build. The default is the last stage."
    )
    steps: Annotated[list[BuildStep], Field(max_length=limits.BUILD_INSTRUCTIONS)] = Field(
        [], description="Steps to run after the source."
    )
    logins: Annotated[dict[Registry, Login], Field(max_length=_MAX_LOGINS)] = Field(
        default_factory=dict,
        description="Logins for private images, by registry, such as `ghcr.io` or `docker.io`.",
    )

    init: Init | None = Field(
        None,
        description="`systemd` boots the image's systemd, and `auto` does so if the image has it. "
        "The default is the parent's, or else `none`.",
    )
    start_image_command: bool = Field(
        False, description="Use the source image's own ENTRYPOINT and CMD as the start command."
    )
    start: ShellText | Argv | None = Field(
        None,
        description="A command that is already running in every new sandbox. An empty string "
        "removes an inherited start command.",
    )
    ready: ShellText | Argv | None = Field(
        None,
        description="A command that is repeated until it succeeds, to show that `start` is ready.",
    )
    ready_port: Annotated[int, Field(ge=1, le=65_535)] | None = Field(
        None, description="A port that `start` listens on once it is ready."
    )
    ready_seconds: Annotated[int, Field(ge=1, le=limits.READY_SECONDS)] | None = Field(
        None, description="How long `start` may take to become ready. The default is 60."
    )

    vcpus: Vcpus | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    network: SetNetwork | None = Field(
        None, description="The network policy of the sandbox that runs the steps."
    )
    credentials: CredentialNames | None = Field(
        None,
        description="The names of the credentials that the steps may use. The default is all in "
        "scope.",
    )
    no_cache: bool = Field(False, description="Run every step, even if its result is cached.")
    timeout: Annotated[int, Field(ge=1, le=limits.BUILD_SECONDS)] = Field(
        3600, description="Seconds until the build is stopped and fails."
    )

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        count = sum(getattr(self, source) is not None for source in _SOURCES)
        if count > 1 or not (count or self.compose):
            raise ValueError(f"give exactly one of {', '.join(_SOURCES)}")
        if self.compose and not self.context:
            raise ValueError("`compose` needs a `context` that holds the Compose files")
        if self.compose and len(self.steps) > limits.BUILD_INSTRUCTIONS - _COMPOSE_STEPS:
            raise ValueError(f"`compose` counts as {_COMPOSE_STEPS} steps, which is too many")
        if self.checkpoint and self.shared:
            raise ValueError("a shared template cannot be built from a checkpoint")
        return self

    @property
    def has_source(self) -> bool:
        """Whether the request names what the build starts from."""
        return any(getattr(self, source) is not None for source in _SOURCES)


class BuildInfo(Model):
    """A template build and its progress."""

    id: str
    name: str = Field(description="The template that is being built.")
    project: str
    shared: bool = Field(description="Whether the template is for every organisation.")
    status: str = Field(description="`building`, `ready`, `failed` or `cancelled`.")
    release_id: str | None = Field(
        description="The id of the template version that the build produced."
    )
    error: str | None = Field(
        description="Why the build failed, followed by the end of the failed step's output."
    )
    failed_line: int | None = Field(description="The Dockerfile line that failed.")
    failed_step: int | None = Field(
        description="The entry of `steps` that failed, counting from 1."
    )
    steps_run: int
    steps_cached: int = Field(description="How many steps were taken from the cache.")
    created_at: datetime
    finished_at: datetime | None


class LogEntry(Model):
    """One entry of a build's log."""

    number: int = Field(description="The entry's position in the log.")
    at: datetime
    kind: str = Field(
        description="`step` or `note`, which are one line each; or `output`, a piece of a step's "
        "output."
    )
    text: str


class UploadInfo(Model):
    """An uploaded build context or image archive."""

    sha256: str = Field(
        description="The content's hash, by which a build request refers to the upload."
    )
    bytes: int
