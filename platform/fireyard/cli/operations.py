"""Timelines, quarantine, the audit log and usage."""

from itertools import islice
from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import show, show_table
from fireyard.cli.options import AsJson, SandboxId
from fireyard.cli.tenancy import Organisation
from fireyard.cli.timing import parse_time

Last = Annotated[int, typer.Option("--last", "-n", min=1, help="How many of the newest to show.")]
Time = Annotated[
    str | None, typer.Option(metavar="TIME", help="Such as 2031-05-01, or 7d for ago.")
]


def events(sandbox_id: SandboxId, last: Last = 1000, as_json: AsJson = False) -> None:
    """Show what has happened to a sandbox, oldest first."""
    newest = list(islice(fireyard.Client().list_events(sandbox_id), last))
    show_table(reversed(newest), "at kind detail", as_json)


def quarantine(
    sandbox_id: SandboxId,
    reason: Annotated[str, typer.Option(help="Its owner can read this.")],
    as_json: AsJson = False,
) -> None:
    """Cut a sandbox's network, pause it, and print the id of the checkpoint that keeps it."""
    held = fireyard.Client().quarantine(sandbox_id, reason)
    if as_json:
        show(held, as_json)
    elif held.quarantine and held.quarantine.checkpoint:
        print(held.quarantine.checkpoint)


def release(sandbox_id: SandboxId) -> None:
    """End a sandbox's quarantine."""
    print(fireyard.Client().release(sandbox_id).state)


def sandboxes(host: str, as_json: AsJson = False) -> None:
    """List every organisation's sandboxes on a host, those most often refused egress first."""
    found = sorted(fireyard.Client().list_hosted(host), key=lambda box: -box.refused_egress)
    columns = "id organisation project state template memory_mib refused_egress saved_at"
    show_table(found, columns, as_json)


def discard(host: str, vm: str) -> None:
    """End a VM that the database has no record of, and remove its disk, for good."""
    fireyard.Client().discard_unknown_vm(host, vm)


def audit(
    key: Annotated[str | None, typer.Option(metavar="ID", help="Only this key's.")] = None,
    last: Last = 100,
    as_json: AsJson = False,
) -> None:
    """Show changes to the fleet, tenancy, credentials and templates, oldest first."""
    newest = list(islice(fireyard.Client().list_audit(key=key), last))
    columns = "at organisation key_name key_id action outcome path body"
    show_table(reversed(newest), columns, as_json)


def usage(
    organisation: Organisation = None,
    since: Time = None,
    until: Time = None,
    as_json: AsJson = False,
) -> None:
    """Show what an organisation has used."""
    used = fireyard.Client().usage(
        organisation,
        since=parse_time("since", since, ago=True) if since else None,
        until=parse_time("until", until, ago=True) if until else None,
    )
    show(used, as_json)
