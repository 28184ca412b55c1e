"""Replacing hosts a batch at a time: launch the new, try them, and only then drain the old."""

import logging
from collections import Counter

from fireyard.control.cloud.provider import Group
from fireyard.control.fleet.canary import Trial, TrialFailedError
from fireyard.control.fleet.reconcile_pass import ReconcilePass
from fireyard.control.fleet.state import FleetState, Member
from fireyard.control.fleet.unrestorable import count_stranded
from fireyard.control.wiring import Services
from fireyard.model.errors import FireyardError
from fireyard.model.fleet import ChangeRoll, Stranded
from fireyard.store.fleet import host_status, rolls
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.fleet.rolls import Progress, RollRow

log = logging.getLogger(__name__)


async def roll_fleet(this: ReconcilePass) -> None:
    roll = await _follow_image(this)
    if roll is None:
        return
    is_rejected = roll.stranded and roll.progress.version == _version_of(this.survey)
    if roll.state == "failed":
        this.alerts["roll_failed"] = roll.reason
        return
    if roll.state == "cancelled" and is_rejected:
        this.alerts["image_rejected"] = "New hosts still get the image with which a roll failed."
    for member in this.survey.members:
        if member.host and member.host.status == "on_trial":
            await _put_on_trial(this, roll, member, member.host)
    if roll.state == "running" and (reason := await _advance(this, roll)):
        await rolls.report(this.services.database, roll, reason)


async def _follow_image(this: ReconcilePass) -> RollRow | None:
    """A new image starts a roll, or gives a failed one another try. Returns the latest roll."""
    database, survey, roll = this.services.database, this.survey, this.survey.roll
    version = _version_of(survey)
    is_news = roll is not None and roll.progress.version not in (None, version)
    if roll and roll.is_unfinished and is_news:
        again = ChangeRoll(state="running" if roll.state == "failed" else None, may_strand=False)
        roll = await rolls.change(database, again) or roll
    elif roll is None or roll.state == "done" or is_news:
        has_outdated = any(
            m.instance.is_outdated and not m.instance.is_terminating for m in survey.members
        )
        if has_outdated and (started := await rolls.start(database, 1, replaces_all=False)):
            await this.record("roll", "Start a roll: some hosts have an older image.")
            roll = started
    if roll and roll.is_unfinished and roll.progress.version != version:
        progress = Progress(version=version)
        await rolls.note_progress(database, roll, progress)
        roll = roll.model_copy(update={"progress": progress})
    return roll


def _version_of(survey: FleetState) -> str:
    return " ".join(group.version for group in survey.groups)


def _is_old(roll: RollRow, member: Member) -> bool:
    instance = member.instance
    return instance.is_outdated or (roll.replaces_all and instance.launched_at < roll.started_at)


def _old_hosts(survey: FleetState, roll: RollRow, like: Member | None = None) -> list[HostRow]:
    return [
        member.host
        for member in survey.members
        if member.host and _is_old(roll, member) and (like is None or member.group is like.group)
        if member.host.status not in ("on_trial", "ending") and not member.host.lost_at
    ]


async def _put_on_trial(this: ReconcilePass, roll: RollRow, member: Member, host: HostRow) -> None:
    if _is_old(roll, member):  # It was already on its way, or its image has been withdrawn.
        await host_status.change_status(this.services.database, host, "draining", "roll")
    elif host.is_ready and host.has_gateway:
        trying = _try(this.services, this.survey, roll, member, host)
        this.services.background.start_once(f"trial {host.name}", trying)
    elif this.survey.seconds_since(host.joined_at) > this.services.settings.host_replace_seconds:
        cause = f"Host {host.name} never became ready."
        await _fail_trial(this.services, this.survey, roll, host, cause)


async def _try(
    services: Services, survey: FleetState, roll: RollRow, member: Member, host: HostRow
) -> None:
    trial = Trial(services, host)
    try:
        await trial.smoke()
        try:
            await trial.prove(_old_hosts(survey, roll, like=member))
        except TrialFailedError:
            if not roll.may_strand:
                raise
    except TrialFailedError as error:
        await _fail_trial(services, survey, roll, host, str(error))
    except FireyardError as error:
        log.warning("the trial of host %s must wait: %r", host.name, error.detail)
        await host_status.note_problem(services.database, host, error.detail)
        if survey.seconds_since(host.joined_at) > services.settings.host_join_seconds:
            cause = f"Host {host.name} could not be tried. {error}"
            await _fail_trial(services, survey, roll, host, cause)
    else:
        await host_status.change_status(services.database, host, "in_service")


