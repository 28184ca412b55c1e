"""MCP agents in one project, through the protocol's own client."""

from mcp import Client
from mcp.types import Implementation

from fireyard import AsyncClient
from fireyard.cli.mcp.file_tools import FileTools
from fireyard.cli.mcp.folders import AllowedFolders
from fireyard.cli.mcp.server import create_server
from fireyard.cli.mcp.tools import Tools


async def call(client, tool, arguments, program="editor", name=None, **settings):
    """Make one call in a new session of a new server."""
    tools = Tools(client, "base", settings, name)
    server = create_server(tools, FileTools(tools.agent, AllowedFolders([], [])), "1m", True)
    async with Client(server, client_info=Implementation(name=program, version="1")) as session:
        return await session.call_tool(tool, arguments)


async def listed(client, **setup):
    result = await call(client, "list_sandboxes", {}, **setup)
    return [sandbox["sandbox_id"] for sandbox in result.structured_content["sandboxes"]]


async def test_an_agent_reaches_only_its_own_sandboxes(control, monkeypatch, tmp_path):
    client = control.client
    other_key = AsyncClient(control.url, (await client.create_key("other")).key)
    made = (await call(client, "create_sandbox", {})).structured_content["sandbox_id"]

    assert await listed(client) == [made]
    assert await listed(other_key) == []
    assert await listed(client, program="chat") == []
    assert await listed(client, network={"allow": ["pypi"]}) == []
    monkeypatch.chdir(tmp_path)
    refused = await call(client, "delete_sandbox", {"sandbox_id": made})
    assert refused.is_error
    assert "for this agent" in refused.content[0].text


async def test_a_name_shares_sandboxes_and_an_unowned_sandbox_is_for_every_agent(control):
    unowned = await control.create(metadata={"made-by": "mcp"})
    await control.create()
    made = await call(control.client, "create_sandbox", {}, name="team")

    shared = await listed(control.client, program="chat", name="team")

    assert shared == [made.structured_content["sandbox_id"], unowned.id]
    assert await listed(control.client) == [unowned.id]
