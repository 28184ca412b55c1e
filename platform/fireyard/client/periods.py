"""Periods of time, as the API's parameters."""

from datetime import datetime


def period(since: datetime | None, until: datetime | None = None) -> dict[str, str]:
    """Return the parameters for the times that are given. A naive time is local time."""
    times = {"since": since, "until": until}
    return {name: time.astimezone().isoformat() for name, time in times.items() if time}
