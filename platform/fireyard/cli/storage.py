"""`fireyard storage`: checking the object store."""

from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import cell, show, tell
from fireyard.cli.options import AsJson, new_group

app = new_group("Check the object store. Needs an operator's key.")

_DEPENDANTS = ("sandboxes", "checkpoints", "steps", "volumes", "templates")


@app.command()
def verify(
    quick: Annotated[
        bool,
        typer.Option("--quick", help="Read only the objects whose size or version has changed."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check that every stored object exists and is intact.

    Each damaged object is listed with the sandboxes, checkpoints, steps, volumes and templates that
    need it. The exit code is 1 if there is any.
    """
    check = fireyard.Client().verify_storage(quick=quick)
    if as_json:
        show(check, as_json)
    else:
        for damage in check.damage:
            print(f"{damage.key}: {damage.problem}")
            needed_by = {kind: found for kind in _DEPENDANTS if (found := getattr(damage, kind))}
            for kind, found in needed_by.items():
                print(f"  {kind}: {cell(found)}")
            if not needed_by:
                print("  No sandbox, checkpoint, volume or template needs it now.")
        size = f"{check.bytes / 1e6:,.1f} MB"
        print(f"Checked {check.objects} objects ({size}): {len(check.damage)} damaged.")
    if check.damage:
        tell("To repair the damage, follow runbooks/damaged-objects.md.")
        raise typer.Exit(1)
