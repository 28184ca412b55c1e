"""The worker's Prometheus metrics."""

from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from fireyard.model import limits
from fireyard.model.hosts import HostUsage, Pressure
from fireyard.serving.metrics import SECONDS_BUCKETS
from fireyard.system.btrfs import DiskSpace
from fireyard.worker.usage.pressure import Resource

SNAPSHOT_SECONDS = Histogram(
    "fireyard_snapshot_seconds",
    "Time to capture, store or fetch a snapshot.",
    ["step"],
    buckets=SECONDS_BUCKETS,
)
SNAPSHOT_BYTES = Counter("fireyard_snapshot_stored_bytes", "Bytes sent to the object store.")

_VMS = Gauge("fireyard_host_vms", "VMs that use memory, including pooled VMs.")
_MEMORY = Gauge("fireyard_host_written_memory_bytes", "Memory that guests have written.")
_SIZE = Gauge("fireyard_btrfs_size_bytes", "The size of the host's data disk.")
_FREE = Gauge(
    "fireyard_btrfs_free_bytes", "Free data or metadata space on the data disk.", ["space"]
)
_PRESSURE = Gauge(
    "fireyard_host_pressure",
    "Pressure on the scarcest resource: 1 is tight, 2 is short and 3 is critical.",
    ["resource"],
)


def record_usage(usage: HostUsage, space: DiskSpace, vms: int) -> None:
    """Set the host's gauges from one usage sample."""
    _VMS.set(vms)
    _MEMORY.set(usage.written_memory_mib * limits.MIB)
    _SIZE.set(space.total_mib * limits.MIB)
    _FREE.labels("data").set(space.free_mib * limits.MIB)
    _FREE.labels("metadata").set(space.free_metadata_mib * limits.MIB)
    level = get_args(Pressure).index(usage.pressure)
    for resource in get_args(Resource):
        _PRESSURE.labels(resource).set(level if resource == usage.short_of else 0)
