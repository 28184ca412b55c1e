"""Fluent Bit on every node, which copies the platform's log lines to CloudWatch unchanged."""

import pulumi
import pulumi_kubernetes as kubernetes
import yaml
from pulumi_kubernetes.core import v1

from infra.aws.account import Account
from infra.aws.cluster import Cluster
from infra.component import Component
from infra.k8s.containers import (
    HOST_TOLERATION,
    UNPRIVILEGED,
    FromPod,
    PodSettings,
    container,
    host_path,
    pod_spec,
    pod_template,
)
from infra.k8s.names import Names, labels_of
from infra.pins import PINS

_APPS = ("control", "migrate", "smoke", "templates", "worker", "gateway", "image-expiry")
_POD_LOGS_DIR = "/var/log/pods"
_FILE = "fluent-bit.yaml"
_STATE_DIR = "/var/lib/fluent-bit"  # A host path, so the state outlives the pod.


class LogShipper(Component):
    """The Fluent Bit DaemonSet and its configuration."""

    def __init__(
        self,
        account: Account,
        cluster: Cluster,
        log_group: pulumi.Output[str],
        after: list[pulumi.Resource],
    ) -> None:
        super().__init__(account.scope, "log-shipper", after, cluster.kubernetes)
        namespace = Names().host_namespace
        configuration = log_group.apply(lambda name: _configuration(name, account.region))
        # A change creates a ConfigMap with a new name, which replaces the pods.
        files = kubernetes.core.v1.ConfigMap(
            "log-shipper",
            metadata={"namespace": namespace},
            immutable=True,
            data={_FILE: configuration},
            opts=self.child(),
        ).metadata.apply(lambda metadata: str(metadata.name))
        kubernetes.apps.v1.DaemonSet(
            "log-shipper",
            metadata={
                "name": "log-shipper",
                "namespace": namespace,
                # Neither a dead host nor a third-party registry may fail an update.
                "annotations": {"pulumi.com/skipAwait": "true"},
            },
            spec={
                "selector": {"match_labels": labels_of("log-shipper")},
                "update_strategy": {"rolling_update": {"max_unavailable": "25%"}},
                "template": _pod(files),
            },
            opts=self.child(),
        )
        self.register_outputs({})


def _pod(files: pulumi.Input[str]) -> v1.PodTemplateSpecArgsDict:
    settings = PodSettings({"NODE_NAME": FromPod("spec.nodeName")})
    command = ["/fluent-bit/bin/fluent-bit", f"--config=/etc/fireyard/{_FILE}"]
    mounts: list[v1.VolumeMountArgsDict] = [
        {"name": "logs", "mount_path": _POD_LOGS_DIR, "read_only": True},
        {"name": "files", "mount_path": "/etc/fireyard", "read_only": True},
        # Kubelet creates a sub-path with its parent's mode, so any user can write here.
        {"name": "state", "sub_path": "fireyard-logs", "mount_path": _STATE_DIR},
    ]
    main = container("log-shipper", PINS.monitoring.fluent_bit, command, settings, mounts)
    main |= {
        # Root's group may read the runtime's log files, so the user need not be root.
        "security_context": UNPRIVILEGED | {"run_as_group": 0},
        "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}},
    }
    volumes: list[v1.VolumeArgsDict] = [
        host_path("logs", _POD_LOGS_DIR),
        {"name": "files", "config_map": {"name": files}},
        host_path("state", "/var/tmp"),
    ]
    spec = pod_spec("log-shipper", main, settings, volumes)
    spec |= {"priority_class_name": "system-node-critical", "tolerations": [HOST_TOLERATION]}
    return pod_template("log-shipper", spec)


def _configuration(log_group: str, region: str) -> str:
    # Kubelet's layout is NAMESPACE_POD_UID/CONTAINER/RESTARTS.log.
    paths = [f"{_POD_LOGS_DIR}/{Names().namespace_of(app)}_{app}-*/*/*.log" for app in _APPS]
    source = {
        "name": "tail",
        "path": ",".join(paths),
        "tag": "<pod>",
        "tag_regex": "/[^/_]+_(?<pod>[^/_]+)_[^/]+/[^/]+/[^/]+$",
        "multiline.parser": "cri",  # The runtime cuts a line at 16 KiB, and this joins it again.
        "read_from_head": "on",
        "refresh_interval": 5,
        "db": f"{_STATE_DIR}/offsets.db",
        "buffer_max_size": "256k",  # This bounds one of the runtime's 16 KiB pieces, not a line.
        "storage.type": "filesystem",  # A new pod sends the lines that the old one had only read.
        # During a CloudWatch outage Fluent Bit stops reading, and lines wait in kubelet's files.
        "storage.pause_on_chunks_overlimit": "on",
    }
    sink = {
        "name": "cloudwatch_logs",
        "match": "*",
        "region": region,
        "log_group_name": log_group,
        "log_stream_prefix": "${NODE_NAME}/",
        "log_key": "log",
        "retry_limit": "no_limits",
    }
    service = {
        "flush": 5,
        "log_level": "warn",
        "scheduler.cap": 300,
        "storage.path": f"{_STATE_DIR}/chunks",
        "storage.max_chunks_up": 32,
    }
    return yaml.safe_dump({"service": service, "pipeline": {"inputs": [source], "outputs": [sink]}})
