"""The pods that run on every host: the worker and the gateway."""

from dataclasses import dataclass

import pulumi
from pulumi_kubernetes.core import v1

from fireyard.model import limits
from fireyard.model.hosts import WORKER_TOKEN_AUDIENCE
from infra.k8s.containers import (
    HOST_TOLERATION,
    METRICS,
    SERVE_METRICS,
    UID,
    FromPod,
    PodSettings,
    container,
    host_path,
    pod_spec,
)
from infra.k8s.names import WORKER_PORT, Names, labels_of
from infra.k8s.pods import IMAGES_DIR

GATEWAY_PROCESS_MIB = 1024
PRIVILEGED: v1.SecurityContextArgsDict = {"privileged": True, "run_as_user": 0, "run_as_group": 0}
FIRECRACKER_DIR = "/opt/firecracker"  # As in the host AMI and in the node image.

# The gateway's own limit for one sandbox, and the kernel's buffers if all of its connections stall.
_GATEWAY_SANDBOX_MIB = limits.GATEWAY_MEMORY_BYTES // limits.MIB + 80
_TYPICAL_SANDBOX_MIB = 512
_DATA_DIR = "/var/lib/fireyard"
_TOKEN_DIR = "/var/run/secrets/fireyard"
_SOCKET_DIR = "/run/fireyard"
_SOCKET = PodSettings(
    {"FIREYARD_GATEWAY_SOCKET": f"{_SOCKET_DIR}/gateway.sock", "FIREYARD_GATEWAY_UID": str(UID)}
)
_TRUST_DIR = "/etc/fireyard/trust"
_TRUST_ANNOTATION = "fireyard/ca-certificates"


@dataclass(frozen=True)
class HostFolders:
    """What a host's pods use of the node."""

    data: v1.VolumeArgsDict
    """A folder on the btrfs data disk."""
    socket: v1.VolumeArgsDict
    """A folder that holds only the socket on which the worker listens for its gateway."""
    firecracker: v1.VolumeArgsDict | None
    """The node's Firecracker, if the container image has none."""


@dataclass(frozen=True)
class HostGroup:
    """A set of nodes that run sandboxes with the same settings."""

    name: str
    guests_mib: int
    gateway_processes: int
    folders: HostFolders


def gateway_buffers_mib(guests_mib: int) -> int:
    """Return the most memory that the gateway's buffers can use on a full host."""
    return guests_mib // _TYPICAL_SANDBOX_MIB * _GATEWAY_SANDBOX_MIB


