"""`fireyard pool`: warm pools of VMs that are started in advance."""

import re
from typing import TYPE_CHECKING, Annotated, cast

import typer

import fireyard
from fireyard.cli import options
from fireyard.cli.display import show, show_table
from fireyard.cli.options import AsJson, new_group

if TYPE_CHECKING:
    from fireyard.client.fleet import PoolOptions

app = new_group("Manage warm pools of pre-started VMs. For operators.")

PoolName = Annotated[str, typer.Argument(help="The pool's name.")]

_COLUMNS = "name template checkpoint min_size max_size target ready starting hits misses problem"
_EXAMPLE = "'mon-fri 08:00-18:00 Europe/Paris=50'"
_SCHEDULE = re.compile(
    r"(?:(?P<days>[a-zA-Z,-]+)\s+)?(?P<start>\d\d?:\d\d)-(?P<end>\d\d?:\d\d)"
    r"(?:\s+(?P<time_zone>[^\s=]+))?\s*=\s*(?P<min_size>\d{1,9})",
    re.ASCII,
)


@app.command("set")
def set_pool(
    name: PoolName,
    template: Annotated[
        str | None,
        typer.Option(help="The template to start VMs from. Default for a new pool: base."),
    ] = None,
    checkpoint: options.Checkpoint = None,
    vcpus: options.Vcpus = None,
    memory_mib: options.MemoryMib = None,
    disk_mib: options.DiskMib = None,
    min_size: Annotated[
        int | None,
        typer.Option(
            "--min", help="The minimum number of VMs to keep ready. Default for a new pool: 1."
        ),
    ] = None,
    max_size: Annotated[
        int | None,
        typer.Option(
            "--max", help="The maximum number of VMs to keep ready. Default for a new pool: 1000."
        ),
    ] = None,
    schedule: Annotated[
        list[str] | None,
        typer.Option(
            help=f"A weekly window with a higher minimum, like {_EXAMPLE}. "
            "Repeatable; '' removes all windows."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Create a pool, or change the given settings of a pool."""
    pools = fireyard.Client().pools
    schedules = [_parse_schedule(text) for text in schedule or [] if text.strip()]
    given = {
        "template": template,
        "checkpoint": checkpoint,
        "vcpus": vcpus,
        "memory_mib": memory_mib,
        "disk_mib": disk_mib,
        "min_size": min_size,
        "max_size": max_size,
        "schedules": schedules if schedule else None,
    }
    spec = {field: value for field, value in given.items() if value is not None}
    for existing in pools.list():
        if existing.name == name:
            kept = {"min_size", "max_size", "schedules"}
            kept |= set() if checkpoint else {"template", "vcpus", "memory_mib", "disk_mib"}
            kept |= set() if template else {"checkpoint"}
            spec = existing.model_dump(include=kept) | spec
    show(pools.set(name, **cast("PoolOptions", spec)), as_json)


@app.command("list")
def list_pools(as_json: AsJson = False) -> None:
    """List the pools, and how many VMs each has ready."""
    show_table(fireyard.Client().pools.list(), _COLUMNS, as_json)


@app.command("show")
def show_pool(name: PoolName, as_json: AsJson = False) -> None:
    """Show a pool's settings and state."""
    show(fireyard.Client().pools.get(name), as_json)


@app.command("delete")
def delete_pool(name: PoolName) -> None:
    """Delete a pool.

    Sandboxes that came from the pool are not affected.
    """
    fireyard.Client().pools.delete(name)


def _parse_schedule(text: str) -> dict[str, object]:
    from fireyard.model.pools import DAYS

    match = _SCHEDULE.fullmatch(text.strip())
    spans = [
        span.split("-") for span in ((match and match["days"]) or "mon-sun").lower().split(",")
    ]
    if not match or any(len(span) > 2 or not set(span) <= set(DAYS) for span in spans):
        raise typer.BadParameter(f"write it like {_EXAMPLE}", param_hint="--schedule")
    week, days = list(map(str, DAYS)), set[str]()
    for span in spans:
        first, last = week.index(span[0]), week.index(span[-1])
        days |= set((week * 2)[first : first + (last - first) % len(week) + 1])
    return {
        "days": sorted(days, key=week.index),
        "start": match["start"].zfill(5),
        "end": match["end"].zfill(5),
        "time_zone": match["time_zone"] or "UTC",
        "min_size": int(match["min_size"]),
    }
