"""What removing a host would disturb, and what losing a host has cost."""

from datetime import datetime

from pydantic import Field

from fireyard.model.fields import Model, Request


class PlannedMove(Model):
    """A sandbox that a drain would move."""

    sandbox: str
    organisation: str
    project: str
    state: str
    memory_mib: int
    destination: str | None = Field(
        description="The host that would take the sandbox now. Null if no host has room."
    )


class DrainPlan(Model):
    """What draining a host would do, if the fleet stayed as it is now."""

    moves: list[PlannedMove]
    failed_disks: int = Field(description="How many failed sandboxes' disks would be stored.")
    obstacles: list[str] = Field(description="Why the drain would not finish. Empty if it would.")


class AffectedTenant(Model):
    """An organisation whose sandboxes a roll would move."""

    organisation: str
    sandboxes: int


class RollPlan(Model):
    """What replacing every host would do, if the fleet stayed as it is now."""

    batches: list[list[str]] = Field(description="The hosts of each batch, emptiest first.")
    tenants: list[AffectedTenant] = Field(description="The most affected tenant comes first.")
    suspended_sandboxes: int = Field(description="The new hosts must be able to restore these.")
    checkpoints: int = Field(description="The new hosts must be able to restore these.")
    obstacles: list[str] = Field(description="Why the roll would not proceed. Empty if it would.")


class RecoverHost(Request):
    """A request to recover the sandboxes that failed with their host."""

    from_disk: bool = Field(
        False,
        description="Also boot each failed sandbox whose disk still exists, as after a power cut. "
        "Such a sandbox keeps its files, and loses its processes.",
    )
    dry_run: bool = Field(False, description="Report what would happen, and change nothing.")


class RecoveredSandbox(Model):
    """What became of one sandbox that failed on a host."""

    sandbox: str
    organisation: str
    project: str
    outcome: str = Field(
        description="`recovered` (to its last save), `booted` (from its disk), `lost` (it was "
        "never saved), `has_disk` (it needs `from_disk`), `left` (see `detail`) or `failed` (see "
        "`detail`, and try again)."
    )
    state: str = Field(description="The sandbox's state afterwards.")
    saved_at: datetime | None = Field(description="The last save before the sandbox failed.")
    lost_seconds: float | None = Field(
        description="The time from that save until the host's last heartbeat. Null if unknown."
    )
    volume_loss: str | None = Field(description="What the sandbox's volumes lost.")
    detail: str | None = None
