"""The MCP tools. The agent reads these docstrings and descriptions."""

import base64
from contextlib import aclosing, suppress
from typing import Annotated, Literal

import anyio
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from fireyard.cli.mcp.excerpts import OUTPUT_BYTES, READ_BYTES, OutputExcerpt, whole_characters
from fireyard.cli.mcp.ownership import MADE_BY_MCP, Agent
from fireyard.cli.mcp.replies import (
    CommandOutcome,
    FilePiece,
    Sandboxes,
    SandboxList,
    SandboxSummary,
    WrittenFile,
)
from fireyard.client.platform import AsyncClient
from fireyard.client.sandbox import AsyncSandbox, SandboxChanges
from fireyard.model.commands import CommandInfo, Exit, Gap, Output
from fireyard.model.errors import FireyardError, RangeError

_MAX_LISTED = 100
_MAX_CHILDREN = 16
_LONGEST_COMMAND_SECONDS = 3600
_KILL_SECONDS = 10
_LONGEST_CHARACTER_BYTES = 4

SandboxId = Annotated[
    str,
    Field(
        pattern=r"^[a-z0-9]{1,63}$",
        description="The id from create_sandbox, list_sandboxes or fork_sandbox.",
    ),
]
FilePath = Annotated[
    str,
    Field(description="A path in the sandbox. A relative path starts at the working directory."),
]
Encoding = Annotated[
    Literal["utf-8", "base64"],
    Field(description="How `content` is encoded. Use `base64` for binary files."),
]


