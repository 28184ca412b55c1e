"""Asking for a template to be built, and hearing how that goes."""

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
from fireyard.model.images import ImageReference, Login
from fireyard.model.network import SetNetwork
from fireyard.model.sandboxes import CredentialNames, DiskMib, MemoryMib, Vcpus

BuildStatus = Literal["building", "ready", "failed", "cancelled"]
Owner = Annotated[str, Field(pattern=r"^[\w.$-]{1,63}(:[\w.$-]{1,63})?$")]
Registry = Annotated[str, Field(pattern=r"^[a-z0-9.-]{1,253}(:[0-9]{1,5})?$")]

_SOURCES = ("image", "archive", "parent", "dockerfile", "recipe")
_MOST_LOGINS = _MOST_TAGS = 16


class CopyFiles(Request):
    """As a Dockerfile's COPY, with no variables."""

    sources: Annotated[list[GuestPath], Field(min_length=1, max_length=limits.ARGV_ITEMS)]
    destination: GuestPath
    context: Sha256 | None = Field(None, description="By default, the build's own.")
    owner: Owner | None = None
    mode: OctalMode | None = None


class BuildStep(Request):
    """Give one of these. With `run`, a `user` is for that command alone."""

    run: ShellText | Argv | None = None
    files: CopyFiles | None = None
    env: Environment | None = Field(None, description="Values may use variables, like `$PATH`.")
    workdir: GuestPath | None = None
    user: Owner | None = None

    @model_validator(mode="after")
    def _one_thing(self) -> Self:
        given = {name for name, value in self if value is not None}
        if len(given) != 1 and given != {"run", "user"}:
            raise ValueError("give one of `run`, `files`, `env`, `workdir` and `user`")
        return self


class BuildTemplate(Request):
    """Give one of `image`, `archive`, `parent`, `dockerfile` and `recipe`."""

    name: TaggedName
    tags: Annotated[list[Tag], Field(max_length=_MOST_TAGS)] = Field([], description="More tags.")
    shared: bool = Field(False, description="For every organisation. It takes an operator's key.")

    image: ImageReference | None = None
    archive: Sha256 | None = Field(None, description="An upload: an OCI or `docker save` archive.")
    parent: TemplateReference | None = None
    dockerfile: Annotated[str, AfterValidator(text_within(limits.DOCKERFILE_BYTES))] | None = None
    recipe: Name | None = Field(None, description="One that ships with Fireyard.")

    context: Sha256 | None = Field(None, description="An upload: a tar of the files to copy.")
    args: Environment = Field(default_factory=dict, description="Values for ARG.")
    target: Label | None = Field(None, description="The stage to build. By default, the last.")
    steps: Annotated[list[BuildStep], Field(max_length=limits.BUILD_INSTRUCTIONS)] = []
    logins: Annotated[dict[Registry, Login], Field(max_length=_MOST_LOGINS)] = Field(
        default_factory=dict, description="By registry, such as `ghcr.io` or `docker.io`."
    )

    start: ShellText | Argv | None = Field(None, description="Empty text means none at all.")
    ready: ShellText | Argv | None = Field(None, description="Repeated until it succeeds.")
    ready_port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    ready_seconds: Annotated[int, Field(ge=1, le=limits.READY_SECONDS)] | None = None

    vcpus: Vcpus | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    network: SetNetwork | None = Field(None, description="For its steps, as for a sandbox.")
    credentials: CredentialNames | None = None
    no_cache: bool = False
    timeout: Annotated[int, Field(ge=1, le=limits.BUILD_SECONDS)] = 3600

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(getattr(self, source) is not None for source in _SOURCES) != 1:
            raise ValueError(f"give exactly one of {', '.join(_SOURCES)}")
        return self


class BuildInfo(Model):
    id: str
    name: str
    project: str
    shared: bool
    status: str = Field(description="`building`, `ready`, `failed` or `cancelled`.")
    release_id: str | None
    error: str | None = Field(description="It ends with the last of the failed step's output.")
    failed_line: int | None = Field(description="In the Dockerfile.")
    failed_step: int | None = Field(description="Among `steps`, from 1.")
    steps_run: int
    steps_cached: int
    created_at: datetime
    finished_at: datetime | None


class LogEntry(Model):
    number: int
    at: datetime
    kind: str = Field(description="`step` and `note` are one line each; `output` is as it came.")
    text: str


class UploadInfo(Model):
    sha256: str
    bytes: int


def upload_object(object_id: str) -> str:
    return f"uploads/v1/{object_id}"
