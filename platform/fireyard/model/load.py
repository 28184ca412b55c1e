"""The CPU, memory, disk and network that sandboxes use, as their hosts measure them."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from fireyard.model import limits
from fireyard.model.fields import Model

DEFAULT_LOAD_SECONDS = 30

LoadSeconds = Annotated[
    int,
    Field(ge=1, le=limits.LOAD_SECONDS, description="Rates are averages over this many seconds."),
]
Grouping = Literal["host", "tenant", "sandbox"]
Ranking = Literal["cpu", "memory", "disk", "network", "denied"]


class Load(Model):
    """Resource use, measured outside the guest so that a guest cannot falsify the figures."""

    cpu_percent: float = Field(0, description="CPU time, where 100 is one whole core.")
    memory_mib: int = Field(
        0, description="Memory that the guest has written to, and so does not share."
    )
    disk_mib: int = Field(0, description="An estimate of the disk space that the guest has added.")
    disk_read_bytes_per_second: float = Field(0, description="Reads that reached the host's disk.")
    disk_write_bytes_per_second: float = 0
    sent_bytes_per_second: float = Field(0, description="Network traffic from the guest.")
    received_bytes_per_second: float = Field(0, description="Network traffic to the guest.")
    denied_per_second: float = Field(
        0, description="DNS lookups, connections and requests that the gateway denied."
    )

    def rank(self, by: Ranking) -> float:
        """Return the figure by which to sort."""
        return {
            "cpu": self.cpu_percent,
            "memory": self.memory_mib,
            "disk": self.disk_read_bytes_per_second + self.disk_write_bytes_per_second,
            "network": self.sent_bytes_per_second + self.received_bytes_per_second,
            "denied": self.denied_per_second,
        }[by]


def total_load(loads: Iterable[Load]) -> Load:
    """Add up the loads of several sandboxes."""
    loads = list(loads)
    return Load(
        **{name: round(sum(getattr(load, name) for load in loads), 2) for name in Load.model_fields}
    )


class HostLoad(Model):
    """A worker's measurements of its VMs, by sandbox id."""

    vms: dict[str, Load]


class SandboxMetrics(Load):
    """What one sandbox uses now. Every figure is 0 while the sandbox has no VM."""

    state: str


class TopEntry(Load):
    """What one host, tenant or sandbox uses now."""

    name: str = Field(description="The host's or the organisation's name, or the sandbox's id.")
    sandboxes: int = Field(description="How many sandboxes the figures cover.")
    organisation: str | None = Field(None, description="Set for a sandbox.")
    project: str | None = Field(None, description="Set for a sandbox.")
    host: str | None = Field(None, description="Set for a sandbox.")


class Top(Model):
    """The busiest hosts, tenants or sandboxes."""

    items: list[TopEntry] = Field(description="The busiest entry comes first.")
    unmeasured_hosts: list[str] = Field(
        description="Hosts that did not answer. The figures leave out their sandboxes."
    )
