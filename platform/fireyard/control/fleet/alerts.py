"""The alerts that control can see for itself, under the names that Prometheus gives them."""

from collections.abc import Iterator, Mapping, Sequence

from fireyard.model.fleet import Alert
from fireyard.model.plurals import counted
from fireyard.store.fleet.hosts import HostRow

SAVE_GRACE_SECONDS = 300

RUNBOOKS = {
    "HostLost": "host-lost",
    "GatewayDown": "program-down",
    "FleetFull": "fleet-full",
    "BtrfsFull": "btrfs-full",
    "CloudFailing": "cloud-failing",
    "NoEc2Capacity": "no-ec2-capacity",
    "NoticeUnheeded": "drain-stuck",
    "SnapshotsIncompatible": "snapshots-incompatible",
    "DrainStuck": "drain-stuck",
    "FleetAtMaxSize": "fleet-full",
    "HostNotJoining": "host-not-joining",
    "ImageRejected": "ami-roll",
    "RollFailed": "roll-failed",
    "SavesBehind": "saves-behind",
    "UnknownVms": "unknown-vms",
}
"""Each alert's page, most urgent first. A test compares this with Prometheus's rules."""

# The autoscaler's other findings concern one host, and are derived from the hosts below.
_OF_FINDINGS = {
    "cloud_failing": "CloudFailing",
    "no_ec2_capacity": "NoEc2Capacity",
    "notice_unheeded": "NoticeUnheeded",
    "snapshots_stranded": "SnapshotsIncompatible",
    "at_max_size": "FleetAtMaxSize",
    "host_never_joined": "HostNotJoining",
    "image_rejected": "ImageRejected",
    "roll_failed": "RollFailed",
    "trial_stuck": "RollFailed",
}


def troubles_of(host: HostRow) -> list[str]:
    """Return the labels of the metric `host_trouble` that apply to the host."""
    if host.status == "ending":
        return []
    if host.lost_at:
        return ["lost"] if host.used_sandboxes or host.unknown_vms else []
    has = {
        "drain_stuck": host.status == "draining" and host.problem,
        "unknown_vms": host.unknown_vms,
        "no_gateway": host.is_ready and not host.has_gateway,
    }
    return [trouble for trouble, is_present in has.items() if is_present]


def list_alerts(
    findings: Mapping[str, str],
    hosts: Sequence[HostRow],
    refused_mib: int,
    saves_behind: int,
    runbooks_url: str,
) -> list[Alert]:
    """Return the active alerts, most urgent first. Unlike Prometheus's, these have no delay."""
    found = [(_OF_FINDINGS[name], text) for name, text in findings.items() if name in _OF_FINDINGS]
    found += [alert for host in hosts for alert in _of_host(host)]
    if refused_mib:
        found.append(("FleetFull", f"No host had room for {refused_mib} MiB in the last minute."))
    if saves_behind:
        found.append(
            ("SavesBehind", f"Background saves are late for {counted(saves_behind, 'sandbox')}.")
        )
    return [
        Alert(name=name, detail=detail, runbook=f"{runbooks_url}/{RUNBOOKS[name]}.md")
        for name, detail in sorted(found, key=lambda alert: list(RUNBOOKS).index(alert[0]))
    ]


def _of_host(host: HostRow) -> Iterator[tuple[str, str]]:
    alerts = {
        "lost": ("HostLost", f"is silent, and has {counted(host.used_sandboxes, 'sandbox')}."),
        "drain_stuck": ("DrainStuck", f"is not draining. {host.problem}"),
        "unknown_vms": ("UnknownVms", f"has unknown VMs: {' '.join(host.unknown_vms)}"),
        "no_gateway": ("GatewayDown", "has no gateway, so its sandboxes have no network."),
    }
    for name, text in map(alerts.__getitem__, troubles_of(host)):
        yield name, f"Host {host.name} {text}"
    if host.is_ready and host.usage and host.usage.short_of in ("disk", "metadata"):
        yield "BtrfsFull", f"Host {host.name} is short of {host.usage.short_of} space."
