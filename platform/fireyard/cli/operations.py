"""The commands for oversight: sandbox events, quarantine, the audit log and usage."""

from itertools import islice
from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import show, show_table
from fireyard.cli.options import AsJson, Host, SandboxId
from fireyard.cli.tenancy import Organisation
from fireyard.cli.timing import parse_time

Last = Annotated[
    int, typer.Option("--last", "-n", min=1, help="How many of the newest entries to show.")
]
Time = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="A date such as 2031-05-01, or a time ago such as 7d."),
]


def events(sandbox_id: SandboxId, last: Last = 1000, as_json: AsJson = False) -> None:
    """Show a sandbox's history, oldest first."""
    newest = list(islice(fireyard.Client().list_events(sandbox_id), last))
    show_table(reversed(newest), "at kind detail", as_json)


def quarantine(
    sandbox_id: SandboxId,
    reason: Annotated[str, typer.Option(help="Why. The sandbox's owner can read the reason.")],
    as_json: AsJson = False,
) -> None:
    """Isolate a sandbox, and save it as evidence. For admins.

    Cuts the sandbox's network, pauses the sandbox, and prints the id of the checkpoint that holds
    the evidence. Undo it with `fireyard sandbox release`.
    """
    quarantined = fireyard.Client().quarantine(sandbox_id, reason)
    if as_json:
        show(quarantined, as_json)
    elif quarantined.quarantine and quarantined.quarantine.checkpoint:
        print(quarantined.quarantine.checkpoint)


def release(sandbox_id: SandboxId) -> None:
    """Lift a sandbox's quarantine. For admins."""
    print(fireyard.Client().release(sandbox_id).state)


def sandboxes(host: Host, as_json: AsJson = False) -> None:
    """List every organisation's sandboxes on a host.

    The sandboxes with the most denials among their latest 1,000 egress decisions come first.
    """
    found = sorted(fireyard.Client().list_hosted(host), key=lambda box: -box.refused_egress)
    columns = "id organisation project state template memory_mib refused_egress saved_at"
    show_table(found, columns, as_json)


def discard(
    host: Host,
    vm: Annotated[
        str, typer.Argument(help="The VM's id, from UNKNOWN_VMS in `fireyard fleet status`.")
    ],
) -> None:
    """Destroy a VM that the database has no record of.

    The VM's disk is deleted permanently.
    """
    fireyard.Client().discard_unknown_vm(host, vm)


def audit(
    key: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="Show only the changes that the API key with this id made."
        ),
    ] = None,
    last: Last = 100,
    as_json: AsJson = False,
) -> None:
    """Show the audit log, oldest first. For admins.

    The log records changes to the fleet, tenancy, credentials and templates.
    """
    newest = list(islice(fireyard.Client().list_audit(key=key), last))
    columns = "at organisation key_name key_id action outcome path body"
    show_table(reversed(newest), columns, as_json)


def usage(
    organisation: Organisation = None,
    since: Time = None,
    until: Time = None,
    as_json: AsJson = False,
) -> None:
    """Show an organisation's usage over a period."""
    used = fireyard.Client().usage(
        organisation,
        since=parse_time("since", since, ago=True) if since else None,
        until=parse_time("until", until, ago=True) if until else None,
    )
    show(used, as_json)
