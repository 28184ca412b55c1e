"""The service of each component, with the settings that connect the components."""

import os
import subprocess
import sys
from collections.abc import Sequence

from fireyard.control.cloud.provider import GroupSettings
from fireyard.local.layout import DataDir, LocalConfig, gateway_name
from fireyard.local.postgres import Postgres
from fireyard.local.service import Service
from fireyard.model.local_hosts import MAX_WORKERS, read_hosts, worker_name
from fireyard.system.hardware import default_memory_mib
from fireyard.system.programs import HostError, last_lines
from fireyard.worker.settings import WorkerTuning


def database_url(data: DataDir, config: LocalConfig) -> str:
    """Return the URL of the external database if there is one, or else of the platform's own."""
    return config.database_url or Postgres(data).url


def control(data: DataDir, config: LocalConfig) -> Service:
    """Return the control plane's service."""
    group = GroupSettings(
        name="local",
        scaling_group=str(data.hosts),
        min_size=config.workers,
        max_size=config.worker_limit,
        host_mib=_memory_mib(config),
    )
    public = config.public
    listener = public.listener if public else None
    local_ports_url = os.environ.get("FIREYARD_PORTS_URL") or f"http://localhost:{config.port}"
    settings = _settings(
        local_group=group.model_dump_json(),
        fleet_seconds=os.environ.get("FIREYARD_FLEET_SECONDS") or 1,
        listen_address="127.0.0.1",
        port=config.port,
        database_url=database_url(data, config),
        object_store=config.bucket or data.objects,
        allow_emulation=True,
        master_key_file=data.master_key,
        ports_url=(public.ports_url or "") if public else local_ports_url,
        public_url=public.url if public else "",
        tls_dir=config.tls_dir or "",
        tls_listen_address=listener.address if listener else "",
        tls_port=listener.port if listener else "",
        worker_token_file=data.worker_token,
        metrics_port=_metrics_port(0),
    )
    return Service(data, "control", _module("fireyard.control"), settings)


def worker(data: DataDir, config: LocalConfig, number: int) -> Service:
    """Return the service of the worker with this number."""
    settings = _settings(
        host_name=worker_name(number),
        metrics_port=_metrics_port(2 * number - 1),
        listen_address="127.0.0.1",
        worker_port=0,
        control_url=config.url,
        database_url="",
        worker_token_file=data.worker_token,
        worker_dir=data.worker_dir(number),
        guest_bundle_dir=config.guest_bundle_dir,
        gateway_socket=data.gateway_socket(number),
        gateway_uid=data.gateway_uid(number),
        vmm=config.vmm,
        firecracker_dir=config.firecracker_dir or "",
        cgroup_parent=data.cgroup_parent(number),
        first_uid=data.first_uid(number),
        host_memory_mib=_memory_mib(config),
        private_registries=os.environ.get("FIREYARD_PRIVATE_REGISTRIES") or "localhost,127.0.0.1",
    )
    return Service(data, worker_name(number), _module("fireyard.worker"), settings)


def gateway(data: DataDir, config: LocalConfig, number: int) -> Service:
    """Return the service of the gateway for the worker with this number."""
    settings = _settings(
        metrics_port=_metrics_port(2 * number),
        host_name=worker_name(number),
        control_url=config.url,
        database_url="",
        gateway_socket=data.gateway_socket(number),
        gateway_uid=data.gateway_uid(number),
    )
    return Service(data, gateway_name(number), _module("fireyard.gateway"), settings)


def servers(data: DataDir, config: LocalConfig) -> list[Service]:
    """Return the control plane, and the worker and gateway of each host that is not terminating."""
    numbers = _host_numbers(data)
    per_host = [service(data, config, n) for n in numbers for service in (worker, gateway)]
    return [control(data, config), *per_host]


def expected_servers(data: DataDir) -> list[Service]:
    """Return the same components as `servers`. These can only be inspected and stopped."""
    return _servers_by_name(data, _host_numbers(data))


def all_possible_servers(data: DataDir) -> list[Service]:
    """Return a service for every component that could be running. These can only be stopped."""
    return _servers_by_name(data, range(1, MAX_WORKERS + 1))


def watchdog(data: DataDir) -> Service:
    """Return the watchdog's service. The platform counts as up while the watchdog runs."""
    return Service(data, "watchdog", [*_module("fireyard.local.watchdog"), str(data.root)])


def run_worker_action(service: Service, action: str, stdin: str = "") -> None:
    """Run a one-off action of the worker, such as `park`. Raise HostError if the action fails."""
    done = subprocess.run(
        [*service.command, action],
        env=os.environ | service.settings,
        input=stdin.encode(),
        capture_output=True,
    )
    if done.returncode != 0:
        raise HostError(last_lines(done.stderr))


def _host_numbers(data: DataDir) -> list[int]:
    return [host.number for host in read_hosts(data.hosts) if not host.is_terminating]


def _servers_by_name(data: DataDir, numbers: Sequence[int]) -> list[Service]:
    names = ["control", *map(worker_name, numbers), *map(gateway_name, numbers)]
    return [Service(data, name) for name in names]


def _memory_mib(config: LocalConfig) -> int:
    configured = WorkerTuning.load().host_memory_mib
    return configured or default_memory_mib() // config.worker_limit


def _metrics_port(offset: int) -> int | str:
    first = os.environ.get("FIREYARD_METRICS_PORT")
    return int(first) + offset if first else ""


def _module(name: str) -> list[str]:
    return [sys.executable, "-P", "-m", name]


def _settings(**values: object) -> dict[str, str]:
    values["variables_were_checked"] = True
    return {f"FIREYARD_{name.upper()}": str(value) for name, value in values.items()}
