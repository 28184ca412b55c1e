"""Options and parsers for times: the idle policy, lifetimes and background saves."""

import re
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

if TYPE_CHECKING:
    from fireyard.client.sandbox import SandboxChanges
    from fireyard.model.sandboxes import IdlePolicy

_DURATION = re.compile(r"([0-9]{1,12}) ?([smhd]?)")
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def _duration(meaning: str) -> Any:
    return typer.Option(metavar="TIME|never", help=meaning)


PauseAfter = Annotated[
    str | None, _duration("Pause the sandbox after this idle time, such as 90s or 10m.")
]
SuspendAfter = Annotated[
    str | None,
    _duration("Suspend the sandbox after this idle time. Default for a new sandbox: 6h."),
]
DeleteAfter = Annotated[
    str | None, _duration("Delete the sandbox after this idle time, such as 30d.")
]
Wake = Annotated[
    bool | None,
    typer.Option(help="Whether activity resumes the sandbox. Default for a new sandbox: --wake."),
]
Lifetime = Annotated[
    str | None, _duration("Delete the sandbox after this time from now, idle or not.")
]
CheckpointEvery = Annotated[
    str | None,
    _duration(
        "Save changes this often, to the checkpoint `periodic`. Default for a new sandbox: 5m."
    ),
]

Wait = Annotated[
    str,
    typer.Option(metavar="TIME", help="Queue this long for quota or capacity, such as 5m."),
]
Time = Annotated[
    str | None,
    typer.Option(metavar="TIME", help="A date such as 2031-05-01, or a time ago such as 7d."),
]
Over = Annotated[
    str, typer.Option(metavar="TIME", help="Rates are averages over this period, of up to 5m.")
]


def parse_timing(
    current: "IdlePolicy | None", wake: bool | None, **durations: str | None
) -> "SandboxChanges":
    """Turn the timing options into sandbox settings. Omitted idle stages come from `current`."""
    given = {
        name: parse_seconds(name, text) for name, text in durations.items() if text is not None
    }
    idle = {name: given.pop(name) for name in list(given) if name.endswith("_after")}
    idle |= {} if wake is None else {"wake": wake}
    whole_policy = {"idle": (current.model_dump() if current else {}) | idle} if idle else {}
    return cast("SandboxChanges", {**given, **whole_policy})


def parse_seconds(name: str, text: str) -> int | None:
    """Parse a duration such as `90s` or `6h`. `never` gives None. `name` is the option's name."""
    if (text := text.strip().lower()) == "never":
        return None
    if match := _DURATION.fullmatch(text):
        return int(match[1]) * _SECONDS_IN[match[2]]
    option = "--" + name.replace("_", "-")
    raise typer.BadParameter("write it like 90s, 10m, 6h or 30d; or `never`", param_hint=option)


def parse_time(name: str, text: str, ago: bool = False) -> datetime:
    """Parse an ISO date or time, or a duration from now, which `ago` counts backwards."""
    try:
        if "-" in text:
            return datetime.fromisoformat(text.strip()).astimezone()
        if seconds := parse_seconds(name, text):
            return datetime.now(UTC) + timedelta(seconds=-seconds if ago else seconds)
    except (ValueError, OverflowError, typer.BadParameter):
        pass
    raise typer.BadParameter("write it like 6h, 3d or 2031-05-01T18:00Z", param_hint=f"--{name}")
