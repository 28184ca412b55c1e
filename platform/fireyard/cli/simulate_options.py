"""Parsers that turn the options of `fireyard fleet simulate` into the simulator's inputs.

Import this module only when the command runs, because the simulator is slow to load.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import typer
from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_snake

from fireyard.cli.options import parse_pairs
from fireyard.cli.pools import _parse_schedule
from fireyard.cli.timing import parse_seconds
from fireyard.model.pools import PoolSchedule
from fireyard.planning.policy import ScalingPolicy
from fireyard.simulation.clock import Clock
from fireyard.simulation.host_types import (
    DEFAULT_MAX_SANDBOXES,
    DEFAULT_SANDBOX_MIB,
    HOST_TYPES,
    HostType,
)
from fireyard.simulation.scenario import HostFloor, Scenario

Settings = TypeVar("Settings", bound=BaseModel)

MOST_COMPARED = 20

_COMPARED_OPTIONS = ("min_hosts", "max_hosts", "pool_min", "pool_max")
_FLOOR = re.compile(r"(.+?)\.\.(.+?)=\s*([0-9]{1,9})")
_TIME_OF_DAY = re.compile(r"([01]?[0-9]|2[0-4]):([0-5][0-9])")
_FLOOR_EXAMPLES = "11:30..14:00=12, 2h..5h=12 or 2031-05-01T11:30Z..2031-05-01T14:00Z=12"


class Variant(NamedTuple):
    """The inputs of one run of a comparison."""

    name: str
    scenario: Scenario
    policy: ScalingPolicy


def from_options(model: type[Settings], hint: str | None = None, /, **options: object) -> Settings:
    """Validate the options that were given. An error names `hint`, or else the bad option."""
    try:
        return model(**{name: value for name, value in options.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = "".join(map(str, problem["loc"][:1]))
        message = problem["msg"].removeprefix("Value error, ")
        if hint:
            message = f"{name}: {message}" if name else message
        raise typer.BadParameter(message, param_hint=hint or as_option(name) or None) from None


def as_option(name: str) -> str:
    """Return the option for a field's name."""
    return name and f"--{name.replace('_', '-')}"


def parse_policy(settings: list[str] | None, boot_seconds: float | None) -> ScalingPolicy:
    """Parse the values of --set."""
    values: dict[str, object] = {"host_boot_seconds": boot_seconds}
    for written, value in parse_pairs(settings, "--set").items():
        values[_setting_named(written, [*ScalingPolicy.model_fields], "--set")] = value
    return from_options(ScalingPolicy, "--set" if settings else "--boot-seconds", **values)


def parse_comparison(text: str, scenario: Scenario, policy: ScalingPolicy) -> list[Variant]:
    """Parse the NAME=VALUE,VALUE of --compare."""
    ((written, listed),) = parse_pairs([text], "--compare").items()
    name = _setting_named(written, [*ScalingPolicy.model_fields, *_COMPARED_OPTIONS], "--compare")
    values = [value.strip() for value in listed.split(",")]
    if len(values) > MOST_COMPARED:
        raise typer.BadParameter(f"the limit is {MOST_COMPARED} values", param_hint="--compare")
    variants = []
    for value in values:
        variant = Variant(f"{name}={value}", scenario, policy)
        if name in _COMPARED_OPTIONS:
            number = int(value) if re.fullmatch("[0-9]{1,9}", value) else value
            changed = from_options(Scenario, "--compare", **dict(scenario) | {name: number})
            variants.append(variant._replace(scenario=changed))
        else:
            tuned = from_options(ScalingPolicy, "--compare", **dict(policy) | {name: value})
            variants.append(variant._replace(policy=tuned))
    return variants


def parse_host_type(name: str) -> HostType:
    """Parse --instance-type."""
    if host_type := HOST_TYPES.get(name.strip().lower()):
        return host_type
    raise typer.BadParameter(
        f"{name!r} is not one of {', '.join(HOST_TYPES)}. For another type, give "
        "--host-memory-mib and --host-price",
        param_hint="--instance-type",
    )


def count_slots(host_mib: int | None, sandbox_mib: float | None, most: int | None) -> int | None:
    """Return how many sandboxes fit on a host, or None if the options do not say."""
    if host_mib is None:
        return most
    sandbox_mib = sandbox_mib or DEFAULT_SANDBOX_MIB
    if sandbox_mib > host_mib:
        raise typer.BadParameter(
            f"a sandbox of {sandbox_mib:,.0f} MiB does not fit on a host of {host_mib:,} MiB"
        )
    return min(int(host_mib // sandbox_mib), DEFAULT_MAX_SANDBOXES if most is None else most)


def parse_start(text: str) -> Clock:
    """Parse --start."""
    if start := _parse_date(text):
        return Clock.at_unix_time(start.timestamp())
    raise typer.BadParameter("write it like 2031-05-01T09:00Z", param_hint="--start")


def parse_pool_schedule(text: str) -> PoolSchedule:
    """Parse one --pool-schedule, which is written as for `fireyard pool set --schedule`."""
    try:
        return from_options(PoolSchedule, "--pool-schedule", **_parse_schedule(text))
    except typer.BadParameter as error:
        raise typer.BadParameter(error.message, param_hint="--pool-schedule") from None


def parse_floor(text: str, clock: Clock, length_seconds: int) -> HostFloor:
    """Parse one --floor, for a simulation of this length."""
    if not (match := _FLOOR.fullmatch(text.strip())):
        raise _bad_floor(f"write {text!r} like {_FLOOR_EXAMPLES}")
    start = _parse_moment(match[1].strip(), clock, not_before=0)
    end = _parse_moment(match[2].strip(), clock, not_before=start + 1)
    if end <= start:
        raise _bad_floor(f"{text!r} must end after it starts")
    if end <= 0 or start >= length_seconds:
        raise _bad_floor(
            f"{text!r} is outside the simulation, which runs from {clock.label(0)} to "
            f"{clock.label(length_seconds)} UTC"
        )
    return HostFloor(hosts=int(match[3]), from_seconds=start, until_seconds=end)


def _parse_moment(text: str, clock: Clock, not_before: int) -> int:
    """Return the seconds from the start of the simulation."""
    if match := _TIME_OF_DAY.fullmatch(text):
        since_midnight = int(match[1]) * 3600 + int(match[2]) * 60
        return clock.next_time_of_day(since_midnight, not_before)
    if "-" in text and (moment := _parse_date(text)):
        if not clock.has_dates:
            raise _bad_floor(f"{text!r} is a date, but the demand has no dates. Add --start")
        return round((moment - clock.start).total_seconds())
    with suppress(typer.BadParameter):
        # A bare number could mean an hour of the day, or seconds.
        seconds = None if text.isdecimal() and text != "0" else parse_seconds("floor", text)
        if seconds is not None:
            return seconds
    raise _bad_floor(f"{text!r} is not a time; write it like {_FLOOR_EXAMPLES}")


def _parse_date(text: str) -> datetime | None:
    """Parse an ISO time. As in a trace, a time with no offset is UTC."""
    with suppress(ValueError):
        moment = datetime.fromisoformat(text.strip())
        if 1970 <= moment.year < 9999:
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None


def _bad_floor(message: str) -> typer.BadParameter:
    return typer.BadParameter(message, param_hint="--floor")


def _setting_named(written: str, known: list[str], option: str) -> str:
    """Accept a setting as the docs, the stack file or the environment spells it."""
    name = to_snake(written.strip().removeprefix("autoscaling.")).removeprefix("fireyard_")
    if name not in known:
        raise typer.BadParameter(f"{written!r} is not one of {', '.join(known)}", param_hint=option)
    return name
