"""Counting the snapshots that no host could load if some hosts were removed."""

from collections.abc import Iterable, Sequence

from fireyard.model.fleet import Stranded
from fireyard.model.hosts import HostInfo
from fireyard.store.storage.snapshots import Dependants

CANARY_CHECKPOINT = "roll-witness"
"""The name of the checkpoints with which a roll proves that old snapshots load."""


def count_unrestorable(
    dependants: Iterable[Dependants], leaving: Sequence[HostInfo], staying: Sequence[HostInfo]
) -> Stranded:
    """Count the snapshots that only the leaving hosts can load.

    Snapshots that are already unrestorable are left out, because keeping a host would not help
    them.
    """
    unrestorable = [
        group
        for group in dependants
        if any(host.can_load(group.traits) for host in leaving)
        and not any(host.can_load(group.traits) for host in staying)
    ]
    return Stranded(
        sandboxes=sum(group.sandboxes for group in unrestorable),
        checkpoints=sum(group.checkpoints for group in unrestorable),
    )