def worker_pod(
    names: Names, group: HostGroup, image: pulumi.Input[str], settings: PodSettings
) -> v1.PodTemplateSpecArgsDict:
    """Return the privileged pod that runs the VMs on each host of a group."""
    own_settings = (
        SERVE_METRICS
        | _SOCKET
        | {
            "FIREYARD_HOST_NAME": FromPod("spec.nodeName"),
            "FIREYARD_LISTEN_ADDRESS": FromPod("status.podIP"),
            "FIREYARD_WORKER_PORT": str(WORKER_PORT),
            "FIREYARD_WORKER_DIR": f"{_DATA_DIR}/worker",
            "FIREYARD_WORKER_TOKEN_FILE": f"{_TOKEN_DIR}/token",
            "FIREYARD_WORKER_RELEASE": image,
            "FIREYARD_GUEST_BUNDLE_DIR": f"{IMAGES_DIR}/bundle",
            "FIREYARD_FIRECRACKER_DIR": FIRECRACKER_DIR,
            "FIREYARD_HOST_MEMORY_MIB": str(group.guests_mib),
        }
    )
    token: v1.ServiceAccountTokenProjectionArgsDict = {
        "path": "token",
        "audience": WORKER_TOKEN_AUDIENCE,
        "expiration_seconds": 3600,
    }
    volumes: list[v1.VolumeArgsDict] = [
        group.folders.data,
        group.folders.socket,
        host_path("cgroups", "/sys/fs/cgroup"),
        {"name": "token", "projected": {"sources": [{"service_account_token": token}]}},
    ]
    mounts: list[v1.VolumeMountArgsDict] = [
        {"name": group.folders.data["name"], "mount_path": _DATA_DIR},
        {"name": group.folders.socket["name"], "mount_path": _SOCKET_DIR},
        {"name": "cgroups", "mount_path": "/sys/fs/cgroup"},
        {"name": "token", "mount_path": _TOKEN_DIR, "read_only": True},
    ]
    if firecracker := group.folders.firecracker:
        volumes.append(firecracker)
        mounts.append(
            {"name": firecracker["name"], "mount_path": FIRECRACKER_DIR, "read_only": True}
        )
    command = ["python", "-m", "fireyard.worker"]
    main = container("worker", image, command, own_settings | settings, mounts)
    main |= {
        "security_context": PRIVILEGED,
        # No memory limit: the page cache of templates and snapshots is charged to this pod.
        "resources": {"requests": {"cpu": "250m", "memory": "1Gi"}},
        "ports": [{"container_port": WORKER_PORT}, METRICS],
        "readiness_probe": {"tcp_socket": {"port": WORKER_PORT}, "period_seconds": 5},
    }
    spec = pod_spec("worker", main, settings, volumes)
    # With the host's process ids and cgroups, a VM is not part of this pod and outlives it.
    spec["host_pid"] = True
    return on_hosts(names, "worker", group.name, spec)


def gateway_pod(
    names: Names,
    group: HostGroup,
    image: pulumi.Input[str],
    settings: PodSettings,
    ca_certificates: str | None,
) -> v1.PodTemplateSpecArgsDict:
    """Return the unprivileged pod that carries sandboxes' traffic on each host of a group."""
    processes = group.gateway_processes
    own_settings = SERVE_METRICS | _SOCKET | {"FIREYARD_GATEWAY_PROCESSES": str(processes)}
    if ca_certificates:
        own_settings |= {"FIREYARD_EGRESS_CA_FILE": f"{_TRUST_DIR}/ca.pem"}
    mounts: list[v1.VolumeMountArgsDict] = [
        {"name": group.folders.socket["name"], "mount_path": _SOCKET_DIR, "read_only": True},
        {"name": "trust", "mount_path": _TRUST_DIR, "read_only": True},
    ]
    command = ["python", "-m", "fireyard.gateway"]
    main = container("gateway", image, command, settings | own_settings, mounts)
    limit_mib = GATEWAY_PROCESS_MIB * processes + gateway_buffers_mib(group.guests_mib)
    main |= {
        "ports": [METRICS],
        "resources": {
            "requests": {"cpu": f"{250 * processes}m", "memory": "512Mi"},
            "limits": {"memory": f"{limit_mib}Mi"},
        },
    }
    # The gateway reads the certificates only once. As an annotation, a change replaces the pod.
    annotation: v1.DownwardAPIVolumeFileArgsDict = {
        "path": "ca.pem",
        "field_ref": {"field_path": f"metadata.annotations['{_TRUST_ANNOTATION}']"},
    }
    trust: v1.VolumeArgsDict = {"name": "trust", "downward_api": {"items": [annotation]}}
    spec = pod_spec("gateway", main, settings, [group.folders.socket, trust])
    return on_hosts(names, "gateway", group.name, spec, {_TRUST_ANNOTATION: ca_certificates or ""})


def on_hosts(
    names: Names,
    app: str,
    group: str,
    spec: v1.PodSpecArgsDict,
    annotations: dict[str, str] | None = None,
) -> v1.PodTemplateSpecArgsDict:
    """Return the template of a pod that runs on every host of a group."""
    spec |= {
        "priority_class_name": "system-node-critical",
        "node_selector": {names.group_label: group},
        "tolerations": [HOST_TOLERATION],
    }
    labels = labels_of(app) | {names.group_label: group}
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}
