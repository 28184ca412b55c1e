"""Trying hosts in turn until one accepts a sandbox.

`rank.py` orders the hosts. The database has the last word on capacity: the statement that puts a
sandbox on a host fails if the host is full.
"""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from fireyard.control.scheduling.rank import (
    able_to_run,
    is_scaled_to_zero,
    no_capacity_error,
    rank_hosts,
    shortlist,
    spread_batch,
    why_none_has_room,
    without_reserved,
)
from fireyard.control.scheduling.ranking_cache import RankingCache
from fireyard.control.settings import ControlSettings
from fireyard.model.errors import Code, FireyardError, UnavailableError
from fireyard.model.hosts import base_shape
from fireyard.model.plurals import counted
from fireyard.model.sandboxes import MachineSize
from fireyard.store.database import Database
from fireyard.store.fleet import cached_disks, hosts, unmet_demand
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.unmet_demand import ReservedRoom
from fireyard.store.lifecycle.inserts import NewSandbox, SandboxSource
from fireyard.store.lifecycle.sandbox_rows import SandboxRow
from fireyard.store.storage import snapshots
from fireyard.store.storage.snapshots import SnapshotRow

Result = TypeVar("Result")
Attempt = Callable[[HostRow], Awaitable[Result]]

HOST_DECLINED = (Code.NO_CAPACITY, Code.HOST_BUSY, Code.UPGRADE_IN_PROGRESS)
"""Errors after which the next host is always worth trying."""

_HOST_FAULTS = (Code.RESTORE_FAILED, Code.STORAGE_FAILED, Code.SNAPSHOT_DAMAGED)
RESTORE_ERRORS = (*_HOST_FAULTS, Code.STALE_GENERATION)
"""Errors after which another host may still restore a snapshot.

Another host may have a good copy of a damaged object. A host may already have seen the sandbox's
generation if the database was restored from a backup.
"""

_CACHED_HOSTS_TRIED = 3
_BATCH_ATTEMPTS = 3
_ALL_RESERVED = (
    "The remaining capacity is reserved for sandboxes that are waiting to resume. Retry shortly."
)
_INCOMPATIBLE_ADVICE = (
    "Ask an operator for such a host, or resume with `from_disk` to keep only the files."
)


class NoHostError(Exception):
    """No host accepted. `errors` has the error of each host that was tried."""

    def __init__(self, errors: list[FireyardError]) -> None:
        super().__init__(errors)
        self.errors = errors


async def try_hosts(
    candidates: Iterable[HostRow], attempt: Attempt[Result], also_skip: Collection[str] = ()
) -> Result:
    """Return the result of the first attempt that succeeds, or raise `NoHostError`.

    An error in `HOST_DECLINED` or `also_skip` moves on to the next host. Any other error is raised.
    """
    errors: list[FireyardError] = []
    for host in candidates:
        try:
            return await attempt(host)
        except FireyardError as error:
            if error.code not in (*HOST_DECLINED, *also_skip):
                raise
            errors.append(error)
    raise NoHostError(errors)


