"""The MCP tools for sandboxes and commands. The agent reads these docstrings and descriptions."""

from contextlib import aclosing
from typing import Annotated

from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from fireyard.cli.mcp.excerpts import OUTPUT_BYTES
from fireyard.cli.mcp.ownership import MADE_BY_MCP, Agent, SandboxId
from fireyard.cli.mcp.replies import (
    Checkpoints,
    CommandOutcome,
    ExposedPort,
    Sandboxes,
    SandboxList,
    SandboxSummary,
    Templates,
)
from fireyard.client.platform import AsyncClient
from fireyard.client.sandbox import AsyncSandbox, SandboxOptions
from fireyard.model.templates import without_default_tag

_CHECKPOINT_PREFIX = "mcp-"
_MAX_LISTED = 100
_MAX_CHILDREN = 16
_LONGEST_COMMAND_SECONDS = 3600

_Step = Annotated[
    int | None, Field(ge=0, description="A step from list_steps, if the sandbox has history.")
]


class Tools:
    """The tools of one server. The agent cannot change `settings`, which apply to each create."""

    def __init__(
        self, client: AsyncClient, template: str, settings: SandboxOptions, agent_name: str | None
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
        settings: SandboxOptions = {**self._settings, "env": env, "metadata": metadata}
        box = await AsyncSandbox.create(template or self._template, client=self._client, **settings)
        return SandboxSummary.of(box.info)

    async def list_templates(self) -> Templates:
        """List the templates that create_sandbox can start from."""
        listed = self._client.templates.list()
        names = [without_default_tag(f"{it.name}:{it.tag}") async for it in listed]
        return Templates(names=names, default=self._template)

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
        box = await self.agent.connect(sandbox_id)
        result = await box.run(
            command, cwd=cwd, timeout=timeout, max_output_bytes=OUTPUT_BYTES, kill_on_cancel=True
        )
        return CommandOutcome(
            exit_code=result.exit_code,
            reason=result.reason,
            stdout=result.stdout,
            stderr=result.stderr,
            cut_bytes=result.dropped_bytes + result.cut_bytes,
        )

    async def expose_port(
        self,
        sandbox_id: SandboxId,
        port: Annotated[int, Field(ge=1, le=65_535, description="The server's port.")],
    ) -> ExposedPort:
        """Get a private link that the user can open, for an HTTP server in a sandbox."""
        exposed = await (await self.agent.connect(sandbox_id)).ports.expose(port)
        url = exposed.link or self._client.transport.url
        return ExposedPort(url=url, headers={} if exposed.link else exposed.headers)

    async def create_checkpoint(
        self,
        sandbox_id: SandboxId,
        name: Annotated[str, Field(description="A new name, such as `before-refactor`.")],
    ) -> Checkpoints:
        """Save a sandbox's files and processes, so that rollback_sandbox can return to them."""
        await (await self.agent.connect(sandbox_id)).checkpoint(_CHECKPOINT_PREFIX + name)
        return await self.list_checkpoints(sandbox_id)

    async def list_checkpoints(self, sandbox_id: SandboxId) -> Checkpoints:
        """List a sandbox's checkpoints, newest first."""
        await self.agent.connect(sandbox_id)
        listed = self._client.list_checkpoints(sandbox=sandbox_id)
        names = [it.name async for it in listed if it.name.startswith(_CHECKPOINT_PREFIX)]
        return Checkpoints(names=[name.removeprefix(_CHECKPOINT_PREFIX) for name in names])

    async def rollback_sandbox(
        self,
        sandbox_id: SandboxId,
        checkpoint: Annotated[
            str | None, Field(description="A name from list_checkpoints.")
        ] = None,
        step: _Step = None,
    ) -> SandboxSummary:
        """Return a sandbox to one of its checkpoints or steps. Everything since then is undone."""
        if (checkpoint is None) == (step is None):
            raise ToolError("Give either `checkpoint` or `step`.")
        box = await self.agent.connect(sandbox_id)
        if checkpoint is None:
            return SandboxSummary.of(await box.rollback(step=step))
        # The API would also accept a checkpoint of another agent's sandbox.
        if checkpoint not in (names := (await self.list_checkpoints(sandbox_id)).names):
            raise ToolError(f"There is no such checkpoint. The sandbox has: {', '.join(names)}.")
        return SandboxSummary.of(await box.rollback(_CHECKPOINT_PREFIX + checkpoint))

    async def fork_sandbox(
        self,
        sandbox_id: SandboxId,
        count: Annotated[
            int, Field(ge=1, le=_MAX_CHILDREN, description="How many copies to make.")
        ] = 1,
        step: _Step = None,
    ) -> Sandboxes:
        """Make independent copies of a sandbox, with its files, memory and running processes."""
        children = await (await self.agent.connect(sandbox_id)).fork(count, step=step)
        return Sandboxes(sandboxes=[SandboxSummary.of(child.info) for child in children])

    async def suspend_sandbox(self, sandbox_id: SandboxId) -> SandboxSummary:
        """Save a sandbox and stop it. The next command or file call resumes it as it was."""
        return SandboxSummary.of(await (await self.agent.connect(sandbox_id)).suspend())

    async def resume_sandbox(self, sandbox_id: SandboxId) -> SandboxSummary:
        """Resume a suspended sandbox, so that its background processes run again."""
        return SandboxSummary.of(await (await self.agent.connect(sandbox_id)).resume())

    async def delete_sandbox(self, sandbox_id: SandboxId) -> str:
        """Delete a sandbox, its files and its checkpoints permanently. Its forks are kept."""
        await (await self.agent.connect(sandbox_id)).delete()
        for checkpoint in [it async for it in self._client.list_checkpoints(sandbox=sandbox_id)]:
            if checkpoint.name.startswith(_CHECKPOINT_PREFIX):  # A person may have made others.
                await self._client.delete_checkpoint(checkpoint.id)
        return f"Deleted {sandbox_id}."
