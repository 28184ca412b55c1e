"""Which of a project's sandboxes belong to this server's agent."""

import json
import os

from fireyard.client.platform import AsyncClient
from fireyard.client.sandbox import SandboxChanges
from fireyard.model.ids import derived_id
from fireyard.model.sandboxes import SandboxInfo

MADE_BY_MCP = {"made-by": "mcp"}
_AGENT_KEY = "mcp-agent"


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
