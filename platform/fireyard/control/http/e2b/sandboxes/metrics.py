from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from fireyard.control.guest.client import read_reply
from fireyard.control.http.e2b.common import timeouts
from fireyard.control.http.e2b.common.dependencies import TheSandbox
from fireyard.control.http.e2b.common.wire import (
    Json,
)
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.model.fields import Model

router = APIRouter()

_Number = Annotated[float, Field(ge=0, lt=2**53)]
_Moment = Annotated[float, Field(ge=0, lt=2**36)]


class _Sample(Model):
    at: _Moment
    cpu_percent: _Number
    memory_total: _Number
    memory_used: _Number
    memory_cached: _Number
    disk_total: _Number
    disk_used: _Number


class _Usage(Model):
    now: _Moment
    samples: list[_Sample]


@router.get("/sandboxes/{sandbox_id}/metrics")
async def list_metrics(
    services: TheServices, sandbox: TheSandbox, start: int = 0, end: int | None = None
) -> list[Json]:
    """They are the guest's own word, and a paused one has nothing to say."""
    guest = services.guests.client_for(sandbox)
    reply = None if timeouts.is_paused(sandbox) else await guest.call_if_awake("machine.usage")
    if reply is None:
        return []
    usage, now = read_reply(_Usage, reply), datetime.now(UTC).timestamp()
    timed = [(int(now - max(usage.now - sample.at, 0)), sample) for sample in usage.samples]
    return [
        {
            "timestamp": datetime.fromtimestamp(at, UTC),
            "timestampUnix": at,
            "cpuCount": sandbox.vcpus,
            "cpuUsedPct": sample.cpu_percent,
            "memUsed": int(sample.memory_used),
            "memTotal": int(sample.memory_total),
            "memCache": int(sample.memory_cached),
            "diskUsed": int(sample.disk_used),
            "diskTotal": int(sample.disk_total),
        }
        for at, sample in timed
        if max(start, 0) <= at <= (now if end is None else end)
    ]
