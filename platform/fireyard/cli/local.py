"""`up`, `down`, `env` and `doctor`: a platform on this machine."""

import json
import os
import shlex
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fireyard.cli.display import progress, show_table, tell
from fireyard.cli.options import AsJson
from fireyard.system.programs import HostError

if TYPE_CHECKING:
    from fireyard.local.layout import DataDir

DataDirOption = Annotated[
    Path | None,
    typer.Option(
        "--data-dir",
        help="The platform's data folder. Default: $FIREYARD_DATA_DIR, or /var/lib/fireyard.",
    ),
]


def up(
    data_dir: DataDirOption = None,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The API's port. Default: the last one used, or 7720."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, help="How many workers to run. Default: the last number used, or 1."),
    ] = None,
    detach: Annotated[
        bool,
        typer.Option("--detach", "-d", help="Exit once the platform is up, and leave it running."),
    ] = False,
    vmm: Annotated[
        Literal["auto", "firecracker", "qemu"],
        typer.Option(
            help="The VM monitor. `auto` falls back to QEMU, which is for development only."
        ),
    ] = "auto",
    unset: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Return a saved setting to its default. Repeatable."),
    ] = None,
    restart: Annotated[
        bool,
        typer.Option(
            "--restart", help="Restart the components, and detach. Sandboxes keep running."
        ),
    ] = False,
) -> None:
    """Start a whole platform on this machine.

    Needs root. FIREYARD_* settings in the environment are saved, and apply to every later start.
    Without --detach, Ctrl-C stops the platform.
    """
    from fireyard.model.local_hosts import MAX_WORKERS

    if workers and workers > MAX_WORKERS:
        raise typer.BadParameter(f"the limit is {MAX_WORKERS}", param_hint="--workers")
    data = _data(data_dir)
    _require_host_prerequisites(data, needs_qemu=vmm == "qemu")
    from fireyard.local import programs
    from fireyard.local.up import Wishes, bring_up

    os.umask(0o022)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    wishes = Wishes(port, workers, None if vmm == "auto" else vmm, unset or (), restart)
    started = bring_up(data, wishes, progress, tell)
    if started.why_not_firecracker:
        tell(f"Not using Firecracker. {started.why_not_firecracker}")
    if started.config.vmm == "qemu":
        tell("VMs run in QEMU's software emulation: slow, and for development only.")
    flag = f" --data-dir {shlex.quote(str(data.root))}" if data_dir else ""
    already = "already " if started.was_already_up else ""
    print(f"Fireyard is {already}up at {started.config.url}, with {started.config.vmm}.")
    print(f'To use it: eval "$(fireyard env{flag})"', flush=True)
    if detach or restart or started.was_already_up:
        return
    tell(f"Logs are in {data.logs}. Ctrl-C stops the platform.")
    try:
        while programs.watchdog(data).is_running():
            time.sleep(0.5)
    except KeyboardInterrupt:
        down(data.root)


def down(
    data_dir: DataDirOption = None,
    discard: Annotated[
        bool, typer.Option("--discard", help="Stop running sandboxes without saving them.")
    ] = False,
) -> None:
    """Stop the platform on this machine.

    Needs root. The data folder is kept. Running sandboxes are saved, and resume at the next
    `fireyard up`.
    """
    from fireyard.local.down import take_down
    from fireyard.local.saved_settings import export_saved_settings
    from fireyard.system.files import locked

    data = _data(data_dir)
    if os.geteuid() != 0:
        raise HostError("`fireyard down` needs root. Run it with sudo.")
    if not data.lock.exists():
        tell(f"There is no platform in {data.root}.")
        return
    with locked(data.lock), progress("Stopping Fireyard"):
        if not discard:
            export_saved_settings(data)  # Saving a sandbox is subject to the workers' timeouts.
        take_down(data, save_sandboxes=not discard)


def env(
    data_dir: DataDirOption = None,
    remote: Annotated[
        bool,
        typer.Option(
            "--remote", help="Use the platform at $FIREYARD_URL, not the platform on this machine."
        ),
    ] = False,
) -> None:
    """Print the variables that point clients at the platform.

    Run `eval "$(fireyard env)"` to configure both Fireyard's and E2B's clients.
    """
    from fireyard.model.connection import Connection

    url, api_key = (os.environ.get(f"FIREYARD_{name}", "").strip() for name in ("URL", "API_KEY"))
    if remote and not (url and api_key):
        raise HostError("--remote needs FIREYARD_URL and FIREYARD_API_KEY.")
    root = None if remote else _data(data_dir).root
    connection = Connection.read(root) if root else Connection(url=url.rstrip("/"), api_key=api_key)
    if connection is None:
        raise HostError(f"No platform can be read in {root}. Run `fireyard up` first, or use sudo.")
    for name, value in connection.variables.items():
        print(f"export {name}={shlex.quote(value)}")


def doctor(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="With --bundle: the archive to write. Default: ./fireyard-TIME.tar.gz."
        ),
    ] = None,
    bundle: Annotated[
        bool,
        typer.Option(
            "--bundle", help="Collect logs and status for a bug report, with secrets removed."
        ),
    ] = False,
    include: Annotated[
        list[Path] | None,
        typer.Option(
            exists=True, dir_okay=False, help="With --bundle: add the end of this log. Repeatable."
        ),
    ] = None,
    data_dir: DataDirOption = None,
    as_json: AsJson = False,
) -> None:
    """Check that this machine can run a platform.

    Lists what is missing and how to install it, and exits 1 if anything is missing. With --bundle,
    writes an archive for a bug report instead.
    """
    if bundle:
        _write_bundle(file, include or [], data_dir, as_json)
        return
    if file or include or data_dir:
        raise typer.BadParameter("FILE, --include and --data-dir go with --bundle")
    from fireyard.local.doctor import examine_host

    findings = examine_host(not os.environ.get("FIREYARD_DATABASE_URL"), needs_qemu=False)
    show_table(findings, "name status remedy", as_json)
    if any(finding.status == "missing" for finding in findings):
        raise typer.Exit(1)


def _write_bundle(
    file: Path | None, included: list[Path], data_dir: Path | None, as_json: bool
) -> None:
    from fireyard.local.bug_report import Subject, write_bundle

    file = (
        file or Path(time.strftime("fireyard-%Y%m%dT%H%M%SZ.tar.gz", time.gmtime()))
    ).expanduser()
    missing = write_bundle(file, Subject.find(_data(data_dir), bool(data_dir)), included)
    if as_json:
        print(json.dumps({"file": str(file), "missing": missing}, indent=2))
        return
    for name, reason in missing.items():
        tell(f"Left out {name}: {reason}")
    tell(
        "Secrets were removed. The archive names hosts, sandboxes and tenants: "
        "read it before you send it."
    )
    print(file)


def _data(data_dir: Path | None) -> "DataDir":
    from fireyard.local.layout import DataDir
    from fireyard.model.connection import default_data_dir

    return DataDir((data_dir or default_data_dir()).expanduser().resolve())


def _require_host_prerequisites(data: "DataDir", needs_qemu: bool) -> None:
    from fireyard.local.doctor import examine_host
    from fireyard.local.saved_settings import read_saved_settings

    saved = read_saved_settings(data) if os.geteuid() == 0 else {}
    has_database = os.environ.get("FIREYARD_DATABASE_URL") or "FIREYARD_DATABASE_URL" in saved
    missing = [
        f"  {finding.name}: {finding.remedy}"
        for finding in examine_host(not has_database, needs_qemu)
        if finding.status == "missing"
    ]
    if missing:
        raise HostError("\n".join(["This machine lacks:", *missing]))
