"""The tools' results. The agent reads these descriptions."""

from typing import Self

from pydantic import BaseModel, Field

from fireyard.model.sandboxes import SandboxInfo


class SandboxSummary(BaseModel):
    """One sandbox."""

    sandbox_id: str
    state: str = Field(description="`creating`, `running`, `paused`, `suspended` or `failed`.")
    reason: str | None = Field(description="Why the sandbox failed, if it has failed.")
    template: str
    network: str = Field(description="The network mode: `none`, `allowlist` or `internet`.")
    parent: str | None = Field(
        description="The id of the sandbox that this sandbox was forked from."
    )

    @classmethod
    def of(cls, info: SandboxInfo) -> Self:
        """Summarise the API's description of a sandbox."""
        return cls(
            sandbox_id=info.id,
            state=info.state,
            reason=info.reason,
            template=info.template,
            network=info.network.mode,
            parent=info.parent,
        )


class Sandboxes(BaseModel):
    """Several sandboxes."""

    sandboxes: list[SandboxSummary]


class SandboxList(Sandboxes):
    """Your sandboxes, newest first."""

    has_more: bool = Field(description="Whether older sandboxes were left out.")


class CommandOutcome(BaseModel):
    """A finished command's exit code and output."""

    exit_code: int
    reason: str = Field(description="`exited`, `signalled`, `timed_out` or `out_of_memory`.")
    stdout: str
    stderr: str
    cut_bytes: int = Field(description="How many bytes of output were left out.")


class FilePiece(BaseModel):
    """Part or all of a file."""

    content: str
    offset: int = Field(description="The byte offset at which `content` starts.")
    next_offset: int | None = Field(
        description="The `offset` to pass to read more. Null at the end of the file."
    )
    size: int | None = Field(
        description="The whole file's size in bytes. Null if the path is a link."
    )


class WrittenFile(BaseModel):
    """The file that was written, with its size in bytes."""

    path: str
    size: int


class EditedFile(WrittenFile):
    """The file that was edited."""

    replacements: int


class CopiedFiles(BaseModel):
    """What a copy transferred."""

    files: int
    bytes: int
    skipped: list[str] = Field(description="Devices, pipes and sockets, which cannot be copied.")


class ExposedPort(BaseModel):
    """How to reach a server in a sandbox from the user's machine."""

    url: str
    headers: dict[str, str] = Field(description="Headers that each request must have, if any.")


class Checkpoints(BaseModel):
    """The checkpoints that you have made of one sandbox, newest first."""

    names: list[str]


class Templates(BaseModel):
    """The templates that a sandbox can start from."""

    names: list[str]
    default: str