class Tools:
    """The tools of one server. The agent cannot change `settings`, which apply to each create."""

    def __init__(
        self, client: AsyncClient, template: str, settings: SandboxChanges, agent_name: str | None
    ) -> None:
        self.agent = Agent(client, settings, agent_name)
        self._client = client
        self._template = template
        self._settings = settings

    async def create_sandbox(
        self,
        template: Annotated[
            str | None, Field(description="The template to start from. Omit it for the default.")
        ] = None,
        env: Annotated[
            dict[str, str] | None, Field(description="Environment variables for every command.")
        ] = None,
    ) -> SandboxSummary:
        """Create a sandbox: a new Linux microVM that is ready for commands.

        Pass the result's `sandbox_id` to the other tools. The sandbox's network access is set by
        whoever started this server, and you cannot change it.
        """
        metadata = await self.agent.metadata()
        settings: SandboxChanges = {**self._settings, "env": env, "metadata": metadata}
        box = await AsyncSandbox.create(template or self._template, client=self._client, **settings)
        return SandboxSummary.of(box.info)

    async def list_sandboxes(self) -> SandboxList:
        """List your sandboxes, from this session and earlier ones, newest first."""
        found: list[SandboxSummary] = []
        async with aclosing(self._client.list_sandboxes(metadata=MADE_BY_MCP)) as listed:
            async for info in listed:
                if not await self.agent.may_use(info):
                    continue
                if len(found) == _MAX_LISTED:
                    return SandboxList(sandboxes=found, has_more=True)
                found.append(SandboxSummary.of(info))
        return SandboxList(sandboxes=found, has_more=False)

    async def run_command(
        self,
        sandbox_id: SandboxId,
        command: Annotated[
            str,
            Field(
                description=f"Shell text. Only the first and last {OUTPUT_BYTES // 2} bytes of "
                "stdout, and of stderr, are returned."
            ),
        ],
        cwd: Annotated[
            str | None, Field(description="The working directory. Omit it for the default.")
        ] = None,
        timeout: Annotated[
            float,
            Field(
                gt=0,
                le=_LONGEST_COMMAND_SECONDS,
                description="Seconds until the command is killed.",
            ),
        ] = 120,
    ) -> CommandOutcome:
        """Run a shell command in a sandbox, and wait for its exit code and output.

        Each call starts a new shell with no input, so variables and `cd` do not carry over. To
        leave a server running, write `server >log 2>&1 &`.
        """
        box = await self._connect(sandbox_id)
        excerpts = {"stdout": OutputExcerpt(), "stderr": OutputExcerpt()}
        command_id, dropped_bytes = None, 0
        try:
            async with aclosing(box.stream(command, cwd=cwd, timeout=timeout)) as events:
                async for event in events:
                    match event:
                        case CommandInfo():
                            command_id = event.id
                        case Output():
                            excerpts[event.source].add(event.data)
                        case Gap():
                            dropped_bytes += event.dropped_bytes
                        case Exit():
                            outcome = event
        except anyio.get_cancelled_exc_class():
            if command_id:
                with anyio.move_on_after(_KILL_SECONDS, shield=True), suppress(FireyardError):
                    await box.command(command_id).kill()
            raise
        return CommandOutcome(
            exit_code=outcome.exit_code,
            reason=outcome.reason,
            stdout=excerpts["stdout"].text(),
            stderr=excerpts["stderr"].text(),
            cut_bytes=dropped_bytes + sum(excerpt.cut_bytes for excerpt in excerpts.values()),
        )

    async def read_file(
        self,
        sandbox_id: SandboxId,
        path: FilePath,
        offset: Annotated[int, Field(ge=0, description="The byte offset to start reading at.")] = 0,
        max_bytes: Annotated[
            int,
            Field(
                ge=_LONGEST_CHARACTER_BYTES, le=READ_BYTES, description="The most bytes to return."
            ),
        ] = READ_BYTES,
        encoding: Encoding = "utf-8",
    ) -> FilePiece:
        """Read part of a file. If `next_offset` is not null, pass it as `offset` to read more."""
        files = (await self._connect(sandbox_id)).files
        entry = await files.stat(path)
        try:
            # One byte more shows whether the file goes on, even if it is growing.
            data = await files.read(path, start=offset, end=offset + max_bytes + 1)
        except RangeError:
            data = b""
        data, is_end = data[:max_bytes], len(data) <= max_bytes
        if encoding == "base64":
            content, length = base64.b64encode(data).decode(), len(data)
        elif piece := whole_characters(data, offset == 0, is_end):
            skipped, content = piece
            offset, length = offset + skipped, len(content.encode())
        else:
            raise ToolError(f"{entry.path} is not UTF-8 text. Read it with encoding `base64`.")
        return FilePiece(
            content=content,
            offset=offset,
            next_offset=None if is_end else offset + length,
            size=entry.size if entry.type == "file" else None,
        )

    async def write_file(
        self, sandbox_id: SandboxId, path: FilePath, content: str, encoding: Encoding = "utf-8"
    ) -> WrittenFile:
        """Create or overwrite a file, and create any missing parent directories."""
        try:
            is_text = encoding == "utf-8"
            data = content.encode() if is_text else _from_base64(content)
        except ValueError as error:
            raise ToolError(f"The content is not {encoding}: {error}.") from error
        entry = await (await self._connect(sandbox_id)).files.write(path, data)
        return WrittenFile(path=entry.path, size=entry.size)

    async def fork_sandbox(
        self,
        sandbox_id: SandboxId,
        count: Annotated[
            int, Field(ge=1, le=_MAX_CHILDREN, description="How many copies to make.")
        ] = 1,
    ) -> Sandboxes:
        """Make independent copies of a sandbox, with its files, memory and running processes."""
        children = await (await self._connect(sandbox_id)).fork(count)
        return Sandboxes(sandboxes=[SandboxSummary.of(child.info) for child in children])

    async def suspend_sandbox(self, sandbox_id: SandboxId) -> SandboxSummary:
        """Save a sandbox and stop it. The next command or file call resumes it as it was."""
        return SandboxSummary.of(await (await self._connect(sandbox_id)).suspend())

    async def resume_sandbox(self, sandbox_id: SandboxId) -> SandboxSummary:
        """Resume a suspended sandbox, so that its background processes run again."""
        return SandboxSummary.of(await (await self._connect(sandbox_id)).resume())

    async def delete_sandbox(self, sandbox_id: SandboxId) -> str:
        """Delete a sandbox and its files permanently. Its forks are not affected."""
        await (await self._connect(sandbox_id)).delete()
        return f"Deleted {sandbox_id}."

    async def _connect(self, sandbox_id: str) -> AsyncSandbox:
        """Return the sandbox if it is this agent's. The API key can reach the whole project."""
        box = await AsyncSandbox.connect(sandbox_id, client=self._client)
        if not await self.agent.may_use(box.info):
            raise ToolError(
                f"Sandbox {sandbox_id} was not made by these tools for this agent. "
                "Call list_sandboxes or create_sandbox."
            )
        return box


def _from_base64(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), validate=True)
