"""`fireyard mcp`: sandboxes as an agent's tools."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from fireyard.cli import options
from fireyard.cli.display import tell
from fireyard.cli.timing import parse_seconds

_SUSPEND_AFTER_SECONDS = 15 * 60


def mcp(
    template: Annotated[
        str, typer.Option(help="The template to use if the agent names no template.")
    ] = "base",
    folder: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="A local folder that the agent may copy files from and to. Repeatable.",
        ),
    ] = None,
    read_only_folder: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True,
            file_okay=False,
            help="A local folder that the agent may only copy files from. Repeatable.",
        ),
    ] = None,
    vcpus: options.Vcpus = None,
    memory_mib: options.MemoryMib = None,
    disk_mib: options.DiskMib = None,
    volume: options.Volume = None,
    network: options.Network = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    ask: options.Ask = None,
    ask_seconds: options.AskSeconds = None,
    passthrough: options.Passthrough = None,
    credential: options.Credential = None,
    history: options.History = False,
    delete_after: Annotated[
        str, typer.Option(metavar="TIME", help="Delete a sandbox after this idle time.")
    ] = "24h",
    agent: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A name for the agent. Servers with the same name share their sandboxes.",
        ),
    ] = None,
) -> None:
    """Run an MCP server that gives an agent sandboxes.

    The server speaks the Model Context Protocol on stdin and stdout. The size, volume, network,
    credential, --history and --delete-after options apply to every sandbox that the agent creates,
    and the agent cannot change them.
    """
    if find_spec("mcp") is None:
        tell("fireyard: install Fireyard with its `mcp` extra. In a clone: pip install '.[mcp]'")
        raise typer.Exit(1)
    from fireyard.cli.mcp.file_tools import FileTools
    from fireyard.cli.mcp.folders import AllowedFolders
    from fireyard.cli.mcp.server import create_server
    from fireyard.cli.mcp.tools import Tools
    from fireyard.client.platform import AsyncClient
    from fireyard.client.sandbox import SandboxOptions
    from fireyard.model.limits import IDLE_SECONDS

    idle_seconds = parse_seconds("delete_after", delete_after)
    if not idle_seconds or idle_seconds > IDLE_SECONDS:
        hint = "give a time from 1s to 3650d, since an agent may forget its sandboxes"
        raise typer.BadParameter(hint, param_hint="--delete-after")
    settings: SandboxOptions = {
        "vcpus": vcpus,
        "memory_mib": memory_mib,
        "disk_mib": disk_mib,
        "volumes": options.parse_mounts(volume),
        "network": options.parse_network(network, allow, deny, ask, passthrough, ask_seconds),
        "credentials": options.parse_names(credential),
        "history": history or None,
        "idle": {"suspend_after": _SUSPEND_AFTER_SECONDS, "delete_after": idle_seconds},
    }
    tools = Tools(AsyncClient(), template, settings, agent or None)
    files = FileTools(tools.agent, AllowedFolders(folder or [], read_only_folder or []))
    create_server(tools, files, delete_after, history).run("stdio")
