"""The commands for oversight: sandbox events, quarantine, the audit log and usage."""

from contextlib import suppress
from itertools import islice
from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import cell, show, show_table
from fireyard.cli.options import AsJson, Host, SandboxId
from fireyard.cli.spreadsheet import write_csv
from fireyard.cli.tenancy import Organisation
from fireyard.cli.timing import Time, parse_time

_METERS = "starts sandbox_hours vcpu_hours memory_gib_hours stored_gib_hours"

Last = Annotated[
    int, typer.Option("--last", "-n", min=1, help="How many of the newest entries to show.")
]


def events(sandbox_id: SandboxId, last: Last = 1000, as_json: AsJson = False) -> None:
    """Show a sandbox's history, oldest first."""
    newest = list(islice(fireyard.Client().list_events(sandbox_id), last))
    show_table(reversed(newest), "at kind detail", as_json)


def follow_events(
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing new events, until Ctrl-C.")
    ] = False,
    since: Time = None,
    cursor: Annotated[
        str | None, typer.Option(help="Start after the event with this cursor, from --json.")
    ] = None,
    sandbox: Annotated[
        str | None, typer.Option(metavar="ID", help="Show only this sandbox's events.")
    ] = None,
    every: Annotated[
        bool, typer.Option("--all", help="Show every organisation's events. For operators.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Show the lifecycle events of all your sandboxes, oldest first.

    With neither --since nor --cursor, --follow starts now. Without --follow, the default is the
    last hour.
    """
    since = since or (None if follow or cursor else "1h")
    found = fireyard.Client().events(
        cursor=cursor,
        since=parse_time("since", since, ago=True) if since else None,
        follow=follow,
        sandbox=sandbox,
        all_organisations=every,
    )
    with suppress(KeyboardInterrupt):
        for event in found:
            owner = f"{event.organisation}/{event.project}"
            cells = (event.at, event.sandbox, f"{event.kind:<15}", owner, event.detail)
            line = event.model_dump_json() if as_json else "  ".join(map(cell, cells)).rstrip()
            print(line, flush=True)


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

    REFUSED_EGRESS counts the denials among a sandbox's latest 1,000 egress decisions, however old.
    To see who is being denied now, run `fireyard fleet top --sort denied`.
    """
    found = sorted(fireyard.Client().list_hosted(host), key=lambda box: -box.refused_egress)
    columns = "id organisation project state template memory_mib refused_egress saved_at"
    show_table(found, columns, as_json)


def discard(
    host: Host,
    vm: Annotated[
        str, typer.Argument(help="The VM's id, from an alert in `fireyard fleet status`.")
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
    every: Annotated[
        bool, typer.Option("--all", help="Show every organisation. For operators.")
    ] = False,
    since: Time = None,
    until: Time = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the usage of one organisation, or of all, over a period."""
    if (every and organisation) or (as_csv and as_json):
        raise typer.BadParameter("give at most one of --org and --all, and one of --csv and --json")
    client = fireyard.Client()
    period = {
        name: parse_time(name, text, ago=True)
        for name, text in {"since": since, "until": until}.items()
        if text
    }
    used = list(client.list_usage(**period)) if every else [client.usage(organisation, **period)]
    if as_csv:
        write_csv(used, f"organisation since until {_METERS}")
    elif every:
        show_table(used, f"organisation {_METERS}", as_json)
    else:
        show(used[0], as_json)
