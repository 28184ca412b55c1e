"""Detecting, from what Auto Scaling and EC2 report, that an instance is about to be lost."""

from datetime import datetime, timedelta

from fireyard.control.cloud.aws_calls import Record
from fireyard.control.cloud.provider import Notice

# Metal is `running` but unreachable for up to twenty minutes, while its firmware checks it.
_BOOT_TIME = timedelta(minutes=30)
# A reboot repeats those checks, and then the host's own programs must start.
_METAL_REBOOT_TIME = timedelta(minutes=25)
# EC2 goes on listing an event for a week after it is over.
_PAST_EVENTS = ("[Completed]", "[Canceled]")
_CHECKS = {"SystemStatus": "system", "AttachedEbsStatus": "EBS", "InstanceStatus": "instance"}


def is_terminating(member: Record) -> bool:
    """Return whether Auto Scaling has begun to terminate the instance."""
    return bool(member["LifecycleState"].startswith("Terminat"))


def reboot_time(machine: Record | None) -> timedelta:
    """Return how long a reboot may keep a running metal instance silent. For others, return 0."""
    is_running = machine is not None and machine["State"]["Name"] == "running"
    is_metal = machine is not None and ".metal" in machine["InstanceType"]
    return _METAL_REBOOT_TIME if is_running and is_metal else timedelta(0)


def find_notice(
    member: Record,
    machine: Record | None,
    status: Record | None,
    spot_request: Record | None,
    now: datetime,
) -> Notice | None:
    """Return the most urgent notice. `member` is from Auto Scaling; the other records, EC2."""
    if is_terminating(member):
        return Notice("termination", "Auto Scaling is terminating it")
    if machine is None:
        # Auto Scaling's health status is trusted only here, because a slow boot can also set it.
        is_gone = member["HealthStatus"].lower() == "unhealthy"
        return Notice("unhealthy", "EC2 no longer knows it") if is_gone else None
    return (
        _interruption(spot_request or {})
        or _shutdown(machine)
        or _failed_check(status or {}, machine, now)
        or _maintenance(status or {})
    )


def _interruption(spot_request: Record) -> Notice | None:
    code = spot_request.get("Status", {}).get("Code", "")
    if code.startswith(("marked-for-", "instance-terminated-", "instance-stopped-")):
        return Notice("spot", f"its Spot request is {code}")
    return None


def _shutdown(machine: Record) -> Notice | None:
    state = machine["State"]["Name"]
    return None if state in ("pending", "running") else Notice("unhealthy", f"it is {state} in EC2")


def _failed_check(status: Record, machine: Record, now: datetime) -> Notice | None:
    """Return a notice for a failed status check, unless a boot or a reboot can explain it."""
    is_booting = now - machine["LaunchTime"] < _BOOT_TIME
    for key, check in _CHECKS.items():
        result = status.get(key, {})
        may_be_rebooting = any(
            now - detail["ImpairedSince"] < reboot_time(machine)
            for detail in result.get("Details", [])
            if "ImpairedSince" in detail
        )
        is_excused = (is_booting and check == "instance") or (may_be_rebooting and check != "EBS")
        if result.get("Status") == "impaired" and not is_excused:
            return Notice("unhealthy", f"it fails EC2's {check} status check")
    return None


def _maintenance(status: Record) -> Notice | None:
    for event in status.get("Events", []):
        description = event.get("Description", "")
        if not description.startswith(_PAST_EVENTS):
            start = event.get("NotBefore")
            when = f" for {start:%Y-%m-%d %H:%M %Z}" if start else ""
            return Notice("maintenance", f"{event['Code']} is scheduled{when}: {description}")
    return None