async def _fail_trial(
    services: Services, survey: FleetState, roll: RollRow, host: HostRow, cause: str
) -> None:
    """Stop the roll. If the roll was already cancelled, keep only this host out of service."""
    if roll.state != "cancelled":
        await _fail(services, survey, roll, cause)
    elif await host_status.change_status(services.database, host, "cordoned", "roll"):
        log.error("host %s is cordoned: %r", host.name, cause)
        cordoned = host.model_copy(update={"status": "cordoned", "problem": None})
        await host_status.note_problem(services.database, cordoned, cause)


async def _fail(services: Services, survey: FleetState, roll: RollRow, cause: str) -> None:
    """Stop, and count what would be lost if all the old hosts were replaced all the same."""
    new = [m.host for m in survey.members if m.host and m.is_serving and not _is_old(roll, m)]
    stranded = count_stranded(survey.dependants, _old_hosts(survey, roll), new)
    reason = (
        f"{cause} Going on would strand {stranded.sandboxes} suspended sandbox(es) and "
        f"{stranded.checkpoints} checkpoint(s)."
    )
    log.error("the roll has stopped: %r", reason)
    await rolls.fail(services.database, reason, stranded)


async def _advance(this: ReconcilePass, roll: RollRow) -> str | None:
    """Take the next step. Returns what the roll is now doing, unless it has just stopped."""
    database, survey = this.services.database, this.survey
    old = [m for m in survey.members if _is_old(roll, m) and not m.instance.is_terminating]
    if not old:
        if untried := [host.name for host in survey.hosts if host.status == "on_trial"]:
            return f"Trying {', '.join(untried)}."
        if not survey.serving and any(map(survey.booting, survey.groups)):
            return "Waiting for the first new host."
        if await rolls.report(database, roll, "Every host is new.", is_done=True):
            await this.record("roll", "The roll is done.")
        return None
    if why_stale := this.why_stale:
        return f"Waiting: {why_stale}."
    for name in ("growing", "retiring"):
        if (switch := getattr(survey.fleet, name)) != "on":
            return f"Waiting: {name} is `{switch}`. It would replace {len(old)} host(s)."
    batch = [member for member in old if member.instance.id in roll.progress.leaving]
    if not batch:
        return await _begin_batch(this, roll, old)
    return await _await_new(this, roll) or await _drain(this, roll, batch, len(old))


async def _begin_batch(this: ReconcilePass, roll: RollRow, old: list[Member]) -> str:
    survey = this.survey
    if this.changed_groups:
        return f"{len(old)} host(s) to go."
    room = {group.settings.name: group.ceiling - group.desired for group in survey.groups}
    # What a group has above its maximum, from a batch that was cut short, needs no replacement.
    surplus = {
        group.settings.name: max(0, _count_serving(survey, group) - group.settings.max_size)
        for group in survey.groups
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
        return f"Waiting: {len(old)} host(s) are old, but {cause}."
    # One that is already on its way out needs no replacement from the roll.
    needed = Counter(m.instance.group for m in leaving if m.host and m.host.status != "draining")
    awaited = {
        name: _count_new(survey, roll, name) + count
        for name, count in (needed - Counter(surplus)).items()
    }
    ids = [member.instance.id for member in leaving]
    progress = Progress(version=roll.progress.version, leaving=ids, awaited=awaited)
    await rolls.note_progress(this.services.database, roll, progress)
    return f"Replacing {', '.join(member.name for member in leaving)}; {len(old)} to go."


def _count_serving(survey: FleetState, group: Group) -> int:
    return sum(member.is_serving for member in survey.members_of(group))


def _count_new(survey: FleetState, roll: RollRow, group: str) -> int:
    return sum(
        member.is_serving and not _is_old(roll, member)
        for member in survey.members
        if member.instance.group == group
    )


async def _await_new(this: ReconcilePass, roll: RollRow) -> str | None:
    survey, waiting = this.survey, []
    for group in survey.groups:
        name = group.settings.name
        lacking = roll.progress.awaited.get(name, 0) - _count_new(survey, roll, name)
        if lacking > 0:
            await this.grow(group, lacking - survey.booting(group), "for the roll")
            waiting.append(f"{lacking} new host(s) in {name}")
    return f"Waiting for {', '.join(waiting)}." if waiting else None


async def _drain(this: ReconcilePass, roll: RollRow, batch: list[Member], to_go: int) -> str | None:
    database, survey = this.services.database, this.survey
    leaving = [member.host for member in batch if member.host]
    staying = [host for host in survey.serving if host not in leaving]
    if not roll.may_strand and count_stranded(survey.dependants, leaving, staying) != Stranded():
        await _fail(this.services, survey, roll, "No new host is known to load every snapshot.")
        return None
    for host in leaving:
        is_due = host.status in ("in_service", "cordoned") or host.cause == "operator"
        if is_due and await host_status.change_status(database, host, "draining", "roll"):
            await this.record("drain", f"Drain {host.name}, for the roll.")
    return f"Draining {', '.join(member.name for member in batch)}; {to_go} to go."
