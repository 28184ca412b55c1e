"""The tools as MCP presents them."""

import inspect
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import wraps
from importlib.metadata import version
from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, ToolAnnotations

from fireyard.cli.mcp.ownership import Agent
from fireyard.cli.mcp.tools import Tools
from fireyard.model.errors import FireyardError

_Tool = Callable[..., Awaitable[object]]

_READS = ToolAnnotations(read_only_hint=True)
_KEEPS = ToolAnnotations(destructive_hint=False)
_DESTROYS = ToolAnnotations(destructive_hint=True)


class _Server(MCPServer):
    """Records which client program is calling, because that is part of the agent's name."""

    agent: Agent

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        if context is not None and (client := context.session.client_params):
            self.agent.program = client.client_info.name
        return await super().call_tool(name, arguments, context)


def create_server(tools: Tools, delete_after: int) -> MCPServer:
    instructions = (
        "A sandbox is a Linux microVM that keeps its files and processes between calls. Delete "
        f"each when you are done with it. One that is unused for {timedelta(seconds=delete_after)} "
        "is deleted for you."
    )
    server = _Server(
        "fireyard", instructions=instructions, version=version("fireyard"), log_level="WARNING"
    )
    server.agent = tools.agent
    offered: list[tuple[_Tool, ToolAnnotations]] = [
        (tools.create_sandbox, _KEEPS),
        (tools.list_sandboxes, _READS),
        (tools.run_command, _DESTROYS),
        (tools.read_file, _READS),
        (tools.write_file, _DESTROYS),
        (tools.fork_sandbox, _KEEPS),
        (tools.suspend_sandbox, _KEEPS),
        (tools.resume_sandbox, _KEEPS),
        (tools.delete_sandbox, _DESTROYS),
    ]
    for tool, hints in offered:
        server.add_tool(_explaining(tool), description=inspect.getdoc(tool), annotations=hints)
    return server


def _explaining(tool: _Tool) -> _Tool:
    """The library hides the text of any exception but its own."""

    @wraps(tool)
    async def call(**arguments: object) -> object:
        try:
            return await tool(**arguments)
        except FireyardError as error:
            raise ToolError(f"{error.detail} ({error.code})") from error

    return call
