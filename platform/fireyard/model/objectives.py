"""The service level objectives, and their error budgets."""

from datetime import datetime

from pydantic import Field

from fireyard.model.fields import Model

OBJECTIVE_DAYS = 30
REQUESTS_TARGET = 0.999
CREATES_TARGET = 0.99
SLOW_CREATE_SECONDS = 1


class Objective(Model):
    """One objective, over the last 30 days."""

    name: str = Field(description="`requests` (that succeed) or `creates` (that take under 1 s).")
    target: float = Field(description="The share of events that should be good.")
    events: int
    bad_events: int
    attained: float | None = Field(description="The share that was good. Null with no events.")
    budget_left: float = Field(
        description="The unspent share of the error budget. Negative if the objective is missed."
    )
    burn_rate: float = Field(
        description="How fast the last hour spent the budget. At 1, the budget lasts 30 days."
    )


class Objectives(Model):
    """The platform's service level objectives."""

    since: datetime | None = Field(
        description="The first minute that was counted. Null if nothing has been counted."
    )
    items: list[Objective]
