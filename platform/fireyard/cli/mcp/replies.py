"""What the tools return."""

from typing import Self

from pydantic import BaseModel, Field

from fireyard.model.sandboxes import SandboxInfo


class SandboxSummary(BaseModel):
    sandbox_id: str
    state: str
    reason: str | None = Field(description="Why it has failed.")
    template: str
    network: str = Field(description="`none`, `allowlist` or `internet`.")
    parent: str | None = Field(description="The sandbox that it was forked from.")

    @classmethod
    def of(cls, info: SandboxInfo) -> Self:
        return cls(
            sandbox_id=info.id,
            state=info.state,
            reason=info.reason,
            template=info.template,
            network=info.network.mode,
            parent=info.parent,
        )


class Sandboxes(BaseModel):
    sandboxes: list[SandboxSummary]


class SandboxList(Sandboxes):
    has_more: bool = Field(description="Older ones were left out.")


class CommandOutcome(BaseModel):
    exit_code: int
    reason: str = Field(description="`exited`, `signalled`, `timed_out` or `out_of_memory`.")
    stdout: str
    stderr: str
    cut_bytes: int = Field(description="How much of the output is not shown.")


class FilePiece(BaseModel):
    content: str
    offset: int = Field(description="The byte at which the content starts.")
    next_offset: int | None = Field(description="Where to read on from. Null at the file's end.")
    size: int | None = Field(description="Of the whole file. Null if the path is a link.")


class WrittenFile(BaseModel):
    path: str
    size: int
