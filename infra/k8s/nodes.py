"""What turns the labelled nodes of an existing cluster into hosts."""

import json

import pulumi_kubernetes as kubernetes
from pulumi_kubernetes.core import v1

from infra.component import Component
from infra.config.kubernetes import NodeGroupConfig
from infra.k8s.containers import FromPod, PodSettings, container, host_path, pod_spec
from infra.k8s.host_pods import PRIVILEGED, HostFolders, on_hosts
from infra.k8s.names import Names, labels_of
from infra.k8s.namespaces import Rule, grant
from infra.k8s.pods import drain_guard_pod

_NODE_DIR = "/var/lib/fireyard-node"
_KVM_CHECK = "/usr/local/lib/fireyard/check_kvm.py"  # As in hostimage/node/Dockerfile.
_READY_PORT = 7724
_CLEAN_UP_SECONDS = 300
_MORE_PODS_THAN_ANY_CLUSTER = 1_000_000

# These folders exist only once the set-up has mounted the disk, so workers wait for the set-up.
NODE_FOLDERS = HostFolders(
    data=host_path("volume", f"{_NODE_DIR}/disk/data"),
    socket=host_path("link", f"{_NODE_DIR}/disk/gateway"),
    firecracker=None,
)


def reserved_mib(group: NodeGroupConfig) -> int:
    """Return the memory to withhold from other pods: the guests', and a quarter more for VMMs."""
    return group.memory_mib * 5 // 4


def node_pod(
    names: Names, name: str, group: NodeGroupConfig, image: str
) -> v1.PodTemplateSpecArgsDict:
    """Return the pod that checks a node, prepares its data disk, and cleans up at the end."""
    apps = "/apis/apps/v1/namespaces"
    installed = [
        f"{apps}/{names.namespace}/deployments/control",
        f"{apps}/{names.host_namespace}/daemonsets/worker-{name}",
        f"{apps}/{names.host_namespace}/daemonsets/node-{name}",
    ]
    settings = PodSettings(
        {
            "FIREYARD_HOST_NAME": FromPod("spec.nodeName"),
            "FIREYARD_PLATFORM_NAME": names.namespace,
            "FIREYARD_NODE_DIR": _NODE_DIR,
            "FIREYARD_DATA_FILE_GIB": str(group.data_file_gib),
            "FIREYARD_KVM_CHECK": _KVM_CHECK,
            "FIREYARD_READY_PORT": str(_READY_PORT),
            "FIREYARD_INSTALLED_OBJECTS": json.dumps(installed),
            **({"FIREYARD_DATA_DEVICE": group.data_device} if group.data_device else {}),
        }
    )
    mounts: list[v1.VolumeMountArgsDict] = [
        {"name": "disk", "mount_path": _NODE_DIR, "mount_propagation": "Bidirectional"},
        # The container's own /dev would lack the devices that loading a module creates.
        {"name": "devices", "mount_path": "/dev"},
        {"name": "modules", "mount_path": "/lib/modules", "read_only": True},
        {"name": "cgroups", "mount_path": "/sys/fs/cgroup"},
    ]
    volumes = [
        host_path("disk", _NODE_DIR, "DirectoryOrCreate"),
        host_path("devices", "/dev"),
        host_path("modules", "/lib/modules"),
        host_path("cgroups", "/sys/fs/cgroup"),
    ]
    main = container("node", image, ["python", "-m", "fireyard.node"], settings, mounts)
    main |= {
        "security_context": PRIVILEGED,
        # Kubernetes cannot see VMs. This request keeps other pods out of their memory.
        "resources": {"requests": {"cpu": "10m", "memory": f"{reserved_mib(group)}Mi"}},
        "readiness_probe": {"tcp_socket": {"port": _READY_PORT}, "period_seconds": 5},
        # Kubelet cannot create the default file, /dev/termination-log, in the node's /dev.
        "termination_message_path": "/run/termination-log",
    }
    spec = pod_spec("node", main, settings, volumes)
    spec |= {
        "host_pid": True,
        "automount_service_account_token": True,
        "termination_grace_period_seconds": _CLEAN_UP_SECONDS,
    }
    return on_hosts(names, "node", name, spec)


def add_node_permissions(owner: Component, names: Names) -> None:
    """Let the set-up see whether the platform still exists, and let its pods be critical."""
    for kind, namespace in (("deployments", names.namespace), ("daemonsets", names.host_namespace)):
        rule: Rule = {"api_groups": ["apps"], "resources": [kind], "verbs": ["get"]}
        grant(owner, names, "node", f"see-{kind}", [rule], namespace)
    # GKE admits a pod of a system priority class only if its namespace has a quota for the class.
    critical: v1.ScopedResourceSelectorRequirementArgsDict = {
        "scope_name": "PriorityClass",
        "operator": "In",
        "values": ["system-node-critical"],
    }
    kubernetes.core.v1.ResourceQuota(
        "critical-pods",
        metadata={"name": "critical-pods", "namespace": names.host_namespace},
        spec={"hard": {"pods": "1M"}, "scope_selector": {"match_expressions": [critical]}},
        opts=owner.child(),
    )


def add_drain_guard(owner: Component, names: Names, image: str) -> None:
    """Declare what `fireyard.control.controllers.node_drains` needs to make a drain wait."""
    metadata: kubernetes.meta.v1.ObjectMetaArgsDict = {
        "name": "drain-guard",
        "namespace": names.namespace,
    }
    kubernetes.core.v1.PodTemplate(
        "drain-guard", metadata=metadata, template=drain_guard_pod(image), opts=owner.child()
    )
    kubernetes.policy.v1.PodDisruptionBudget(
        "drain-guard",
        metadata=metadata,
        # Pods with no scalable owner can have only a minimum. This minimum allows no eviction.
        spec={
            "selector": {"match_labels": labels_of("drain-guard")},
            "min_available": _MORE_PODS_THAN_ANY_CLUSTER,
        },
        opts=owner.child(),
    )
    guards: list[Rule] = [
        {"api_groups": [""], "resources": ["pods"], "verbs": ["create", "delete", "list"]},
        {"api_groups": [""], "resources": ["podtemplates"], "verbs": ["get"]},
    ]
    grant(owner, names, "control", "manage-drain-guards", guards, names.namespace)
    nodes: Rule = {"api_groups": [""], "resources": ["nodes"], "verbs": ["list"]}
    grant(owner, names, "control", f"{names.namespace}-list-nodes", [nodes], None)
