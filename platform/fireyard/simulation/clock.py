"""The calendar time of a simulation, which schedules read and the output shows."""

from datetime import UTC, datetime, timedelta

from fireyard.model.fields import Model

_SOME_MONDAY = datetime(2001, 1, 1, tzinfo=UTC)
_DAY_SECONDS = 86_400


class Clock(Model):
    """When a simulation starts, in UTC. A simulation without dates starts on a Monday."""

    start: datetime = _SOME_MONDAY
    has_dates: bool = False

    @classmethod
    def at_time_of_day(cls, seconds: float) -> "Clock":
        """Return a clock without dates that starts this long after a midnight."""
        return cls(start=_SOME_MONDAY + timedelta(seconds=round(seconds) % _DAY_SECONDS))

    @classmethod
    def at_unix_time(cls, seconds: float) -> "Clock":
        """Return a clock that starts at this date and time."""
        return cls(start=datetime.fromtimestamp(round(seconds), UTC), has_dates=True)

    def at(self, seconds: float) -> datetime:
        """Return the time when the simulation has run for this long."""
        return self.start + timedelta(seconds=seconds)

    def label(self, seconds: float) -> str:
        """Format that time for people, with the date or else the day of the week."""
        return f"{self.at(seconds):{'%Y-%m-%d' if self.has_dates else '%a'} %H:%M}"

    def round_down(self, seconds: int, step: int) -> int:
        """Return the last moment, up to `seconds`, that is a multiple of `step` on this clock."""
        return seconds - round(self.at(seconds).timestamp()) % step

    def next_time_of_day(self, since_midnight: int, not_before: int) -> int:
        """Return the first moment, from `not_before`, at which the clock shows this time."""
        ahead = since_midnight - round(self.at(not_before).timestamp())
        return not_before + ahead % _DAY_SECONDS
