"""The checks that `fireyard doctor` makes of a platform on this machine."""

import asyncio
import shutil
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from fireyard.client import AsyncClient
from fireyard.local import programs, systemd
from fireyard.local.config import describe_pending_settings
from fireyard.local.doctor import Finding
from fireyard.local.layout import DataDir, LocalConfig
from fireyard.local.postgres import Postgres
from fireyard.local.preflight import check_settings, require_complete_data
from fireyard.local.saved_settings import read_saved_settings
from fireyard.local.server_certificate import describe_weaknesses, read_installed_certificate
from fireyard.local.settings import describe_unknown_saved_settings, validate_settings
from fireyard.model.connection import Connection
from fireyard.model.errors import FireyardError
from fireyard.model.fleet import FleetStatus
from fireyard.model.limits import GIB
from fireyard.system.programs import HostError

_API_SECONDS = 10
_LOW_DISK_GIB = 5
_FULL_DISK_GIB = 1


def examine_platform(data: DataDir, must_be_up: bool) -> list[Finding]:
    """Check the platform's data, service, processes, API and certificate, and change nothing.

    A platform that was stopped is only a warning, unless `must_be_up` or it has a service.
    """
    findings = [_check_saved_state(data)]
    try:
        config = data.read_config()
    except HostError as error:
        return [_failed("platform", str(error))]
    if config is None:
        advice = f"No platform has started in {data.root}. Run `fireyard up{data.option}`."
        return [*findings, _failed("platform", advice)]
    has_service = systemd.is_installed_for(data)
    findings += [_check_service(data, has_service), _check_free_space(data)]
    database = [] if config.database_url else [Postgres(data).stoppable()]
    services = [programs.watchdog(data), *database, *programs.expected_servers(data)]
    stopped = [service for service in services if not service.is_running()]
    if stopped == services:
        advice = f"The platform is down. Run `{systemd.restart_command(data)}`."
        return [*findings, (_failed if must_be_up or has_service else _warning)("platform", advice)]
    for service in services:
        advice = f"Not running. Read {service.log}, then run `{systemd.restart_command(data)}`."
        findings.append(_failed(service.name, advice) if service in stopped else _ok(service.name))
    findings += _check_api(data)
    findings += _check_public_access(config)
    return findings


def _check_saved_state(data: DataDir) -> Finding:
    """Check what the next start would check."""
    name = "settings and data"
    try:
        saved = read_saved_settings(data)
        settings = validate_settings(saved)
        check_settings(data, settings)
        require_complete_data(data, settings)
        pending = describe_pending_settings(data)
    except HostError as error:
        return _failed(name, f"The next start would fail. {error}")
    warnings = " ".join(filter(None, [*describe_unknown_saved_settings(saved), pending]))
    return _warning(name, warnings) if warnings else _ok(name)


def _check_service(data: DataDir, is_installed: bool) -> Finding:
    if not is_installed:
        advice = f"A reboot saves no sandbox. Run `fireyard service install{data.option}`."
        return _warning("service", advice)
    states = [systemd.read_property(name) for name in ("UnitFileState", "ActiveState")]
    if states[0] == "enabled" and states[1] in ("active", "reloading"):
        return _ok("service")
    advice = "Read `journalctl -u fireyard`, then run `systemctl enable --now fireyard`."
    return _failed("service", f"The unit is {' and '.join(states)}. {advice}")


def _check_free_space(data: DataDir) -> Finding:
    folders = filter(Path.exists, (data.root, data.volume))
    free_gib, folder = min((shutil.disk_usage(path).free / GIB, path) for path in folders)
    if free_gib >= _LOW_DISK_GIB:
        return _ok("free space")
    advice = f"{folder} has {free_gib:.1f} GiB free. Free some space, or saves will fail."
    return (_failed if free_gib < _FULL_DISK_GIB else _warning)("free space", advice)


def _check_api(data: DataDir) -> Iterator[Finding]:
    restart = f"Run `{systemd.restart_command(data)}`."
    if (connection := Connection.read(data.root)) is None:
        yield _failed("API", f"The platform's connection file is unreadable. {restart}")
        return
    client = AsyncClient(connection.url, connection.api_key, retry_seconds=0)
    try:
        fleet = asyncio.run(asyncio.wait_for(client.fleet.status(), _API_SECONDS))
    except TimeoutError:
        yield _failed("API", f"There was no answer within {_API_SECONDS} seconds. {restart}")
    except FireyardError as error:
        yield _failed("API", f"{error.detail.rstrip('.')}. {restart}")
    else:
        yield _ok("API")
        yield from _check_fleet(fleet, restart)


def _check_fleet(fleet: FleetStatus, restart: str) -> Iterator[Finding]:
    unready = [host.name for host in fleet.hosts if not (host.is_ready and host.has_gateway)]
    if unready:
        yield _failed("hosts", f"Not ready, or without a gateway: {', '.join(unready)}. {restart}")
    else:
        yield _ok("hosts")
    for name, detail in fleet.alerts.items():
        yield _warning(f"alert {name}", f"{detail} See `fireyard fleet status`.")


def _check_public_access(config: LocalConfig) -> Iterator[Finding]:
    if config.public and config.public.is_beyond_loopback and config.vmm == "qemu":
        yield _warning(
            "VMM", "Other machines can start VMs in QEMU, which is no security boundary."
        )
    if not (config.public and config.tls_dir):
        return
    try:
        certificate = read_installed_certificate(config.tls_dir)
    except HostError as error:
        yield _failed("TLS certificate", str(error))
        return
    weaknesses = " ".join(describe_weaknesses(certificate, config.public))
    report = _failed if certificate.expires_at < datetime.now(UTC) else _warning
    yield report("TLS certificate", weaknesses) if weaknesses else _ok("TLS certificate")


def _ok(name: str) -> Finding:
    return Finding(name=name, status="ok")


def _warning(name: str, remedy: str) -> Finding:
    return Finding(name=name, status="warning", remedy=remedy)


def _failed(name: str, remedy: str) -> Finding:
    return Finding(name=name, status="failed", remedy=remedy)
