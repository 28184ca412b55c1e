"""Grafana, with the dashboard and its data source. Grafana stores nothing and has no Service.

Amazon's managed Grafana would need single sign-on to be set up by hand. This Grafana is reached
with `kubectl port-forward`, and has one user, `admin`.
"""

from pathlib import Path

import pulumi
import pulumi_kubernetes as kubernetes

from infra.aws.access import Access
from infra.aws.cluster import Cluster
from infra.aws.preflight import Account
from infra.component import Component
from infra.k8s import pods
from infra.k8s.names import NAMESPACE
from infra.monitoring.metrics import SCRAPE_INTERVAL, Metrics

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
    "GF_PATHS_DATA": pods.SCRATCH_DIR,
    "GF_PATHS_PLUGINS": f"{pods.SCRATCH_DIR}/plugins",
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
        access: Access,
        metrics: Metrics,
        password: pulumi.Output[str],
    ) -> None:
        super().__init__("dashboard", after=[cluster, access], kubernetes=cluster.kubernetes)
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
            metadata={"namespace": NAMESPACE},
            immutable=True,
            data={
                "dashboard.json": _DASHBOARD.read_text(),
                "dashboards.yaml": as_yaml({"apiVersion": 1, "providers": [provider]}),
                "datasources.yaml": as_yaml({"apiVersion": 1, "datasources": [source]}),
            },
            opts=self.child(),
        ).metadata.apply(lambda metadata: str(metadata.name))
        login = kubernetes.core.v1.Secret(
            "grafana",
            metadata={"namespace": NAMESPACE},
            string_data={"password": password},
            opts=self.child(),
        ).metadata.apply(lambda metadata: str(metadata.name))
        env = _SETTINGS | {"AWS_REGION": account.region}
        kubernetes.apps.v1.Deployment(
            "grafana",
            metadata={
                "name": "grafana",
                "namespace": NAMESPACE,
                # An outage of a third-party registry must not fail an update.
                "annotations": {"pulumi.com/skipAwait": "true"},
            },
            spec={
                "replicas": 1,
                "selector": {"match_labels": pods.labels_of("grafana")},
                "template": pods.grafana_pod(env, files, _PATHS, login),
            },
            opts=self.child(),
        )
        self.register_outputs({})
