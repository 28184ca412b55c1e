"""The pod template of each app."""

from collections.abc import Mapping, Sequence

import pulumi
from pulumi_kubernetes.core import v1

from fireyard.model.connection import DEFAULT_PORT
from fireyard.model.hosts import WORKER_TOKEN_AUDIENCE
from infra.k8s.names import GROUP_LABEL, HOST_TAINT
from infra.k8s.template_builds import FILES_DIR, BuildCommand
from infra.pins import PINS

APP_LABEL = "app.kubernetes.io/name"
WORKER_PORT = 7721
METRICS_PORT = 7722
METRICS_PORT_NAME = "metrics"
POD_LOGS_DIR = "/var/log/pods"
SCRATCH_DIR = "/tmp"
LOG_SHIPPER_FILE = "fluent-bit.yaml"
LOG_SHIPPER_STATE_DIR = "/var/lib/fluent-bit"  # A host path, so the state outlives the pod.
# These paths must match those in hostimage/.
IMAGES_DIR = "/opt/fireyard/images"
DATA_DISK_DIR = "/var/lib/fireyard"
FIRECRACKER_DIR = "/opt/firecracker"

_TOKEN_DIR = "/var/run/secrets/fireyard"
_UID = 10001
# No pod uses the host's network, so every pod can use the same port.
_METRICS_SETTINGS = {
    "FIREYARD_METRICS_ADDRESS": "0.0.0.0",
    "FIREYARD_METRICS_PORT": str(METRICS_PORT),
}
_METRICS: v1.ContainerPortArgsDict = {"name": METRICS_PORT_NAME, "container_port": METRICS_PORT}
# A tmpfs folder that holds only the socket on which a worker listens for its gateway.
_SOCKET_DIR = "/run/fireyard"
_SOCKET_SETTINGS = {
    "FIREYARD_GATEWAY_SOCKET": f"{_SOCKET_DIR}/gateway.sock",
    "FIREYARD_GATEWAY_UID": str(_UID),
}
_SOCKET_VOLUME: v1.VolumeArgsDict = {
    "name": "link",
    "host_path": {"path": _SOCKET_DIR, "type": "DirectoryOrCreate"},
}
_TRUST_DIR = "/etc/fireyard/trust"
_TRUST_ANNOTATION = "fireyard/ca-certificates"
_UNPRIVILEGED: v1.SecurityContextArgsDict = {
    "run_as_non_root": True,
    "run_as_user": _UID,
    "allow_privilege_escalation": False,
    "read_only_root_filesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccomp_profile": {"type": "RuntimeDefault"},
}

Environment = Mapping[str, pulumi.Input[str]]


def labels_of(app: str) -> dict[str, str]:
    """Return the labels that select an app's pods."""
    return {APP_LABEL: app, "app.kubernetes.io/part-of": "fireyard"}


def control_pod(image: pulumi.Input[str], env: Environment) -> v1.PodTemplateSpecArgsDict:
    """Return the pod of a control plane replica."""
    command = ["python", "-m", "fireyard.control"]
    container = _container("control", image, command, {**_METRICS_SETTINGS, **env})
    # Readiness ignores the database. Otherwise a database outage would remove every replica at
    # once, and clients would lose the error that names the cause.
    health_check: v1.HTTPGetActionArgsDict = {"path": "/healthz", "port": DEFAULT_PORT}
    container |= {
        "ports": [{"container_port": DEFAULT_PORT}, _METRICS],
        "startup_probe": {
            "http_get": {"path": "/readyz", "port": DEFAULT_PORT},
            "period_seconds": 2,
            "failure_threshold": 90,
        },
        "readiness_probe": {"http_get": health_check, "period_seconds": 5, "timeout_seconds": 3},
        "liveness_probe": {"http_get": health_check, "timeout_seconds": 5, "failure_threshold": 6},
        # Keep serving until every node has stopped sending requests here.
        "lifecycle": {"pre_stop": {"sleep": {"seconds": 10}}},
    }
    spec = _spec("control", container)
    spec |= {
        "automount_service_account_token": True,  # Needed to verify workers' tokens.
        "topology_spread_constraints": [
            {
                "max_skew": 1,
                "topology_key": key,
                "when_unsatisfiable": "ScheduleAnyway",
                "label_selector": {"match_labels": labels_of("control")},
            }
            for key in ("topology.kubernetes.io/zone", "kubernetes.io/hostname")
        ],
    }
    return {"metadata": {"labels": labels_of("control")}, "spec": spec}


