"""`up`, `down`, `env` and `doctor`: a platform on this machine."""

import json
import os
import shlex
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from fireyard.cli.display import progress, show_table, tell
from fireyard.cli.options import AsJson
from fireyard.system.programs import HostError

if TYPE_CHECKING:
    from fireyard.local.doctor import Finding
    from fireyard.local.layout import DataDir, LocalConfig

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
        typer.Option(min=1, max=65535, help="The API's HTTP port on loopback. Default: 7720."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="How many workers to run. Default: 1.")
    ] = None,
    detach: Annotated[
        bool,
        typer.Option("--detach", "-d", help="Exit once the platform is up, and leave it running."),
    ] = False,
    vmm: Annotated[
        Literal["auto", "firecracker", "qemu"] | None,
        typer.Option(
            help="The VM monitor. On loopback, the default `auto` falls back to QEMU, which is for "
            "development only."
        ),
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS[:PORT]",
            help="Also serve TLS on this IP address. Default port: the public URL's, or 7723.",
        ),
    ] = None,
    public_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The https:// URL at which clients reach the platform."),
    ] = None,
    tls_cert: Annotated[
        Path | None,
        typer.Option(help="The certificate chain for --listen. Default: one from a generated CA."),
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(help="The private key of --tls-cert.")] = None,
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

    Needs root. Options that take a value, and FIREYARD_* settings in the environment, are saved in
    the data folder and apply to every later start. Without --detach, Ctrl-C stops the platform.
    """
    from fireyard.model.local_hosts import MAX_WORKERS

    if workers and workers > MAX_WORKERS:
        raise typer.BadParameter(f"the limit is {MAX_WORKERS}", param_hint="--workers")
    options = {
        "FIREYARD_PORT": port,
        "FIREYARD_WORKERS": workers,
        "FIREYARD_VMM": vmm,
        "FIREYARD_LISTEN": listen,
        "FIREYARD_PUBLIC_URL": public_url,
        "FIREYARD_TLS_CERT": tls_cert,
        "FIREYARD_TLS_KEY": tls_key,
    }
    os.environ.update({name: str(value) for name, value in options.items() if value})
    data = find_data_dir(data_dir)
    require_host_prerequisites(data)
    from fireyard.local import programs, systemd
    from fireyard.local.up import bring_up

    os.umask(0o022)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, signal.default_int_handler)
    started = bring_up(data, unset or (), restart, progress, tell)
    if systemd.is_installed_for(data) and systemd.is_stopped():
        with progress("Starting the service, so that a reboot saves the sandboxes"):
            systemd.start()
    if started.why_not_firecracker:
        tell(f"Not using Firecracker. {started.why_not_firecracker}")
    report_started(data, started.config, bool(data_dir), started.was_already_up)
    if detach or restart or started.was_already_up:
        return
    tell(f"Logs are in {data.logs}. Ctrl-C stops the platform.")
    try:
        while programs.watchdog(data).is_running():
            time.sleep(0.5)
    except KeyboardInterrupt:
        down(data.root)


def report_started(
    data: "DataDir", config: "LocalConfig", is_named: bool, was_already_up: bool = False
) -> None:
    """Print how to reach a running platform. `is_named` means that --data-dir was given."""
    if config.vmm == "qemu":
        tell("VMs run in QEMU's software emulation: slow, and for development only.")
    already = "already " if was_already_up else ""
    print(f"Fireyard is {already}up at {config.url}, with {config.vmm}.")
    if public := config.public:
        if not public.listener:
            tell(f"There is no --listen, so a proxy must forward {public.url} to {config.url}.")
        has_generated_ca = config.tls_dir == data.generated_ca.parent
        login = f"fireyard login {shlex.quote(public.url)}"
        if has_generated_ca:
            print(f"On other machines, copy {data.generated_ca} and run: {login} --ca-file ca.crt")
        else:
            print(f"On other machines, run: {login}")
    flag = f" --data-dir {shlex.quote(str(data.root))}" if is_named else ""
    print(f'To use it: eval "$(fireyard env{flag})"', flush=True)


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
    from fireyard.local.config import export_settings
    from fireyard.local.down import take_down
    from fireyard.system.files import locked

    data = find_data_dir(data_dir)
    if os.geteuid() != 0:
        raise HostError("`fireyard down` needs root. Run it with sudo.")
    if not data.lock.exists():
        tell(f"There is no platform in {data.root}.")
        return
    with locked(data.lock), progress("Stopping Fireyard"):
        if not discard:
            export_settings(data)  # Saving a sandbox is subject to the workers' timeouts.
        take_down(data, save_sandboxes=not discard)


def env(
    data_dir: DataDirOption = None,
    remote: Annotated[
        bool,
        typer.Option(
            "--remote",
            help="Use $FIREYARD_URL or the stored login, not the platform on this machine.",
        ),
    ] = False,
) -> None:
    """Print the variables that point clients at the platform.

    Run `eval "$(fireyard env)"` to configure both Fireyard's and E2B's clients. With
    --data-dir, FIREYARD_DATA_DIR is set too, so that commands such as `down` use the same folder.
    """
    from fireyard.client.discovery import find_connection
    from fireyard.model.connection import Connection, login_dir

    root = find_data_dir(data_dir).root
    login = None if data_dir else Connection.read(login_dir())
    if remote:
        url = os.environ.get("FIREYARD_URL", "").strip() or (login.url if login else None)
        if not url:
            raise HostError("--remote needs FIREYARD_URL and FIREYARD_API_KEY, or a stored login.")
        connection: Connection | None = find_connection(url, None)
    else:
        connection = Connection.read(root) or login
    if connection is None:
        raise HostError(
            f"No platform can be read in {root}. Run `fireyard up` first, use sudo, "
            "or run `fireyard login URL`."
        )
    folder = {"FIREYARD_DATA_DIR": str(root)} if data_dir and not remote else {}
    for name, value in (connection.variables | folder).items():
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
    """Check this machine's prerequisites, and its platform's health.

    Lists each problem with its remedy, and exits 1 if a check is `missing` or `failed`. With
    --bundle, writes an archive for a bug report instead.
    """
    if bundle:
        _write_bundle(file, include or [], data_dir, as_json)
        return
    if file or include:
        raise typer.BadParameter("FILE and --include go with --bundle")
    from fireyard.local.doctor import has_server_dependencies

    data = find_data_dir(data_dir)
    findings = _examine_host(data)
    if os.geteuid() == 0 and has_server_dependencies() and (data_dir or data.config_file.exists()):
        from fireyard.local.health import examine_platform

        findings += examine_platform(data, must_be_up=bool(data_dir))
    show_table(findings, "name status remedy", as_json)
    if any(finding.status in ("missing", "failed") for finding in findings):
        raise typer.Exit(1)


def _write_bundle(
    file: Path | None, included: list[Path], data_dir: Path | None, as_json: bool
) -> None:
    from fireyard.local.bug_report import Subject, write_bundle

    file = (
        file or Path(time.strftime("fireyard-%Y%m%dT%H%M%SZ.tar.gz", time.gmtime()))
    ).expanduser()
    missing = write_bundle(file, Subject.find(find_data_dir(data_dir), bool(data_dir)), included)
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


def find_data_dir(data_dir: Path | None) -> "DataDir":
    """Return the data folder that --data-dir names, or the default folder."""
    from fireyard.local.layout import DataDir
    from fireyard.model.connection import default_data_dir

    return DataDir((data_dir or default_data_dir()).expanduser().resolve())


def require_host_prerequisites(data: "DataDir") -> None:
    """Raise HostError, with the remedies, if this machine lacks a prerequisite."""
    missing = [
        f"  {finding.name}: {finding.remedy}"
        for finding in _examine_host(data)
        if finding.status == "missing"
    ]
    if missing:
        raise HostError("\n".join(["This machine lacks:", *missing]))


def _examine_host(data: "DataDir") -> list["Finding"]:
    from fireyard.local.doctor import examine_host
    from fireyard.local.saved_settings import read_saved_settings

    settings = {name: value for name, value in os.environ.items() if value}
    with suppress(HostError, OSError):  # The caller's next step reports an unreadable file.
        settings = read_saved_settings(data) | settings
    needs_qemu = settings.get("FIREYARD_VMM") == "qemu"
    return examine_host("FIREYARD_DATABASE_URL" not in settings, needs_qemu)
