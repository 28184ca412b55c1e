"""What a run found."""

from collections.abc import Callable, Iterator, Sequence

from pydantic import computed_field

from fireyard.model.fields import Model


class Figure(Model):
    name: str
    value: float


def figure(
    name: str, samples: Sequence[float], summary: Callable[[Sequence[float]], float]
) -> Figure | None:
    return Figure(name=name, value=summary(samples)) if samples else None


class Row(Model):
    measure: str
    value: float
    unit: str
    baseline: Figure | None = None
    at_most: float | None = None
    at_least: float | None = None
    """A target is for the ratio. In a row that never has a baseline, it is for the value."""
    needs_baseline: bool = True
    is_emulated: bool = False
    """Its time includes a guest's, in software emulation."""
    failures: int = 0
    """Measured requests that failed. Any failure misses the target."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline.value if self.baseline and self.baseline.value else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def is_met(self) -> bool | None:
        if self.failures:
            return False
        judged = self.ratio if self.needs_baseline else self.value
        if judged is not None and self.at_most is not None:
            return judged <= self.at_most
        if judged is not None and self.at_least is not None:
            return judged >= self.at_least
        return None


class Report(Model):
    machine: str
    is_quick: bool
    rows: list[Row]
    not_measured: dict[str, str]
    failed: dict[str, str]

    @property
    def missed(self) -> list[Row]:
        return [row for row in self.rows if row.is_met is False]


class NotMeasurableError(Exception):
    """Something that a suite needs is not here. The message says how to get it."""


Rows = Iterator[Row]