class Scheduler:
    """Places sandboxes on hosts, and tells the autoscaler about those that do not fit."""

    def __init__(self, database: Database, settings: ControlSettings) -> None:
        self._database = database
        self._settings = settings
        self._rankings = RankingCache()
        self._starting: Counter[str] = Counter()
        """The starts that this replica has in progress on each host."""

    async def list_hosts(self) -> list[HostRow]:
        """Return every host that has not been terminated."""
        return await hosts.list_all(self._database, self._settings.host_silence_seconds)

    async def place_new(
        self, new: NewSandbox, attempt: Attempt[Result], try_last: Collection[str] = ()
    ) -> Result:
        """Find a host for a new sandbox, leaving the capacity that waiting resumes reserve."""
        shape, size, attempt = new.source.shape, new.source.size, self._counted(attempt)
        # A create is undone if its host does not answer, so another host can be tried at once.
        also_skip = [Code.HOST_UNREACHABLE]
        reserved = await unmet_demand.list_reserved(self._database)
        if not (reserved or try_last):
            with suppress(NoHostError):
                return await try_hosts(self._cached_hosts(shape), attempt, also_skip)

        able, ranked = await self._rank(new.source, reserved)
        self._rankings.remember(shape, ranked, len(able))
        candidates = sorted(shortlist(ranked), key=lambda host: host.name in try_last)
        try:
            return await try_hosts(candidates, attempt, also_skip)
        except NoHostError as failure:
            await unmet_demand.record(self._database, new.project_id, new.idempotency_key, size)
            if not ranked and rank_hosts(able, size):
                raise no_capacity_error(_ALL_RESERVED) from None
            raise self._explain(failure, able, size) from None

    async def place_batch(
        self, new: NewSandbox, count: int, attempt: Callable[[list[HostRow]], Awaitable[Result]]
    ) -> Result:
        """Find a host for each sandbox of a batch, and try again if a host turns out to be full."""
        size, errors = new.source.size, []
        for _ in range(_BATCH_ATTEMPTS):
            reserved = await unmet_demand.list_reserved(self._database)
            able, ranked = await self._rank(new.source, reserved)
            if not ranked:
                break
            try:
                places = spread_batch(ranked, size, count, self._starting)
                with self._counting(places):
                    return await attempt(places)
            except UnavailableError as error:
                if error.code not in HOST_DECLINED:
                    raise
                errors.append(error)
        await unmet_demand.record(self._database, new.project_id, new.idempotency_key, size, count)
        if errors and errors[-1].retry_after:  # This error already explains the lack of room.
            raise errors[-1]
        raise self._explain(NoHostError([*errors]), able, size)

    async def hosts_for_resume(
        self, sandbox: SandboxRow, snapshot: SnapshotRow, from_disk: bool
    ) -> list[HostRow]:
        """Return the hosts that can load the snapshot. Raise if waiting would not help."""
        traits = None if from_disk else snapshot.traits
        return able_to_run(await self.list_hosts(), sandbox.size, traits, _INCOMPATIBLE_ADVICE)

    async def place_restore(
        self,
        sandbox: SandboxRow,
        snapshot: SnapshotRow,
        able: list[HostRow],
        attempt: Attempt[Result],
    ) -> Result:
        """Find a host, among `able`, that restores an existing sandbox from a snapshot."""
        try:
            order = _restore_order(able, sandbox, snapshot, self._starting)
            return await try_hosts(order, self._counted(attempt), RESTORE_ERRORS)
        except NoHostError as failure:
            if faults := [error for error in failure.errors if error.code in _HOST_FAULTS]:
                raise faults[0] from None
            await unmet_demand.record(
                self._database, sandbox.project_id, sandbox.id, sandbox.size, is_resume=True
            )
            raise self._explain(failure, able, sandbox.size) from None

    async def _rank(
        self, source: SandboxSource, reserved: list[ReservedRoom]
    ) -> tuple[list[HostRow], list[HostRow]]:
        """Return the hosts that can run the source, and those that have room for it, best first."""
        snapshot = source.snapshot_id and await snapshots.find(self._database, source.snapshot_id)
        with_disk = await cached_disks.list_hosts(self._database, source.release.disk_sha256)
        able = able_to_run(
            await self.list_hosts(), source.size, snapshot.traits if snapshot else None
        )
        return able, rank_hosts(
            without_reserved(able, reserved),
            source.size,
            with_disk={snapshot.host} if snapshot else with_disk,
            with_boot_snapshot=None if snapshot else base_shape(source.release, source.size),
            starting=self._starting,
        )

    def _counted(self, attempt: Attempt[Result]) -> Attempt[Result]:
        async def tracked(host: HostRow) -> Result:
            with self._counting([host]):
                return await attempt(host)

        return tracked

    @contextmanager
    def _counting(self, places: list[HostRow]) -> Iterator[None]:
        starts = Counter(host.name for host in places)
        self._starting += starts
        try:
            yield
        finally:
            self._starting -= starts

    def _explain(
        self, failure: NoHostError, able: list[HostRow], size: MachineSize
    ) -> UnavailableError:
        if failure.errors:
            return no_capacity_error(failure.errors[-1].detail)
        if is_scaled_to_zero(self._settings.host_groups, able):
            minutes = math.ceil(self._settings.host_boot_seconds / 60)
            return no_capacity_error(
                "The fleet has scaled to no hosts. This request asks for a new host, which takes "
                f"about {counted(minutes, 'minute')} to boot. Retry until the host is ready."
            )
        return no_capacity_error(why_none_has_room(able, size))

    def _cached_hosts(self, pool_key: str) -> Iterator[HostRow]:
        """Yield the best hosts of a recent ranking. Asking for another host drops the last one."""
        for _ in range(_CACHED_HOSTS_TRIED):
            if not (host := self._rankings.best(pool_key, self._starting)):
                return
            yield host
            self._rankings.drop(pool_key, host)


def _restore_order(
    able: list[HostRow], sandbox: SandboxRow, snapshot: SnapshotRow, starting: Counter[str]
) -> list[HostRow]:
    """Return the hosts to try, starting with those that are likely to have the snapshot.

    A host where the sandbox already holds capacity comes first. The host that made a snapshot has
    it. The sandbox's last host may have fetched it, or may only be where a resume last failed.
    """
    own = [host for host in able if sandbox.holds_host and host.name == sandbox.host]
    others = [host for host in able if host not in own]
    ranked = rank_hosts(others, sandbox.size, sandbox.host, starting=starting)
    ranked.sort(key=lambda host: (not host.has_gateway, host.name != snapshot.host))
    return own + shortlist(ranked)