def job_pod(
    app: str,
    image: pulumi.Input[str],
    command: Sequence[pulumi.Input[str]],
    env: Environment,
    secret: pulumi.Input[str],
    from_secret: Mapping[str, str],
) -> v1.PodTemplateSpecArgsDict:
    """Return a pod that runs one command. `from_secret` maps variables to keys of `secret`."""
    secrets = [_from_secret(name, secret, key) for name, key in from_secret.items()]
    spec = _spec(app, _container(app, image, command, env, secrets))
    spec["restart_policy"] = "Never"
    return {"metadata": {"labels": labels_of(app)}, "spec": spec}


def templates_pod(
    builds: Sequence[BuildCommand],
    image: pulumi.Input[str],
    env: Environment,
    keys: pulumi.Input[str],
    files: pulumi.Input[str],
) -> v1.PodTemplateSpecArgsDict:
    """Return a pod that runs the builds in order, with all but the last as init containers."""
    containers = []
    for number, build in enumerate(builds, start=1):
        secrets = [_from_secret("FIREYARD_API_KEY", keys, "smoke")]
        if build.password_file:
            secrets.append(_from_secret("FIREYARD_REGISTRY_PASSWORD", files, build.password_file))
        command = [word.replace("$", "$$") for word in build.command]  # Kubelet expands $(NAME).
        container = _container(f"build-{number}", image, command, env, secrets)
        container["volume_mounts"] = [{"name": "files", "mount_path": FILES_DIR, "read_only": True}]
        containers.append(container)
    spec = _spec("templates", containers[-1])
    spec |= {
        "restart_policy": "Never",
        "volumes": [{"name": "files", "secret": {"secret_name": files}}],
    }
    if containers[:-1]:
        spec["init_containers"] = containers[:-1]
    return {"metadata": {"labels": labels_of("templates")}, "spec": spec}


