"""Each app's identity and permissions, in Kubernetes and in AWS."""

import pulumi_aws as aws

from infra.aws.cluster import Cluster
from infra.aws.data import Data
from infra.aws.hosts import Hosts
from infra.aws.iam import POD_IDENTITY, Role
from infra.aws.permissions import monitoring_statements, statements_by_app
from infra.aws.preflight import Account
from infra.component import Component
from infra.config.schema import StackConfig
from infra.k8s.names import NAMESPACE_OF, POSTGRES_PORT
from infra.k8s.namespaces import add_namespaces, allow_token_review
from infra.monitoring.metrics import Metrics


class Access(Component):
    """Namespaces, service accounts and network policies, and the apps' IAM roles.

    EKS injects AWS credentials when a pod is created, so every pod must depend on this component.
    """

    def __init__(
        self,
        config: StackConfig,
        account: Account,
        cluster: Cluster,
        data: Data,
        hosts: Hosts,
        metrics: Metrics,
    ) -> None:
        super().__init__("access", after=[cluster], kubernetes=cluster.kubernetes)
        data.firewall.allow_from(cluster.control_firewall, POSTGRES_PORT, owner=self)
        add_namespaces(self, config, account.vpc_cidrs)

        permissions = statements_by_app(data, account, hosts.scaling_groups.values())
        permissions |= monitoring_statements(config.monitoring, data, metrics)
        for app, statements in permissions.items():
            role = Role(app, account, POD_IDENTITY, statements=statements)
            aws.eks.PodIdentityAssociation(
                app,
                cluster_name=cluster.eks.name,
                namespace=NAMESPACE_OF[app],
                service_account=app,
                role_arn=role.arn,
                opts=self.child([role]),
            )
        allow_token_review(self)
        self.register_outputs({})
