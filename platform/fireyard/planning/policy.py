"""The autoscaler's settings, which the control plane and the simulator share."""

from pydantic import BaseModel, Field

_DAY = 24 * 3600


class ScalingPolicy(BaseModel, frozen=True, use_attribute_docstrings=True):
    """How much spare capacity the autoscaler keeps, and how fast the fleet may change."""

    host_boot_seconds: float = Field(default=900, ge=1, le=_DAY)
    """The time from a launch until a host accepts sandboxes. Demand is forecast this far."""

    spare_capacity_percent: float = Field(default=22, ge=0, le=1000)
    """Room to keep above the usual demand: the largest burst that is served without warning."""

    burst_spare_capacity_percent: float = Field(default=4, ge=0, le=1000)
    """Room to keep above the current demand, while a burst is using up the spare capacity."""

    scale_in_after_seconds: float = Field(default=600, ge=0, le=_DAY)
    """How long a host must have been unneeded, and have been in the fleet, before it retires."""

    retirements_per_hour: int = Field(default=20, ge=0, le=100_000)
    """The most hosts that are retired automatically in any hour, apart from rolls."""

    launch_backoff_seconds: float = Field(default=120, ge=0, le=_DAY)
    """The pause after a group's failed launch. Each failure doubles the pause, up to 8 times."""