def worker_pod(
    group: str, image: pulumi.Input[str], env: Environment
) -> v1.PodTemplateSpecArgsDict:
    """Return the privileged pod that runs the VMs on each host of a group."""
    own_settings = {
        "FIREYARD_WORKER_PORT": str(WORKER_PORT),
        "FIREYARD_WORKER_DIR": f"{DATA_DISK_DIR}/worker",
        "FIREYARD_WORKER_TOKEN_FILE": f"{_TOKEN_DIR}/token",
        "FIREYARD_GUEST_BUNDLE_DIR": f"{IMAGES_DIR}/bundle",
        "FIREYARD_FIRECRACKER_DIR": FIRECRACKER_DIR,
        **_SOCKET_SETTINGS,
        **_METRICS_SETTINGS,
    }
    from_pod: list[v1.EnvVarArgsDict] = [
        {"name": name, "value_from": {"field_ref": {"field_path": path}}}
        for name, path in (
            ("FIREYARD_HOST_NAME", "spec.nodeName"),
            ("FIREYARD_LISTEN_ADDRESS", "status.podIP"),
        )
    ]
    command = ["python", "-m", "fireyard.worker"]
    container = _container("worker", image, command, {**own_settings, **env}, from_pod)
    container |= {
        "security_context": {"privileged": True, "run_as_user": 0, "run_as_group": 0},
        # No memory limit: the page cache of templates and snapshots is charged to this pod.
        "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}},
        "ports": [{"container_port": WORKER_PORT}, _METRICS],
        "readiness_probe": {"tcp_socket": {"port": WORKER_PORT}, "period_seconds": 5},
        "volume_mounts": [
            {"name": "volume", "mount_path": DATA_DISK_DIR},
            {"name": "firecracker", "mount_path": FIRECRACKER_DIR, "read_only": True},
            {"name": "cgroups", "mount_path": "/sys/fs/cgroup"},
            {"name": "token", "mount_path": _TOKEN_DIR, "read_only": True},
            {"name": "link", "mount_path": _SOCKET_DIR},
        ],
    }
    token: v1.ServiceAccountTokenProjectionArgsDict = {
        "path": "token",
        "audience": WORKER_TOKEN_AUDIENCE,
        "expiration_seconds": 3600,
    }
    spec = _host_spec("worker", group, container)
    spec |= {
        # With the host's process ids and cgroups, a VM is not part of this pod and outlives it.
        "host_pid": True,
        "volumes": [
            {"name": "volume", "host_path": {"path": DATA_DISK_DIR, "type": "Directory"}},
            {"name": "firecracker", "host_path": {"path": FIRECRACKER_DIR, "type": "Directory"}},
            {"name": "cgroups", "host_path": {"path": "/sys/fs/cgroup", "type": "Directory"}},
            {"name": "token", "projected": {"sources": [{"service_account_token": token}]}},
            _SOCKET_VOLUME,
        ],
    }
    return {"metadata": {"labels": labels_of("worker") | {GROUP_LABEL: group}}, "spec": spec}


def gateway_pod(
    group: str,
    image: pulumi.Input[str],
    env: Environment,
    processes: int,
    buffers_mib: int,
    ca_certificates: str | None,
) -> v1.PodTemplateSpecArgsDict:
    """Return the unprivileged pod that carries sandboxes' traffic on each host of a group."""
    trust = {"FIREYARD_EGRESS_CA_FILE": f"{_TRUST_DIR}/ca.pem"} if ca_certificates else {}
    command = ["python", "-m", "fireyard.gateway"]
    settings = {**_SOCKET_SETTINGS, **_METRICS_SETTINGS, **trust, **env}
    container = _container("gateway", image, command, settings)
    container |= {
        "ports": [_METRICS],
        "resources": {
            "requests": {"cpu": f"{250 * processes}m", "memory": "512Mi"},
            "limits": {"memory": f"{1024 * processes + buffers_mib}Mi"},
        },
        "volume_mounts": [
            {"name": "link", "mount_path": _SOCKET_DIR, "read_only": True},
            {"name": "trust", "mount_path": _TRUST_DIR, "read_only": True},
        ],
    }
    # The gateway reads the certificates only once. As an annotation, a change replaces the pod.
    annotation: v1.DownwardAPIVolumeFileArgsDict = {
        "path": "ca.pem",
        "field_ref": {"field_path": f"metadata.annotations['{_TRUST_ANNOTATION}']"},
    }
    spec = _host_spec("gateway", group, container)
    spec["volumes"] = [_SOCKET_VOLUME, {"name": "trust", "downward_api": {"items": [annotation]}}]
    return {
        "metadata": {
            "labels": labels_of("gateway") | {GROUP_LABEL: group},
            "annotations": {_TRUST_ANNOTATION: ca_certificates or ""},
        },
        "spec": spec,
    }


