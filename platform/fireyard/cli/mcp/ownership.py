"""Which of a project's sandboxes belong to this server's agent."""

import json
import os
from typing import Annotated

from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from fireyard.client.platform import AsyncClient
from fireyard.client.sandbox import AsyncSandbox, SandboxChanges
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import SandboxInfo

MADE_BY_MCP = {"made-by": "mcp"}
_AGENT_KEY = "mcp-agent"

SandboxId = Annotated[
    str,
    Field(
        pattern=r"^[a-z0-9]{1,63}$",
        description="The id from create_sandbox, list_sandboxes or fork_sandbox.",
    ),
]


class Agent:
    """An agent's name, which stays the same between sessions and differs between agents.

    Unless a name is given, it is derived from the API key, the client program, the working
    directory and the access that the agent's sandboxes get.
    """

    def __init__(self, client: AsyncClient, settings: SandboxChanges, name: str | None) -> None:
        self.program = ""
        """The MCP client's name for itself."""
        self._client = client
        self._name = name
        access = [settings.get("network"), settings.get("credentials")]
        self._setup = json.dumps([os.getcwd(), access], sort_keys=True)

    async def metadata(self) -> dict[str, str]:
        """Return the metadata that marks a sandbox as this agent's."""
        if self._name is None:
            key = await self._client.identity()
            self._name = derived_id(key.id, json.dumps(self.program), self._setup)
        return MADE_BY_MCP | {_AGENT_KEY: self._name}

    async def may_use(self, sandbox: SandboxInfo) -> bool:
        """Return whether the sandbox is this agent's, or is marked `made-by=mcp` with no agent."""
        ours = await self.metadata()
        return ours.items() <= ({_AGENT_KEY: ours[_AGENT_KEY]} | sandbox.metadata).items()

    async def connect(self, sandbox_id: str) -> AsyncSandbox:
        """Return the sandbox if it is this agent's. The API key can reach the whole project."""
        box = await AsyncSandbox.connect(sandbox_id, client=self._client)
        if not await self.may_use(box.info):
            raise ToolError(
                f"Sandbox {sandbox_id} was not made by these tools for this agent. "
                "Call list_sandboxes or create_sandbox."
            )
        return box
