"""Rolls: replacing hosts in batches. New hosts pass the canary checks before old hosts drain."""

import logging
from collections import Counter

from fireyard.control.cloud.provider import Group
from fireyard.control.fleet.canary import Canary, CanaryFailedError
from fireyard.control.fleet.cycle import ReconcileCycle
from fireyard.control.fleet.state import FleetState, Member
from fireyard.control.fleet.unrestorable import count_unrestorable
from fireyard.model.errors import FireyardError
from fireyard.model.fleet import ChangeRoll, Stranded
from fireyard.model.plurals import counted
from fireyard.store.fleet import host_status, rolls
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.rolls import Progress, RollRow

log = logging.getLogger(__name__)


async def roll_fleet(cycle: ReconcileCycle, canary: Canary) -> None:
    """Check the hosts that are new, and take the next step of the current roll."""
    roll = await _follow_image(cycle)
    if roll is None:
        return
    is_rejected = roll.stranded and roll.progress.version == _version_of(cycle.state)
    if roll.state == "failed":
        cycle.alerts["roll_failed"] = roll.reason
        return
    if roll.state == "cancelled" and is_rejected:
        cycle.alerts["image_rejected"] = "New hosts still get the image with which a roll failed."
    for member in cycle.state.members:
        if member.host and member.host.status == "on_trial":
            await _start_canary(cycle, canary, roll, member, member.host)
    if roll.state == "running" and (reason := await _advance(cycle, roll)):
        await rolls.report(cycle.database, roll, reason)


async def _follow_image(cycle: ReconcileCycle) -> RollRow | None:
    """Start a roll, or retry a failed roll, if the host image has changed. Return the roll."""
    database, state, roll = cycle.database, cycle.state, cycle.state.roll
    version = _version_of(state)
    is_new_image = roll is not None and roll.progress.version not in (None, version)
    if roll and roll.is_unfinished and is_new_image:
        again = ChangeRoll(state="running" if roll.state == "failed" else None, may_strand=False)
        roll = await rolls.change(database, again) or roll
    elif roll is None or roll.state == "done" or is_new_image:
        reason = _why_start(state)
        if reason and (started := await rolls.start(database, 1, replaces_all=False)):
            await cycle.record("roll", f"Start a roll: {reason}.")
            roll = started
    if roll and roll.is_unfinished and roll.progress.version != version:
        progress = Progress(version=version)
        await rolls.note_progress(database, roll, progress)
        roll = roll.model_copy(update={"progress": progress})
    return roll


def _why_start(state: FleetState) -> str | None:
    if any(m.instance.is_outdated and not m.instance.is_terminating for m in state.members):
        return "some hosts have an older image"
    # The image may have changed while the fleet was empty, and only a roll runs the canary checks.
    is_empty = all(host.status == "ending" for host in state.hosts)
    if is_empty and state.dependants and any(map(state.booting, state.groups)):
        return "the first host must show that it can restore the stored snapshots"
    return None


def _version_of(state: FleetState) -> str:
    return " ".join(group.version for group in state.groups)


def _is_old(roll: RollRow, member: Member) -> bool:
    instance = member.instance
    return instance.is_outdated or (roll.replaces_all and instance.launched_at < roll.started_at)


def _old_hosts(state: FleetState, roll: RollRow, like: Member | None = None) -> list[HostRow]:
    return [
        member.host
        for member in state.members
        if member.host and _is_old(roll, member) and (like is None or member.group is like.group)
        if member.host.status not in ("on_trial", "ending") and not member.host.lost_at
    ]


async def _start_canary(
    cycle: ReconcileCycle, canary: Canary, roll: RollRow, member: Member, host: HostRow
) -> None:
    if _is_old(roll, member):  # It was launched before the roll, or from a withdrawn image.
        await host_status.change_status(cycle.database, host, "draining", "roll")
    elif host.is_ready and host.has_gateway:
        check = _run_canary(cycle, canary, roll, member, host)
        cycle.background.start_once(("canary", host.name), check)
    elif cycle.state.seconds_since(host.joined_at) > cycle.settings.host_replace_seconds:
        cause = f"Host {host.name} never became ready."
        await _fail_canary(cycle, roll, host, cause)


async def _run_canary(
    cycle: ReconcileCycle, canary: Canary, roll: RollRow, member: Member, host: HostRow
) -> None:
    try:
        await canary.check_new_sandbox(host)
        try:
            await canary.check_old_snapshots(host, _old_hosts(cycle.state, roll, like=member))
        except CanaryFailedError:
            if not roll.may_strand:
                raise
    except CanaryFailedError as error:
        await _fail_canary(cycle, roll, host, str(error))
    except FireyardError as error:
        log.warning("the canary checks of host %s will be retried: %r", host.name, error.detail)
        await host_status.note_problem(cycle.database, host, error.detail)
        if cycle.state.seconds_since(host.joined_at) > cycle.settings.host_join_seconds:
            cause = f"Host {host.name} could not be tried. {error}"
            await _fail_canary(cycle, roll, host, cause)
    else:
        await host_status.change_status(cycle.database, host, "in_service")


async def _fail_canary(cycle: ReconcileCycle, roll: RollRow, host: HostRow, cause: str) -> None:
    """Stop the roll. If the roll was already cancelled, keep only this host out of service."""
    if roll.state != "cancelled":
        await _fail(cycle, roll, cause)
    elif await host_status.change_status(cycle.database, host, "cordoned", "roll"):
        log.error("host %s is cordoned: %r", host.name, cause)
        cordoned = host.model_copy(update={"status": "cordoned", "problem": None})
        await host_status.note_problem(cycle.database, cordoned, cause)


