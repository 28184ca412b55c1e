"""The route for a sandbox's CPU, memory and disk usage."""

from datetime import UTC, datetime

from fastapi import APIRouter

from fireyard.control.http.e2b.common import timeouts
from fireyard.control.http.e2b.common.dependencies import TheSandbox
from fireyard.control.http.e2b.common.wire import Json
from fireyard.control.http.shared.dependencies import TheServices
from fireyard.model.guest_protocol.machine import MachineUsage

router = APIRouter()


@router.get("/sandboxes/{sandbox_id}/metrics")
async def list_metrics(
    services: TheServices, sandbox: TheSandbox, start: int = 0, end: int | None = None
) -> list[Json]:
    """List the usage samples that the guest reports. A paused sandbox has none."""
    guest = services.guests.client_for(sandbox)
    usage = None if timeouts.is_paused(sandbox) else await guest.call_if_awake(MachineUsage())
    if usage is None:
        return []
    now = datetime.now(UTC).timestamp()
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
