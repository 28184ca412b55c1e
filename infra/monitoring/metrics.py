"""Amazon Managed Prometheus and its scraper. Both run outside the cluster, and survive its loss."""

import pulumi
import pulumi_aws as aws
import yaml

from infra.aws.account import Account
from infra.aws.cluster import Cluster
from infra.aws.log_groups import log_group
from infra.aws.network import Network
from infra.component import Component
from infra.config.aws import AwsMonitoringConfig
from infra.k8s.names import METRICS_PORT_NAME, Names

SCRAPE_INTERVAL = "30s"  # The managed scraper allows nothing shorter.

_POD = "__meta_kubernetes_pod"


class Metrics(Component):
    """The Prometheus workspace, and the scraper that collects the platform's metrics into it."""

    def __init__(
        self, config: AwsMonitoringConfig, account: Account, network: Network, cluster: Cluster
    ) -> None:
        super().__init__(account.scope, "metrics")
        name = account.name
        path = f"/aws/vendedlogs/prometheus/{name}"
        errors = log_group(self, account, "alerting", path, config.log_days)
        self.error_log_group = errors.name
        # No KMS key: a scraper cannot write to a workspace that has a customer-managed key.
        self.workspace = aws.amp.Workspace(
            "fireyard",
            alias=name,
            logging_configuration={"log_group_arn": pulumi.Output.concat(errors.arn, ":*")},
            tags={"AMPAgentlessScraper": ""},  # The scraper adds this tag. Avoid false drift.
            opts=self.child(),
        )
        self.url = self.workspace.prometheus_endpoint.apply(lambda url: url.removesuffix("/"))
        aws.amp.WorkspaceConfiguration(
            "fireyard",
            workspace_id=self.workspace.id,
            retention_period_in_days=config.metrics_days,
            opts=self.child(),
        )
        # The scraper creates its own access entry in the cluster. EKS lets nobody else create it.
        self.scraper = aws.amp.Scraper(
            "fireyard",
            alias=name,
            source={
                "eks": {
                    "cluster_arn": cluster.eks.arn,
                    "subnet_ids": network.private_subnets_in(account.zones),
                    # Nodes and the Kubernetes API accept only members of this security group.
                    "security_group_ids": [cluster.security_group_id],
                }
            },
            destination={"amp": {"workspace_arn": self.workspace.arn}},
            scrape_configuration=_scrape_configuration(),
            # Creation takes about twenty minutes, and the provider allows an update only two.
            timeouts={"create": "1h", "update": "1h", "delete": "1h"},
            opts=self.child([cluster]),
        )
        self.register_outputs({})


def _scrape_configuration() -> str:
    jobs = [_job("control"), _job("worker", host="node_name"), _job("gateway", host="node_name")]
    return yaml.safe_dump({"global": {"scrape_interval": SCRAPE_INTERVAL}, "scrape_configs": jobs})


def _job(app: str, **labels: str) -> dict[str, object]:
    def relabel_rule(action: str, field: str, regex: str) -> dict[str, object]:
        return {"action": action, "source_labels": [f"{_POD}_{field}"], "regex": regex}

    return {
        "job_name": f"fireyard-{app}",
        "kubernetes_sd_configs": [
            {"role": "pod", "namespaces": {"names": [Names().namespace_of(app)]}}
        ],
        "relabel_configs": [
            relabel_rule("keep", "label_app_kubernetes_io_name", app),
            relabel_rule("keep", "container_port_name", METRICS_PORT_NAME),
            # An evicted pod keeps its address, and would be reported as down for ever.
            relabel_rule("drop", "phase", "Succeeded|Failed"),
            *(
                {"source_labels": [f"{_POD}_{field}"], "target_label": label}
                for label, field in {"pod": "name", **labels}.items()
            ),
        ],
    }