def log_shipper_pod(files: pulumi.Input[str]) -> v1.PodTemplateSpecArgsDict:
    """Return Fluent Bit's pod. `files` names the ConfigMap that holds its configuration."""
    node: v1.EnvVarArgsDict = {
        "name": "NODE_NAME",
        "value_from": {"field_ref": {"field_path": "spec.nodeName"}},
    }
    command = ["/fluent-bit/bin/fluent-bit", f"--config=/etc/fireyard/{LOG_SHIPPER_FILE}"]
    container = _container("log-shipper", PINS.monitoring.fluent_bit, command, {}, [node])
    container |= {
        # Root's group may read the runtime's log files, so the user need not be root.
        "security_context": _UNPRIVILEGED | {"run_as_group": 0},
        "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}},
        "volume_mounts": [
            {"name": "logs", "mount_path": POD_LOGS_DIR, "read_only": True},
            {"name": "files", "mount_path": "/etc/fireyard", "read_only": True},
            # Kubelet creates a sub-path with its parent's mode, so any user can write here.
            {"name": "state", "sub_path": "fireyard-logs", "mount_path": LOG_SHIPPER_STATE_DIR},
        ],
    }
    spec = _spec("log-shipper", container)
    spec |= {
        "priority_class_name": "system-node-critical",
        "tolerations": [{"key": HOST_TAINT, "operator": "Exists", "effect": "NoSchedule"}],
        "volumes": [
            {"name": "logs", "host_path": {"path": POD_LOGS_DIR, "type": "Directory"}},
            {"name": "files", "config_map": {"name": files}},
            {"name": "state", "host_path": {"path": "/var/tmp", "type": "Directory"}},
        ],
    }
    return {"metadata": {"labels": labels_of("log-shipper")}, "spec": spec}


def grafana_pod(
    env: Environment, files: pulumi.Input[str], paths: Mapping[str, str], login: pulumi.Input[str]
) -> v1.PodTemplateSpecArgsDict:
    """Return Grafana's pod. `paths` says where each key of the ConfigMap `files` goes."""
    password = _from_secret("GF_SECURITY_ADMIN_PASSWORD", login, "password")
    container = _container("grafana", PINS.monitoring.grafana, ["/run.sh"], env, [password])
    mounts: list[v1.VolumeMountArgsDict] = [
        {"name": "files", "sub_path": key, "mount_path": path, "read_only": True}
        for key, path in paths.items()
    ]
    container |= {
        "resources": {"requests": {"cpu": "50m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}},
        "volume_mounts": [*mounts, {"name": "scratch", "mount_path": SCRATCH_DIR}],
    }
    spec = _spec("grafana", container)
    spec["volumes"] = [
        {"name": "files", "config_map": {"name": files}},
        {"name": "scratch", "empty_dir": {"size_limit": "1Gi"}},
    ]
    return {"metadata": {"labels": labels_of("grafana")}, "spec": spec}


def _container(
    name: str,
    image: pulumi.Input[str],
    command: Sequence[pulumi.Input[str]],
    env: Environment,
    more_env: list[v1.EnvVarArgsDict] | None = None,
) -> v1.ContainerArgsDict:
    plain: list[v1.EnvVarArgsDict] = [{"name": key, "value": env[key]} for key in sorted(env)]
    return {
        "name": name,
        "image": image,
        "command": command,
        "env": [*plain, *(more_env or [])],
        "resources": {"requests": {"cpu": "250m", "memory": "384Mi"}, "limits": {"memory": "2Gi"}},
        "security_context": _UNPRIVILEGED,
        "termination_message_policy": "FallbackToLogsOnError",
    }


def _from_secret(name: str, secret: pulumi.Input[str], key: str) -> v1.EnvVarArgsDict:
    return {"name": name, "value_from": {"secret_key_ref": {"name": secret, "key": key}}}


def _host_spec(app: str, group: str, container: v1.ContainerArgsDict) -> v1.PodSpecArgsDict:
    spec = _spec(app, container)
    spec |= {
        "priority_class_name": "system-node-critical",
        "node_selector": {GROUP_LABEL: group},
        "tolerations": [{"key": HOST_TAINT, "operator": "Exists", "effect": "NoSchedule"}],
    }
    return spec


def _spec(app: str, container: v1.ContainerArgsDict) -> v1.PodSpecArgsDict:
    return {
        "containers": [container],
        "service_account_name": app,
        "automount_service_account_token": False,
        "enable_service_links": False,
    }
