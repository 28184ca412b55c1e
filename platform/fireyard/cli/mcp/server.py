"""The MCP server, which registers the tools and reports their errors."""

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

_READ_ONLY = ToolAnnotations(read_only_hint=True)
_NON_DESTRUCTIVE = ToolAnnotations(destructive_hint=False)
_DESTRUCTIVE = ToolAnnotations(destructive_hint=True)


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
    """Build the MCP server. `delete_after` is the idle time in seconds that the agent is told."""
    instructions = (
        "A sandbox is a Linux microVM that keeps its files and processes between calls. Delete "
        "each sandbox when you are done with it. A sandbox that is unused for "
        f"{timedelta(seconds=delete_after)} is deleted automatically."
    )
    server = _Server(
        "fireyard", instructions=instructions, version=version("fireyard"), log_level="WARNING"
    )
    server.agent = tools.agent
    offered: list[tuple[_Tool, ToolAnnotations]] = [
        (tools.create_sandbox, _NON_DESTRUCTIVE),
        (tools.list_sandboxes, _READ_ONLY),
        (tools.run_command, _DESTRUCTIVE),
        (tools.read_file, _READ_ONLY),
        (tools.write_file, _DESTRUCTIVE),
        (tools.fork_sandbox, _NON_DESTRUCTIVE),
        (tools.suspend_sandbox, _NON_DESTRUCTIVE),
        (tools.resume_sandbox, _NON_DESTRUCTIVE),
        (tools.delete_sandbox, _DESTRUCTIVE),
    ]
    for tool, hints in offered:
        server.add_tool(_with_error_text(tool), description=inspect.getdoc(tool), annotations=hints)
    return server


def _with_error_text(tool: _Tool) -> _Tool:
    """Re-raise a `FireyardError` as a `ToolError`, the only error whose text MCP shows."""

    @wraps(tool)
    async def call(**arguments: object) -> object:
        try:
            return await tool(**arguments)
        except FireyardError as error:
            raise ToolError(f"{error.detail} ({error.code})") from error

    return call
