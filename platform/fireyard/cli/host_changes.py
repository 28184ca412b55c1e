"""`fireyard fleet recover`, and the output of the dry runs of a drain and a roll."""

from collections import Counter
from itertools import groupby
from typing import Annotated

import typer

import fireyard
from fireyard.cli.display import aligned, cell, show, show_table, table, tell
from fireyard.cli.options import AsJson, Host
from fireyard.model.plurals import counted

DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")
]


def recover(
    host: Host,
    from_disk: Annotated[
        bool,
        typer.Option(
            "--from-disk",
            help="Also boot the failed sandboxes whose disks still exist, as after a power cut.",
        ),
    ] = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Recover a fenced host's sandboxes, and report who lost what.

    Each sandbox goes back to its last save. Run the command again to retry, or to see the report
    again. Exits 1 if a recovery failed, or if a sandbox needs --from-disk.
    """
    reports = fireyard.Client().fleet.recover(host, from_disk=from_disk, dry_run=dry_run)
    if as_json:
        show_table(reports, "", as_json)
    elif not reports:
        print(f"No sandbox has failed on {cell(host)}.")
    else:
        for owner, own in groupby(reports, lambda it: f"{it.organisation}/{it.project}"):
            rows = [[f"  {it.sandbox}", it.outcome, it.state, cell(_loss_of(it))] for it in own]
            print(f"{owner}\n{aligned(rows)}")
    outcomes = Counter(report.outcome for report in reports)
    if outcomes:
        summary = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
        tell(f"Dry run, nothing has changed: {summary}." if dry_run else f"{summary}.")
    raise typer.Exit(1 if outcomes.keys() & {"failed", "has_disk"} else 0)


def _loss_of(report: "fireyard.RecoveredSandbox") -> str:
    loss = None
    if report.outcome == "recovered":
        amount = "the" if report.lost_seconds is None else f"{report.lost_seconds:.0f} s of"
        loss = f"Lost {amount} work after {cell(report.saved_at)}."
    elif report.outcome == "booted":
        loss = "Lost its processes, and any writes that were not on disk."
    return " ".join(filter(None, [loss, report.detail, report.volume_loss]))


def show_drain_plan(plan: "fireyard.DrainPlan", as_json: bool) -> None:
    """Print what a drain would do, and exit 1 if the drain would not finish."""
    if as_json:
        show(plan, as_json)
    else:
        print(table(plan.moves, "sandbox organisation project state memory_mib destination"))
        tenants = len({move.organisation for move in plan.moves})
        print(
            f"\n{counted(len(plan.moves), 'sandbox')} of {counted(tenants, 'tenant')} would move, "
            "with the loss of open connections."
        )
        if plan.failed_disks:
            print(f"The disks of {counted(plan.failed_disks, 'failed sandbox')} would be stored.")
    _exit_on(plan.obstacles)


def show_roll_plan(plan: "fireyard.RollPlan", as_json: bool) -> None:
    """Print what a roll would do, and exit 1 if the roll would not proceed."""
    if as_json:
        show(plan, as_json)
    else:
        batches = [[str(number), cell(hosts)] for number, hosts in enumerate(plan.batches, 1)]
        print(aligned([["BATCH", "HOSTS"], *batches]), end="\n\n")
        print(table(plan.tenants, "organisation sandboxes"))
        moving = counted(sum(tenant.sandboxes for tenant in plan.tenants), "sandbox")
        suspended = counted(plan.suspended_sandboxes, "suspended sandbox")
        print(
            f"\n{moving} would move, with the loss of open connections.\n"
            f"The new hosts must be able to restore {suspended} and "
            f"{counted(plan.checkpoints, 'checkpoint')}."
        )
    _exit_on(plan.obstacles)


def _exit_on(obstacles: list[str]) -> None:
    for obstacle in obstacles:
        tell(obstacle)
    raise typer.Exit(1 if obstacles else 0)
