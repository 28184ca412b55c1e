"""What the steps of one fleet pass share: the state, the operator's switches and the alerts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fireyard.control.cloud.provider import Cloud, CloudError, Group
from fireyard.control.fleet.state import FleetState
from fireyard.control.runtime.background import Background
from fireyard.control.settings import ControlSettings
from fireyard.model.fleet import Switch
from fireyard.model.plurals import counted
from fireyard.store.database import Database
from fireyard.store.fleet import autoscaler
from fireyard.store.fleet.autoscaler import EventKind

log = logging.getLogger(__name__)


@dataclass
class ReconcileCycle:
    """One pass of the fleet controller: the state that it read, and what it has done so far."""

    database: Database
    settings: ControlSettings
    background: Background
    cloud: Cloud
    state: FleetState
    alerts: dict[str, str] = field(default_factory=dict)
    changed_groups: set[str] = field(default_factory=set)
    """Groups that this pass has resized. `state` is out of date for them until the next pass."""
    _retired: int = 0

    @property
    def why_stale(self) -> str | None:
        """The reason that the state is too uncertain to retire hosts automatically, if any."""
        return self.state.why_stale(self.settings.host_lost_seconds)

    @property
    def retirements_left(self) -> int:
        """How many more hosts may be retired under the hourly limit."""
        used = self.state.fleet.retired_in_last_hour + self._retired
        return max(0, self.settings.retirements_per_hour - used)

    @contextmanager
    def catching_cloud_errors(self) -> Iterator[None]:
        """Turn a failed cloud call into an alert, so that the rest of the pass continues."""
        try:
            yield
        except CloudError as error:
            log.warning("a call to the cloud failed: %s", error)
            self.alerts["cloud_failing"] = str(error)

    async def may_retire(self, detail: str) -> bool:
        """Return whether a host may be retired. If so, the caller must retire the host."""
        if self.why_stale or not self.retirements_left:
            return False
        is_allowed = await self.may("retire", detail, self.state.fleet.retiring)
        self._retired += is_allowed
        return is_allowed

    async def may(self, kind: EventKind, detail: str, switch: Switch) -> bool:
        """Return whether the operator's switch allows an action, and record the decision."""
        if switch != "off":
            await self.record(kind, detail, is_dry_run=switch == "dry-run")
        return switch == "on"

    async def record(self, kind: EventKind, detail: str, is_dry_run: bool = False) -> None:
        """Add an entry to the autoscaler's event log."""
        if await autoscaler.add_event(self.database, kind, detail, is_dry_run):
            log.info("%s%s", "dry run: " if is_dry_run else "", detail)

    async def grow(self, group: Group, count: int, purpose: str) -> None:
        """Launch up to `count` hosts in the group, unless this pass has already resized it."""
        name = group.settings.name
        count = min(count, group.size_limit - group.desired)
        if count <= 0 or name in self.changed_groups:
            return
        detail = f"Launch {counted(count, 'host')} in {name}, {purpose}."
        if await self.may("launch", detail, self.state.fleet.growing):
            self.changed_groups.add(name)
            await self.cloud.resize(group, group.desired + count)
