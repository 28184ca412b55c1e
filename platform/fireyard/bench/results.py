"""The results of a run. The field names are the JSON output of `fireyard bench`."""

from collections.abc import Callable, Iterator, Sequence

from pydantic import computed_field

from fireyard.model.fields import Model


class Figure(Model):
    """A baseline's name and measured value."""

    name: str
    value: float


def figure(
    name: str, samples: Sequence[float], summary: Callable[[Sequence[float]], float]
) -> Figure | None:
    """Summarise a baseline's samples, or return None if the baseline was not measured."""
    return Figure(name=name, value=summary(samples)) if samples else None


class Row(Model):
    """One measurement, with its baseline and its target."""

    measure: str
    value: float
    unit: str
    baseline: Figure | None = None
    at_most: float | None = None
    at_least: float | None = None
    """The targets apply to `ratio`, or to `value` if `needs_baseline` is false."""
    needs_baseline: bool = True
    is_emulated: bool = False
    """The time includes work in a guest that runs under software emulation."""
    failures: int = 0
    """Measured requests that failed. Any failure misses the target."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ratio(self) -> float | None:
        """The value divided by the baseline, if there is a baseline."""
        return self.value / self.baseline.value if self.baseline and self.baseline.value else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_met(self) -> bool | None:
        """Whether the target is met. None if there is no target, or no baseline to judge by."""
        if self.failures:
            return False
        judged = self.ratio if self.needs_baseline else self.value
        if judged is not None and self.at_most is not None:
            return judged <= self.at_most
        if judged is not None and self.at_least is not None:
            return judged >= self.at_least
        return None


class BenchReport(Model):
    """All the rows of a run, and why any suite was skipped or failed."""

    machine: str
    is_quick: bool
    rows: list[Row]
    not_measured: dict[str, str]
    failed: dict[str, str]

    @property
    def missed(self) -> list[Row]:
        """The rows that missed their targets."""
        return [row for row in self.rows if row.is_met is False]


class NotMeasurableError(Exception):
    """Something that a suite needs is missing. The message says how to get it."""


Rows = Iterator[Row]
