"""`fireyard volume`: disks that outlive sandboxes."""

from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import show, show_table
from fireyard.cli.options import AsJson, new_group

app = new_group("Manage volumes: disks that outlive sandboxes.")

Volume = Annotated[str, typer.Argument(help="The volume's name or id.")]
NewName = Annotated[str, typer.Argument(help="A name for the new volume.")]


@app.command()
def create(
    name: NewName,
    size_mib: Annotated[
        int | None, typer.Option(help="The volume's size in MiB. Default: 1024.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Create an empty volume.

    Mount it with `fireyard sandbox create --volume NAME:PATH`.
    """
    show(fireyard.Client().volumes.create(name, size_mib=size_mib), as_json)


@app.command()
def clone(original: Volume, name: NewName, as_json: AsJson = False) -> None:
    """Create a copy of a volume, as of its last save."""
    show(fireyard.Client().volumes.clone(original, name), as_json)


@app.command("list")
def list_volumes(as_json: AsJson = False) -> None:
    """List the project's volumes."""
    found = fireyard.Client().volumes.list()
    show_table(found, "name size_mib stored_bytes writer readers saved_at", as_json)


@app.command("show")
def show_volume(name: Volume, as_json: AsJson = False) -> None:
    """Show a volume, and the sandboxes that have it mounted."""
    show(fireyard.Client().volumes.get(name), as_json)


@app.command()
def save(name: Volume, as_json: AsJson = False) -> None:
    """Save everything written to a volume so far.

    The sandbox that writes to the volume keeps running.
    """
    show(fireyard.Client().volumes.save(name), as_json)


@app.command()
def delete(name: Volume) -> None:
    """Delete a volume and its data permanently."""
    fireyard.Client().volumes.delete(name)
