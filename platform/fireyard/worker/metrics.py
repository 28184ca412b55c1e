from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from fireyard.model import limits
from fireyard.model.hosts import HostUsage, Pressure
from fireyard.serving.metrics import SECONDS_BUCKETS
from fireyard.system.btrfs import Room
from fireyard.worker.pressure import Resource

SNAPSHOT_SECONDS = Histogram(
    "fireyard_snapshot_seconds",
    "Time to capture, store or fetch a snapshot.",
    ["step"],
    buckets=SECONDS_BUCKETS,
)
SNAPSHOT_BYTES = Counter("fireyard_snapshot_stored_bytes", "Snapshots sent to the object store.")

_VMS = Gauge("fireyard_host_vms", "VMs that hold memory, pooled ones among them.")
_MEMORY = Gauge("fireyard_host_written_memory_bytes", "Memory that guests have written.")
_SIZE = Gauge("fireyard_btrfs_size_bytes", "The size of the volume.")
_FREE = Gauge("fireyard_btrfs_free_bytes", "Room on it for data, and for metadata.", ["space"])
_PRESSURE = Gauge(
    "fireyard_host_pressure", "1 is tight, 2 short and 3 critical, for the worst.", ["resource"]
)


def note_usage(usage: HostUsage, room: Room, vms: int) -> None:
    _VMS.set(vms)
    _MEMORY.set(usage.written_memory_mib * limits.MIB)
    _SIZE.set(room.total_mib * limits.MIB)
    _FREE.labels("data").set(room.free_mib * limits.MIB)
    _FREE.labels("metadata").set(room.free_metadata_mib * limits.MIB)
    level = get_args(Pressure).index(usage.pressure)
    for resource in get_args(Resource):
        _PRESSURE.labels(resource).set(level if resource == usage.short_of else 0)
