"""The parts that every pod is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pulumi
from pulumi_kubernetes.core import v1

from infra.k8s.names import HOST_TAINT, METRICS_PORT, METRICS_PORT_NAME, labels_of

UID = 10001
SCRATCH_DIR = "/tmp"
UNPRIVILEGED: v1.SecurityContextArgsDict = {
    "run_as_non_root": True,
    "run_as_user": UID,
    "allow_privilege_escalation": False,
    "read_only_root_filesystem": True,
    "capabilities": {"drop": ["ALL"]},
    "seccomp_profile": {"type": "RuntimeDefault"},
}
HOST_TOLERATION: v1.TolerationArgsDict = {
    "key": HOST_TAINT,
    "operator": "Exists",
    "effect": "NoSchedule",
}
METRICS: v1.ContainerPortArgsDict = {"name": METRICS_PORT_NAME, "container_port": METRICS_PORT}


@dataclass(frozen=True)
class FromSecret:
    """A variable's value that is one key of a Secret."""

    secret: pulumi.Input[str]
    key: str


@dataclass(frozen=True)
class FromPod:
    """A variable's value that is a field of the pod, such as `spec.nodeName`."""

    path: str


Environment = Mapping[str, "pulumi.Input[str] | FromSecret | FromPod"]


@dataclass(frozen=True)
class PodSettings:
    """A program's variables, and the Secrets that it reads as files. Combine them with `|`."""

    env: Environment = field(default_factory=dict)
    folders: Mapping[str, pulumi.Input[str]] = field(default_factory=dict)
    """The name of the Secret to mount at each `secret_folder(key)`."""

    def __or__(self, other: "PodSettings | Environment") -> "PodSettings":
        other = other if isinstance(other, PodSettings) else PodSettings(other)
        return PodSettings({**self.env, **other.env}, {**self.folders, **other.folders})


# No pod uses the host's network, so every pod can use the same port.
SERVE_METRICS = PodSettings(
    {"FIREYARD_METRICS_ADDRESS": "0.0.0.0", "FIREYARD_METRICS_PORT": str(METRICS_PORT)}
)


def secret_folder(name: str) -> str:
    """Return the path at which one of `PodSettings.folders` is mounted."""
    return f"/etc/fireyard/{name}"


def container(
    name: str,
    image: pulumi.Input[str],
    command: Sequence[pulumi.Input[str]],
    settings: PodSettings,
    mounts: Sequence[v1.VolumeMountArgsDict] = (),
) -> v1.ContainerArgsDict:
    """Return an unprivileged container."""
    secret_mounts: list[v1.VolumeMountArgsDict] = [
        {"name": folder, "mount_path": secret_folder(folder), "read_only": True}
        for folder in settings.folders
    ]
    return {
        "name": name,
        "image": image,
        "command": command,
        "env": [_variable(key, settings.env[key]) for key in sorted(settings.env)],
        "volume_mounts": [*mounts, *secret_mounts] or None,
        "resources": {"requests": {"cpu": "250m", "memory": "384Mi"}, "limits": {"memory": "2Gi"}},
        "security_context": UNPRIVILEGED,
        "termination_message_policy": "FallbackToLogsOnError",
    }


def pod_spec(
    app: str,
    main: v1.ContainerArgsDict,
    settings: PodSettings,
    volumes: Sequence[v1.VolumeArgsDict] = (),
) -> v1.PodSpecArgsDict:
    """Return a pod's spec, with the app's service account but without its token."""
    secrets: list[v1.VolumeArgsDict] = [
        {"name": folder, "secret": {"secret_name": name}}
        for folder, name in settings.folders.items()
    ]
    return {
        "containers": [main],
        "volumes": [*volumes, *secrets] or None,
        "service_account_name": app,
        "automount_service_account_token": False,
        "enable_service_links": False,
    }


def pod_template(app: str, spec: v1.PodSpecArgsDict) -> v1.PodTemplateSpecArgsDict:
    """Return a pod template with the app's labels."""
    return {"metadata": {"labels": labels_of(app)}, "spec": spec}


def host_path(name: str, path: str, kind: str = "Directory") -> v1.VolumeArgsDict:
    """Return a volume that is a folder of the node. A pod waits until a `Directory` exists."""
    return {"name": name, "host_path": {"path": path, "type": kind}}


def _variable(name: str, value: "pulumi.Input[str] | FromSecret | FromPod") -> v1.EnvVarArgsDict:
    if isinstance(value, FromSecret):
        key: v1.SecretKeySelectorArgsDict = {"name": value.secret, "key": value.key}
        return {"name": name, "value_from": {"secret_key_ref": key}}
    if isinstance(value, FromPod):
        return {"name": name, "value_from": {"field_ref": {"field_path": value.path}}}
    return {"name": name, "value": value}
