"""The options that say when a sandbox sleeps, is saved and ends."""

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


PauseAfter = Annotated[str | None, _duration("Idle time until it is paused, such as 90s or 10m.")]
SuspendAfter = Annotated[str | None, _duration("Idle time until it is suspended. At first, 6h.")]
DeleteAfter = Annotated[str | None, _duration("Idle time until it is deleted, such as 30d.")]
Wake = Annotated[bool | None, typer.Option(help="Whether activity resumes it. At first, it does.")]
Lifetime = Annotated[str | None, _duration("Time from now until it is deleted, idle or not.")]
CheckpointEvery = Annotated[str | None, _duration("Time between periodic checkpoints.")]


def parse_timing(
    current: "IdlePolicy | None", wake: bool | None, **durations: str | None
) -> "SandboxChanges":
    """Stages that are not given stay as they are in `current`."""
    given = {
        name: parse_seconds(name, text) for name, text in durations.items() if text is not None
    }
    idle = {name: given.pop(name) for name in list(given) if name.endswith("_after")}
    idle |= {} if wake is None else {"wake": wake}
    whole_policy = {"idle": (current.model_dump() if current else {}) | idle} if idle else {}
    return cast("SandboxChanges", {**given, **whole_policy})


def parse_seconds(name: str, text: str) -> int | None:
    if (text := text.strip().lower()) == "never":
        return None
    if match := _DURATION.fullmatch(text):
        return int(match[1]) * _SECONDS_IN[match[2]]
    option = "--" + name.replace("_", "-")
    raise typer.BadParameter("write it like 90s, 10m, 6h or 30d; or `never`", param_hint=option)


def parse_time(name: str, text: str, ago: bool = False) -> datetime:
    """A date, perhaps with a time; or a length of time from now."""
    try:
        if "-" in text:
            return datetime.fromisoformat(text.strip()).astimezone()
        if seconds := parse_seconds(name, text):
            return datetime.now(UTC) + timedelta(seconds=-seconds if ago else seconds)
    except (ValueError, OverflowError, typer.BadParameter):
        pass
    raise typer.BadParameter("write it like 6h, 3d or 2031-05-01T18:00Z", param_hint=f"--{name}")
