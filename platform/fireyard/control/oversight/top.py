"""What sandboxes use now. Control asks the hosts on demand, and stores nothing."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fireyard.control.workers.client import Workers
from fireyard.model.errors import UnavailableError
from fireyard.model.load import Grouping, Load, Ranking, SandboxMetrics, Top, TopEntry, total_load
from fireyard.serving.concurrency import for_each
from fireyard.store.database import Database
from fireyard.store.fleet import residents
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.residents import Resident
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, SandboxRow

_HOSTS_AT_ONCE = 64
_ANSWER_SECONDS = 10


@dataclass(frozen=True)
class TopQuestion:
    """Which figures an operator wants."""

    by: Grouping
    sort: Ranking
    organisation: str | None
    seconds: int
    limit: int


@dataclass(frozen=True)
class LoadMeter:
    """Gets measurements from workers. Measuring a sandbox never wakes the sandbox."""

    database: Database
    workers: Workers

    async def measure(self, sandbox: SandboxRow, seconds: int) -> SandboxMetrics:
        """Return one sandbox's figures."""
        loads = {}
        if sandbox.state in RESIDENT:
            loads = await self.workers.measure(sandbox, seconds)
        return SandboxMetrics(state=sandbox.state, **vars(loads.get(sandbox.id, Load())))

    async def top(self, hosts: Sequence[HostRow], question: TopQuestion) -> Top:
        """Return the busiest entries on these hosts, and name the hosts that did not answer."""
        loads: dict[str, dict[str, Load]] = {}

        async def ask(host: HostRow) -> None:
            try:
                async with asyncio.timeout(_ANSWER_SECONDS):
                    loads[host.name] = await self.workers.measure(host, question.seconds)
            except (UnavailableError, TimeoutError):
                return

        await for_each((host for host in hosts if host.is_ready), ask, _HOSTS_AT_ONCE)
        found = await residents.list_on(self.database, list(loads), question.organisation)
        measured = [(it, loads[it.host][it.id]) for it in found if it.id in loads[it.host]]
        entries = _group(measured, question.by, list(loads))
        entries.sort(key=lambda entry: (-entry.rank(question.sort), entry.name))
        return Top(
            items=entries[: question.limit],
            unmeasured_hosts=[host.name for host in hosts if host.name not in loads],
        )


def _group(measured: list[tuple[Resident, Load]], by: Grouping, hosts: list[str]) -> list[TopEntry]:
    if by == "sandbox":
        return [
            TopEntry(name=sandbox.id, sandboxes=1, **vars(sandbox), **vars(load))
            for sandbox, load in measured
        ]
    groups = defaultdict[str, list[Load]](list, {host: [] for host in hosts if by == "host"})
    for sandbox, load in measured:
        groups[sandbox.host if by == "host" else sandbox.organisation].append(load)
    return [
        TopEntry(name=name, sandboxes=len(loads), **vars(total_load(loads)))
        for name, loads in groups.items()
    ]
