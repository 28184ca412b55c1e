"""Each app's identity and permissions, in Kubernetes and in AWS."""

from collections.abc import Mapping, Sequence
from ipaddress import IPv4Network

import pulumi_aws as aws

from fireyard.model.connection import DEFAULT_TLS_PORT
from infra.aws.account import Account
from infra.aws.cluster import Cluster
from infra.aws.database import Database
from infra.aws.iam import POD_IDENTITY, Role, Statement
from infra.component import Component
from infra.config.aws import AwsConfig
from infra.config.aws_network import SERVICE_CIDR
from infra.k8s.names import Names
from infra.k8s.namespaces import add_apps, add_namespaces
from infra.k8s.network_policies import Peer, Surroundings, from_, in_namespace, policies_by_app, to

_POD_IDENTITY_AGENT: Peer = {"ip_block": {"cidr": "169.254.170.23/32"}}
_PLATFORM_APPS = ("control", "migrate")


class Access(Component):
    """Namespaces, service accounts and network policies, and the apps' IAM roles.

    EKS injects AWS credentials when a pod is created, so every pod must depend on this component.
    """

    def __init__(
        self,
        config: AwsConfig,
        account: Account,
        cluster: Cluster,
        database: Database,
        permissions: Mapping[str, Sequence[Statement]],
    ) -> None:
        """`permissions` has the IAM statements of each app that calls AWS."""
        super().__init__(account.scope, "access", after=[cluster], kubernetes=cluster.kubernetes)
        names = Names()
        if database.firewall:
            database.firewall.allow_from(cluster.control_firewall, database.port, owner=self)
        for app, statements in permissions.items():
            role = Role(app, account, POD_IDENTITY, statements=statements)
            aws.eks.PodIdentityAssociation(
                app,
                cluster_name=cluster.eks.name,
                namespace=names.namespace_of(app),
                service_account=app,
                role_arn=role.arn,
                opts=self.child([role]),
            )
        other_apps = [app for app in permissions if app not in _PLATFORM_APPS]
        add_namespaces(self, names)
        around = _surroundings(account, database, other_apps)
        add_apps(self, names, policies_by_app(names, config, around))
        self.register_outputs({})


def _surroundings(account: Account, database: Database, other_apps: list[str]) -> Surroundings:
    vpc: list[Peer] = [{"ip_block": {"cidr": cidr}} for cidr in account.vpc_cidrs]
    https = to(443)  # The AWS and Kubernetes APIs have no fixed addresses.
    credentials = to(80, _POD_IDENTITY_AGENT)
    kube_dns: Peer = {"pod_selector": {"match_labels": {"k8s-app": "kube-dns"}}}
    return Surroundings(
        resolvers=[in_namespace("kube-system") | kube_dns],
        # The load balancer's requests arrive from a node's address.
        api_clients=[from_(DEFAULT_TLS_PORT, *vpc)],
        # The scraper has no fixed address. The nodes' security group blocks the rest of the VPC.
        scrapers=vpc,
        kubernetes_api=[],
        database=to(database.port, *vpc) if database.instance else to(database.port),
        object_store=https,
        cloud_apis=[credentials],
        internal_cidrs=[*map(IPv4Network, account.vpc_cidrs), SERVICE_CIDR],
        other_apps={app: ([], [https, credentials]) for app in other_apps},
    )
