"""Fluent Bit on every node, which copies the platform's log lines to CloudWatch unchanged."""

import pulumi
import pulumi_kubernetes as kubernetes
import yaml

from infra.aws.access import Access
from infra.aws.cluster import Cluster
from infra.aws.preflight import Account
from infra.component import Component
from infra.k8s import pods
from infra.k8s.names import HOST_NAMESPACE, NAMESPACE_OF

_THIRD_PARTY_APPS = ("log-shipper", "grafana")


class LogShipper(Component):
    """The Fluent Bit DaemonSet and its configuration."""

    def __init__(
        self, account: Account, cluster: Cluster, access: Access, log_group: pulumi.Output[str]
    ) -> None:
        super().__init__("log-shipper", after=[cluster, access], kubernetes=cluster.kubernetes)
        configuration = log_group.apply(lambda name: _configuration(name, account.region))
        # A change creates a ConfigMap with a new name, which replaces the pods.
        files = kubernetes.core.v1.ConfigMap(
            "log-shipper",
            metadata={"namespace": HOST_NAMESPACE},
            immutable=True,
            data={pods.LOG_SHIPPER_FILE: configuration},
            opts=self.child(),
        ).metadata.apply(lambda metadata: str(metadata.name))
        kubernetes.apps.v1.DaemonSet(
            "log-shipper",
            metadata={
                "name": "log-shipper",
                "namespace": HOST_NAMESPACE,
                # Neither a dead host nor a third-party registry may fail an update.
                "annotations": {"pulumi.com/skipAwait": "true"},
            },
            spec={
                "selector": {"match_labels": pods.labels_of("log-shipper")},
                "update_strategy": {"rolling_update": {"max_unavailable": "25%"}},
                "template": pods.log_shipper_pod(files),
            },
            opts=self.child(),
        )
        self.register_outputs({})


def _configuration(log_group: str, region: str) -> str:
    # Kubelet's layout is NAMESPACE_POD_UID/CONTAINER/RESTARTS.log.
    paths = [
        f"{pods.POD_LOGS_DIR}/{namespace}_{app}-*/*/*.log"
        for app, namespace in NAMESPACE_OF.items()
        if app not in _THIRD_PARTY_APPS
    ]
    source = {
        "name": "tail",
        "path": ",".join(paths),
        "tag": "<pod>",
        "tag_regex": "/[^/_]+_(?<pod>[^/_]+)_[^/]+/[^/]+/[^/]+$",
        "multiline.parser": "cri",  # The runtime cuts a line at 16 KiB, and this joins it again.
        "read_from_head": "on",
        "refresh_interval": 5,
        "db": f"{pods.LOG_SHIPPER_STATE_DIR}/offsets.db",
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
        "storage.path": f"{pods.LOG_SHIPPER_STATE_DIR}/chunks",
        "storage.max_chunks_up": 32,
    }
    return yaml.safe_dump({"service": service, "pipeline": {"inputs": [source], "outputs": [sink]}})
