"""The `fireyard sandbox` commands for outbound traffic and exposed ports."""

import shlex
from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import show, show_table, tell
from fireyard.cli.options import AsJson, SandboxId

Port = Annotated[int, typer.Argument(min=1, max=65535, help="The port inside the sandbox.")]


def egress(
    sandbox_id: SandboxId,
    refused: Annotated[bool, typer.Option("--refused", help="List only denials.")] = False,
    suggest: Annotated[
        bool,
        typer.Option(
            "--suggest", help="Print the smallest policy that would have allowed all the traffic."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the outbound traffic that was allowed or denied.

    Each line names the rule of the network policy that decided. The oldest line is first.
    """
    if suggest:
        return _show_policy(fireyard.Client().suggest_network(sandbox_id), as_json)
    found = fireyard.Client().list_egress(sandbox_id, allowed=False if refused else None)
    return show_table(
        found, "at is_allowed protocol host port method path credentials count rule", as_json
    )


def expose(
    sandbox_id: SandboxId,
    port: Port,
    public: Annotated[
        bool, typer.Option("--public", help="Let anyone who has the URL connect, with no token.")
    ] = False,
    keep_host: Annotated[
        bool,
        typer.Option("--keep-host", help="Give the server the URL's host name, not `localhost`."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Make a sandbox's port reachable, and print its URL.

    The port must serve HTTP or WebSocket. The URL includes the port's token.
    """
    exposed = fireyard.Sandbox.connect(sandbox_id).ports.expose(
        port, public=public, keep_host=keep_host
    )
    if as_json:
        return show(exposed, as_json)
    headers = " ".join(f"-H '{name}: {value}'" for name, value in exposed.headers.items())
    if exposed.link:
        print(exposed.link)
    return tell(f'Through the API\'s address: curl {headers} "$FIREYARD_URL"')


def unexpose(sandbox_id: SandboxId, port: Port) -> None:
    """Close an exposed port, and invalidate its token."""
    fireyard.Sandbox.connect(sandbox_id).ports.close(port)


def ports(sandbox_id: SandboxId, as_json: AsJson = False) -> None:
    """List a sandbox's exposed ports."""
    show_table(fireyard.Sandbox.connect(sandbox_id).ports.list(), "port public link", as_json)


def _show_policy(policy: "fireyard.NetworkPolicy", as_json: bool) -> None:
    if as_json:
        show(policy, as_json)
    else:
        lines = [f"--allow {shlex.quote(entry)}" for entry in policy.allow]
        print(" \\\n".join(lines) or "--network none")
