"""`fireyard volume`."""

from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import show, show_table
from fireyard.cli.options import AsJson, new_group

app = new_group("Disks that outlive sandboxes. Mount one with --volume NAME:PATH.")


@app.command()
def create(
    name: str,
    size_mib: Annotated[int | None, typer.Option(help="By default, 1024.")] = None,
    as_json: AsJson = False,
) -> None:
    """Make an empty volume."""
    show(fireyard.Client().volumes.create(name, size_mib=size_mib), as_json)


@app.command()
def clone(original: str, name: str, as_json: AsJson = False) -> None:
    """Make a volume with what another held when it was last saved."""
    show(fireyard.Client().volumes.clone(original, name), as_json)


@app.command("list")
def list_volumes(as_json: AsJson = False) -> None:
    """List the project's volumes."""
    found = fireyard.Client().volumes.list()
    show_table(found, "name size_mib stored_bytes writer readers saved_at", as_json)


@app.command("show")
def show_volume(name: str, as_json: AsJson = False) -> None:
    """Show one volume."""
    show(fireyard.Client().volumes.get(name), as_json)


@app.command()
def save(name: str, as_json: AsJson = False) -> None:
    """Make all that has been written to a volume durable. Its sandbox carries on."""
    show(fireyard.Client().volumes.save(name), as_json)


@app.command()
def delete(name: str) -> None:
    """Delete a volume, with all that is on it."""
    fireyard.Client().volumes.delete(name)
