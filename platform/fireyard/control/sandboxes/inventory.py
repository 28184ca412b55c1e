"""Reconciling the VMs that a worker reports in its heartbeat with the database."""

from contextlib import suppress
from typing import Literal

from fireyard.control.sandboxes.executor import Executor
from fireyard.model.errors import Code, FireyardError, NotFoundError
from fireyard.model.hosts import POOLED_GENERATION, Heartbeat, HeartbeatResponse, VmReport
from fireyard.model.sandboxes import State
from fireyard.store.database import Database
from fireyard.store.fleet import cached_disks, hosts, outages, pooled_vms
from fireyard.store.lifecycle import sandboxes, transitions
from fireyard.store.lifecycle.sandbox_rows import RESIDENT, SandboxRow
from fireyard.store.storage import snapshots

_VM_MISSING = "Its host no longer has the VM."


def judge_vm(
    sandbox: SandboxRow, host: str, report: VmReport | None
) -> Literal["agreed", "failed", "obsolete", "newer", "unknown"]:
    """Compare a sandbox's row with the host's report of its VM. None means that the VM is missing.

    - `agreed`: nothing to do.
    - `failed`: the VM has died, so the sandbox fails.
    - `obsolete`: the VM is a leftover, which the worker must remove.
    - `newer`: the database was restored from a backup, and must adopt the running VM.
    - `unknown`: the VM may hold user data, so it is kept and reported to operators.
    """
    if report is None:
        return "failed"
    if report.is_spare and sandbox.generation < report.generation <= sandbox.copy_generation:
        is_awaited = sandbox.operation == "move" and report.generation == sandbox.copy_generation
        return "agreed" if is_awaited else "obsolete"
    if report.generation > sandbox.generation:  # The database is from a backup.
        if sandbox.state == State.DELETED:
            return "obsolete"
        return "newer" if report.status == "running" and not report.is_spare else "unknown"
    if report.generation < sandbox.generation:
        return "obsolete"
    if sandbox.host != host:
        return "unknown"
    if sandbox.operation:
        return "agreed"
    if sandbox.state in (State.DELETED, State.SUSPENDED):
        return "obsolete"
    is_dead = sandbox.state in RESIDENT and report.status in ("broken", "stopped")
    return "failed" if is_dead else "agreed"


async def answer_heartbeat(
    database: Database, executor: Executor, heartbeat: Heartbeat
) -> HeartbeatResponse:
    """Record a heartbeat, and return the VMs and snapshots that the worker must remove."""
    remove: dict[str, int] = {}
    unknown = None
    if heartbeat.vms is not None:
        remove, unknown = await _reconcile(database, executor, heartbeat, heartbeat.vms)
        await outages.note_report(database, heartbeat.host, heartbeat.collected_after)
    unwanted = await snapshots.list_discarded_among(database, heartbeat.snapshots)
    recorded = await hosts.record_heartbeat(database, heartbeat, unknown)
    if recorded is None:
        raise NotFoundError(Code.NOT_FOUND, f"Host {heartbeat.host!r} has not registered.")
    await cached_disks.change(
        database, heartbeat.host, heartbeat.added_disks, heartbeat.removed_disks
    )
    return HeartbeatResponse(**vars(recorded), remove=remove, unwanted_snapshots=unwanted)


async def _reconcile(
    database: Database, executor: Executor, heartbeat: Heartbeat, vms: dict[str, VmReport]
) -> tuple[dict[str, int], list[str]]:
    """Return the VMs to remove, each with its generation, and the unknown VMs."""
    running = {vm_id: vm.generation for vm_id, vm in vms.items() if vm.status == "running"}
    # Read pools first, so that a VM that is claimed between the two queries appears in both.
    pooled = await _reconcile_pools(database, heartbeat, vms)
    agreed, known = await sandboxes.compare_with_host(
        database, heartbeat.host, list(vms), running, heartbeat.collected_after
    )
    unknown = set(vms) - pooled - agreed
    # A VM with no row may be newer than a restored backup, so it is reported and never removed.
    # The exception is a pooled VM that was never claimed, which holds no user data.
    remove = {
        vm_id: POOLED_GENERATION
        for vm_id in unknown - {sandbox.id for sandbox in known}
        if vms[vm_id].is_spare and vms[vm_id].generation == POOLED_GENERATION
    }
    unknown -= set(remove)
    for sandbox in known:
        report = vms.get(sandbox.id)
        match judge_vm(sandbox, heartbeat.host, report), report:
            case "unknown", _:
                continue
            case "failed", _:
                await executor.fail(sandbox, (report and report.reason) or _VM_MISSING)
            case "obsolete", VmReport(generation=generation):
                remove[sandbox.id] = generation
            case "newer", VmReport(generation=generation):
                with suppress(FireyardError):  # Without quota, the VM stays unknown.
                    await transitions.adopt_running_vm(
                        database, sandbox, heartbeat.host, generation
                    )
                continue
        unknown.discard(sandbox.id)
    return remove, sorted(unknown)


async def _reconcile_pools(
    database: Database, heartbeat: Heartbeat, vms: dict[str, VmReport]
) -> set[str]:
    """Return the healthy pooled VMs, and forget the pools' other VMs on this host."""
    rows = await pooled_vms.forget_missing(
        database, heartbeat.host, list(vms), heartbeat.collected_after
    )
    # A VM that is not on standby was claimed after the backup that this database came from.
    healthy = {
        vm_id
        for vm_id in rows
        if vms[vm_id].is_spare and vms[vm_id].status in ("starting", "running")
    }
    await pooled_vms.forget(database, sorted(set(rows) - healthy))
    return healthy
