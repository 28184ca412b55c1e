"""`fireyard backup`: back up, verify and restore a platform that runs on one server."""

import os
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fireyard.cli.display import cell, progress, show, tell
from fireyard.cli.local import DataDirOption, find_data_dir
from fireyard.cli.options import AsJson, new_group
from fireyard.model.plurals import counted
from fireyard.system.programs import HostError

if TYPE_CHECKING:
    from fireyard.local.backup.restore import Restored
    from fireyard.local.layout import DataDir

app = new_group("Back up and restore a platform that runs on one server.")

Folder = Annotated[Path, typer.Argument(help="The backup's folder.")]


@app.command()
def create(folder: Folder, data_dir: DataDirOption = None, as_json: AsJson = False) -> None:
    """Back up the database, objects, master key and settings.

    Needs root. The platform keeps running. If the folder already holds a backup, only new objects
    are copied, and the new backup replaces the old backup once it is complete.
    """
    folder, data = _prepare("create", folder, data_dir)
    from fireyard.local.backup.create import create_backup
    from fireyard.local.backup.source import open_source

    with progress("Backing up"), open_source(data) as source:
        created = create_backup(source, folder)
    if as_json:
        show(created, as_json)
        return
    print(
        f"Backed up {data.root} to {folder}: {_megabytes(created.bytes)}. Copied "
        f"{created.copied_objects:,} of {created.objects:,} objects "
        f"({_megabytes(created.copied_bytes)})."
    )
    if saved := created.running_sandboxes - created.unsaved_sandboxes:
        print(f"The backup has {counted(saved, 'running sandbox')} as of the last save.")
    if created.unsaved_sandboxes:
        print(f"The backup lacks {counted(created.unsaved_sandboxes, 'sandbox')} with no save.")


@app.command()
def verify(
    folder: Folder,
    data_dir: Annotated[
        Path | None, typer.Option(help="Has no effect: a backup is checked without its platform.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Exit 1 if a backup has a missing, truncated or altered file."""
    from fireyard.local.backup.verify import verify_backup

    verified = verify_backup(folder.expanduser().resolve())
    if as_json:
        show(verified, as_json)
    else:
        for damaged in verified.damage:
            print(f"{damaged.path} {damaged.problem}.")
        outcome = f"{len(verified.damage):,} damaged" if verified.damage else "all intact"
        print(
            f"Checked {verified.files:,} files ({_megabytes(verified.bytes)}) of the backup of "
            f"{cell(verified.created_at)}: {outcome}."
        )
    if verified.damage:
        raise HostError(
            "The backup is damaged. If its platform is healthy, `fireyard backup create` repairs "
            "the backup. Otherwise use another backup."
        )


@app.command()
def restore(
    folder: Folder,
    data_dir: DataDirOption = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Replace an existing platform without asking.")
    ] = False,
    keep_data_disk: Annotated[
        bool,
        typer.Option(
            "--keep-data-disk",
            help="Keep the workers' data disk, so that the sandboxes that `fireyard down` saved "
            "resume with their latest state.",
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Restore a backup to an empty folder or a stopped platform.

    Needs root. A replaced platform is moved aside, and the keys and credentials that it had revoked
    stay revoked. Afterwards, run `fireyard up`.
    """
    folder, data = _prepare("restore", folder, data_dir)
    from fireyard.local.backup.restore import restore_backup

    def confirm(created_at: datetime) -> None:
        if yes:
            return
        question = f"Replace the platform in {data.root} with the backup of {cell(created_at)}?"
        if not (sys.stdin.isatty() and typer.confirm(question, err=True)):
            raise HostError(
                f"{data.root} already holds a platform, so nothing was changed. To replace the "
                f"platform with the backup of {cell(created_at)}, add --yes."
            )

    restored = restore_backup(folder, data, keep_data_disk, confirm, progress)
    if reason := restored.why_revocations_are_unknown:
        tell(
            f"Warning: {reason} API keys and credentials that were revoked after "
            f"{cell(restored.created_at)} may work again. Revoke them again."
        )
    if as_json:
        show(restored, as_json)
        return
    _describe(restored)
    print(f"Start the platform with `fireyard up --detach{data.option}`.")
    for host in restored.hosts_to_recover:
        print(f"Then run `fireyard fleet recover {host}`.")
    if keep_data_disk:
        print("When every worker is ready, run `fireyard fleet scale --retiring on`.")


def _describe(restored: "Restored") -> None:
    print(f"Restored the backup of {cell(restored.created_at)} to {restored.data_dir}.")
    for label, items in {
        "API keys that stay revoked": restored.revoked_keys,
        "Credentials that stay revoked": restored.revoked_credentials,
        "Sandboxes that were running, and can return to their last save": restored.recoverable,
        "Sandboxes that are lost, because they were never saved": restored.never_saved,
        "Settings removed, because the data is now in the data folder": restored.removed_settings,
    }.items():
        if items:
            print(f"{label}: {' '.join(items)}")
    if restored.replaced:
        print(f"The replaced platform is in {restored.replaced}.")


def _prepare(command: str, folder: Path, data_dir: Path | None) -> "tuple[Path, DataDir]":
    from fireyard.local.backup.folder import require_separate

    if os.geteuid() != 0:
        raise HostError(f"`fireyard backup {command}` needs root. Run it with sudo.")
    # A temporary PostgreSQL must be stopped, whatever ends the command.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    folder = folder.expanduser().resolve()
    data = find_data_dir(data_dir)
    require_separate(folder, data.root)
    return folder, data


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
