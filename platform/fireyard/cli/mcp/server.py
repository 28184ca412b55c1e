"""The MCP server, which registers the tools and reports their errors."""

import inspect
from collections.abc import Awaitable, Callable
from functools import wraps
from importlib.metadata import version
from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, Tool, ToolAnnotations

from fireyard.cli.mcp.file_tools import FileTools
from fireyard.cli.mcp.history_tools import HistoryTools
from fireyard.cli.mcp.ownership import Agent
from fireyard.cli.mcp.tools import Tools
from fireyard.model.errors import FireyardError

_Tool = Callable[..., Awaitable[object]]

_READ_ONLY = ToolAnnotations(read_only_hint=True)
_NON_DESTRUCTIVE = ToolAnnotations(destructive_hint=False)
_DESTRUCTIVE = ToolAnnotations(destructive_hint=True)


class _Server(MCPServer):
    """Rejects unknown arguments, and records the client program for the agent's name."""

    agent: Agent

    async def list_tools(self) -> list[Tool]:
        tools = await super().list_tools()
        for tool in tools:
            tool.input_schema["additionalProperties"] = False
        return tools

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        if context is not None and (client := context.session.client_params):
            self.agent.program = client.client_info.name
        for tool in await self.list_tools():
            known = tool.input_schema["properties"]
            if tool.name == name and (unknown := arguments.keys() - known):
                raise ToolError(
                    f"{name} has no argument {min(unknown)[:100]!r}. "
                    f"Its arguments are: {', '.join(known) or 'none'}."
                )
        return await super().call_tool(name, arguments, context)


def create_server(
    tools: Tools, files: FileTools, delete_after: str, has_history: bool
) -> MCPServer:
    """Build the MCP server. `delete_after` is the idle time that the agent is told."""
    instructions = (
        "A sandbox is a Linux microVM that keeps its files and processes between calls. Delete "
        "each sandbox when you are done with it. A sandbox that is unused for "
        f"{delete_after} is deleted automatically."
    )
    if files.folders:
        instructions += f" You may copy files from and to these local folders: {files.folders}."
    server = _Server(
        "fireyard", instructions=instructions, version=version("fireyard"), log_level="WARNING"
    )
    server.agent = tools.agent
    past = HistoryTools(tools.agent)
    offered: list[tuple[_Tool, ToolAnnotations]] = [
        (tools.create_sandbox, _NON_DESTRUCTIVE),
        (tools.list_sandboxes, _READ_ONLY),
        (tools.list_templates, _READ_ONLY),
        (tools.run_command, _DESTRUCTIVE),
        (past.list_commands, _READ_ONLY),
        (files.read_file, _READ_ONLY),
        (files.write_file, _DESTRUCTIVE),
        (files.edit_file, _DESTRUCTIVE),
        (files.view_image, _READ_ONLY),
        (tools.expose_port, _NON_DESTRUCTIVE),
        (tools.create_checkpoint, _NON_DESTRUCTIVE),
        (tools.list_checkpoints, _READ_ONLY),
        (tools.rollback_sandbox, _DESTRUCTIVE),
        (tools.fork_sandbox, _NON_DESTRUCTIVE),
        (tools.suspend_sandbox, _NON_DESTRUCTIVE),
        (tools.resume_sandbox, _NON_DESTRUCTIVE),
        (tools.delete_sandbox, _DESTRUCTIVE),
    ]
    if has_history:
        offered += [(past.list_steps, _READ_ONLY), (past.diff_steps, _READ_ONLY)]
        offered += [(past.bisect_steps, _NON_DESTRUCTIVE)]
    if files.folders:
        offered += [(files.upload_files, _DESTRUCTIVE), (files.download_files, _DESTRUCTIVE)]
    for tool, hints in offered:
        server.add_tool(_with_error_text(tool), description=inspect.getdoc(tool), annotations=hints)
    return server


def _with_error_text(tool: _Tool) -> _Tool:
    """Re-raise an expected error as a `ToolError`, the only error whose text MCP shows."""

    @wraps(tool)
    async def call(**arguments: object) -> object:
        try:
            return await tool(**arguments)
        except FireyardError as error:
            raise ToolError(f"{error.detail} ({error.code})") from error
        except OSError as error:
            raise ToolError(str(error)) from error

    return call
