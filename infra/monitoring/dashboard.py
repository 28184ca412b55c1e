"""Grafana, with the dashboard and its data source. Grafana stores nothing and has no Service.

Amazon's managed Grafana would need single sign-on to be set up by hand. This Grafana is reached
with `kubectl port-forward`, and has one user, `admin`.
"""

from pathlib import Path

import pulumi
import pulumi_kubernetes as kubernetes
from pulumi_kubernetes.core import v1

from infra.aws.account import Account
from infra.aws.cluster import Cluster
from infra.component import Component
from infra.k8s.containers import SCRATCH_DIR, PodSettings, container, pod_spec, pod_template
from infra.k8s.names import Names, labels_of
from infra.k8s.secrets import Secret
from infra.monitoring.metrics import SCRAPE_INTERVAL, Metrics
from infra.pins import PINS

_DASHBOARD = Path(__file__).with_name("dashboard.json")
_DASHBOARDS_DIR = "/etc/grafana/fireyard"
_PATHS = {
    "dashboard.json": f"{_DASHBOARDS_DIR}/dashboard.json",
    "dashboards.yaml": "/etc/grafana/provisioning/dashboards/fireyard.yaml",
    "datasources.yaml": "/etc/grafana/provisioning/datasources/fireyard.yaml",
}
_SETTINGS = {
    "GF_SERVER_HTTP_ADDR": "127.0.0.1",
    "GF_AUTH_SIGV4_AUTH_ENABLED": "true",
    "GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH": _PATHS["dashboard.json"],
    "GF_PATHS_DATA": SCRATCH_DIR,
    "GF_PATHS_PLUGINS": f"{SCRATCH_DIR}/plugins",
    "GF_PLUGINS_PREINSTALL_DISABLED": "true",
    "GF_ANALYTICS_REPORTING_ENABLED": "false",
    "GF_ANALYTICS_CHECK_FOR_UPDATES": "false",
    "GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES": "false",
    "GF_SNAPSHOTS_EXTERNAL_ENABLED": "false",
}


class Dashboard(Component):
    """A Grafana Deployment that queries the stack's Prometheus workspace."""

    def __init__(
        self,
        account: Account,
        cluster: Cluster,
        metrics: Metrics,
        password: pulumi.Output[str],
        after: list[pulumi.Resource],
    ) -> None:
        super().__init__(account.scope, "dashboard", after, cluster.kubernetes)
        namespace = Names().namespace
        source = {
            "name": "Prometheus",
            "type": "prometheus",
            "access": "proxy",
            "url": metrics.url,
            "isDefault": True,
            "jsonData": {
                "httpMethod": "POST",
                "timeInterval": SCRAPE_INTERVAL,
                "manageAlerts": False,
                "sigV4Auth": True,
                "sigV4AuthType": "default",
                "sigV4Region": account.region,
            },
        }
        provider = {"name": "fireyard", "type": "file", "options": {"path": _DASHBOARDS_DIR}}
        as_yaml = pulumi.Output.json_dumps
        # A change creates a ConfigMap with a new name, which replaces the pod.
        files = kubernetes.core.v1.ConfigMap(
            "grafana",
            metadata={"namespace": namespace},
            immutable=True,
            data={
                "dashboard.json": _DASHBOARD.read_text(),
                "dashboards.yaml": as_yaml({"apiVersion": 1, "providers": [provider]}),
                "datasources.yaml": as_yaml({"apiVersion": 1, "datasources": [source]}),
            },
            opts=self.child(),
        ).metadata.apply(lambda metadata: str(metadata.name))
        login = Secret(self, "grafana", namespace, {"password": password})
        settings = PodSettings(_SETTINGS) | {
            "AWS_REGION": account.region,
            "GF_SECURITY_ADMIN_PASSWORD": login["password"],
        }
        kubernetes.apps.v1.Deployment(
            "grafana",
            metadata={
                "name": "grafana",
                "namespace": namespace,
                # An outage of a third-party registry must not fail an update.
                "annotations": {"pulumi.com/skipAwait": "true"},
            },
            spec={
                "replicas": 1,
                "selector": {"match_labels": labels_of("grafana")},
                "template": _pod(settings, files),
            },
            opts=self.child(),
        )
        self.register_outputs({})


def _pod(settings: PodSettings, files: pulumi.Input[str]) -> v1.PodTemplateSpecArgsDict:
    mounts: list[v1.VolumeMountArgsDict] = [
        {"name": "files", "sub_path": key, "mount_path": path, "read_only": True}
        for key, path in _PATHS.items()
    ]
    mounts.append({"name": "scratch", "mount_path": SCRATCH_DIR})
    main = container("grafana", PINS.monitoring.grafana, ["/run.sh"], settings, mounts)
    main["resources"] = {"requests": {"cpu": "50m", "memory": "256Mi"}, "limits": {"memory": "1Gi"}}
    volumes: list[v1.VolumeArgsDict] = [
        {"name": "files", "config_map": {"name": files}},
        {"name": "scratch", "empty_dir": {"size_limit": "1Gi"}},
    ]
    return pod_template("grafana", pod_spec("grafana", main, settings, volumes))
