"""`fireyard approval`."""

from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import aligned, cell, printable_lines, show, show_table
from fireyard.cli.options import AsJson, new_group

app = new_group("Answer the requests that a network policy holds for approval.")

ApprovalId = Annotated[
    str, typer.Argument(metavar="ID", help="The approval's id, from `fireyard approval list`.")
]

_BODY_WIDTH = 60


@app.command("list")
def list_approvals(
    sandbox: Annotated[str | None, typer.Option(help="List only this sandbox's requests.")] = None,
    include_closed: Annotated[
        bool, typer.Option("--all", help="Also list approvals that are no longer pending.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """List the requests that wait for an answer, newest first."""
    found = fireyard.Client().approvals.list(sandbox=sandbox, include_closed=include_closed)
    shown = found if as_json else map(_with_short_body, found)
    show_table(shown, "id status sandbox expires_at method url body", as_json)


@app.command("show")
def show_approval(approval_id: ApprovalId, as_json: AsJson = False) -> None:
    """Show a held request, with its headers and some of its body."""
    approval = fireyard.Client().approvals.get(approval_id)
    if as_json:
        return show(approval, as_json)
    facts = [[name, cell(value)] for name, value in approval if name not in ("headers", "body")]
    headers = [f"{cell(name)}: {cell(value)}" for name, value in approval.headers]
    return print(aligned(facts), "", *headers, "", printable_lines(approval.body), sep="\n")


@app.command()
def allow(
    approval_id: ApprovalId,
    remember: Annotated[
        bool,
        typer.Option(
            "--remember",
            help="Also allow this sandbox's later requests with the same method, host and path.",
        ),
    ] = False,
) -> None:
    """Send a held request."""
    print(fireyard.Client().approvals.allow(approval_id, remember=remember).status)


@app.command()
def deny(approval_id: ApprovalId) -> None:
    """Drop a held request. The sandbox gets a 403 response."""
    print(fireyard.Client().approvals.deny(approval_id).status)


def _with_short_body(approval: "fireyard.Approval") -> "fireyard.Approval":
    ellipsis = "..." if len(approval.body) > _BODY_WIDTH else ""
    return approval.model_copy(update={"body": approval.body[:_BODY_WIDTH] + ellipsis})