async def _fail(cycle: ReconcileCycle, roll: RollRow, cause: str) -> None:
    """Stop the roll, and count the snapshots that continuing would make unrestorable."""
    state = cycle.state
    new = [m.host for m in state.members if m.host and m.is_serving and not _is_old(roll, m)]
    stranded = count_unrestorable(state.dependants, _old_hosts(state, roll), new)
    reason = (
        f"{cause} Continuing would make {counted(stranded.sandboxes, 'suspended sandbox')} and "
        f"{counted(stranded.checkpoints, 'checkpoint')} unrestorable."
    )
    log.error("the roll has stopped: %r", reason)
    await rolls.fail(cycle.database, reason, stranded)


async def _advance(cycle: ReconcileCycle, roll: RollRow) -> str | None:
    """Take the next step. Return what the roll is now doing, or None if it has ended."""
    database, state = cycle.database, cycle.state
    old = [m for m in state.members if _is_old(roll, m) and not m.instance.is_terminating]
    if not old:
        if untried := [host.name for host in state.hosts if host.status == "on_trial"]:
            return f"Trying {', '.join(untried)}."
        if not state.serving and any(map(state.booting, state.groups)):
            return "Waiting for the first new host."
        if await rolls.report(database, roll, "Every host is new.", is_done=True):
            await cycle.record("roll", "The roll is done.")
        return None
    if why_stale := cycle.why_stale:
        return f"Waiting: {why_stale}."
    for name in ("growing", "retiring"):
        if (switch := getattr(state.fleet, name)) != "on":
            return f"Waiting: {name} is `{switch}`. It would replace {counted(len(old), 'host')}."
    batch = [member for member in old if member.instance.id in roll.progress.leaving]
    if not batch:
        return await _begin_batch(cycle, roll, old)
    return await _await_new(cycle, roll) or await _drain(cycle, roll, batch, len(old))


async def _begin_batch(cycle: ReconcileCycle, roll: RollRow, old: list[Member]) -> str:
    state = cycle.state
    if cycle.changed_groups:
        return f"{counted(len(old), 'host')} to go."
    room = {group.settings.name: group.size_limit - group.desired for group in state.groups}
    # An interrupted batch can leave a group above its maximum. Those hosts need no replacement.
    surplus = {
        group.settings.name: max(0, _count_serving(state, group) - group.settings.max_size)
        for group in state.groups
    }
    chosen: Counter[str] = Counter()
    leaving: list[Member] = []
    joined = [(member, member.host) for member in old if member.host and member.host.is_ready]
    for member, _ in sorted(joined, key=lambda pair: pair[1].used_memory_mib):
        name = member.instance.group
        if len(leaving) < roll.batch and chosen[name] < room[name] + surplus[name]:
            chosen[name] += 1
            leaving.append(member)
    if not leaving:
        cause = "their groups may have no more hosts" if joined else "none of them is ready"
        return f"Waiting to replace {counted(len(old), 'host')}: {cause}."
    # A host that is already draining needs no replacement from the roll.
    needed = Counter(m.instance.group for m in leaving if m.host and m.host.status != "draining")
    awaited = {
        name: _count_new(state, roll, name) + count
        for name, count in (needed - Counter(surplus)).items()
    }
    ids = [member.instance.id for member in leaving]
    progress = Progress(version=roll.progress.version, leaving=ids, awaited=awaited)
    await rolls.note_progress(cycle.database, roll, progress)
    return f"Replacing {', '.join(member.name for member in leaving)}; {len(old)} to go."


def _count_serving(state: FleetState, group: Group) -> int:
    return sum(member.is_serving for member in state.members_of(group))


def _count_new(state: FleetState, roll: RollRow, group: str) -> int:
    return sum(
        member.is_serving and not _is_old(roll, member)
        for member in state.members
        if member.instance.group == group
    )


async def _await_new(cycle: ReconcileCycle, roll: RollRow) -> str | None:
    state, waiting = cycle.state, []
    for group in state.groups:
        name = group.settings.name
        lacking = roll.progress.awaited.get(name, 0) - _count_new(state, roll, name)
        if lacking > 0:
            await cycle.grow(group, lacking - state.booting(group), "for the roll")
            waiting.append(f"{counted(lacking, 'new host')} in {name}")
    return f"Waiting for {', '.join(waiting)}." if waiting else None


async def _drain(
    cycle: ReconcileCycle, roll: RollRow, batch: list[Member], to_go: int
) -> str | None:
    database, state = cycle.database, cycle.state
    leaving = [member.host for member in batch if member.host]
    staying = [host for host in state.serving if host not in leaving]
    if not roll.may_strand and count_unrestorable(state.dependants, leaving, staying) != Stranded():
        await _fail(cycle, roll, "No new host is known to load every snapshot.")
        return None
    for host in leaving:
        is_due = host.status in ("in_service", "cordoned") or host.cause == "operator"
        if is_due and await host_status.change_status(database, host, "draining", "roll"):
            await cycle.record("drain", f"Drain {host.name}, for the roll.")
    return f"Draining {', '.join(member.name for member in batch)}; {to_go} to go."
