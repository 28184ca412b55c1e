"""EKS, its add-ons, and the small node group that runs the control plane."""

import json
from collections.abc import Mapping

import pulumi
import pulumi_aws as aws
import pulumi_kubernetes as kubernetes

from infra.aws.account import Account
from infra.aws.firewall import Firewall
from infra.aws.iam import NODE_POLICIES, Role
from infra.aws.launch_templates import NODE_METADATA, encrypted_disk, tag_specifications
from infra.aws.log_groups import log_group
from infra.aws.network import Network
from infra.aws.preflight.changes import data_tags, version_numbers
from infra.aws.retries import creation_failed, replacement_trigger
from infra.aws.sessions import Sessions
from infra.aws.sign_in import token_arguments
from infra.component import Component
from infra.config.aws import AwsConfig
from infra.config.aws_network import SERVICE_CIDR
from infra.pins import PINS

_LOG_RETENTION_DAYS = 30
_NODE_GROUP = "control"
# Nodes need the first set of add-ons to become ready. The second set needs nodes to run on.
_ADDONS_BEFORE_NODES: dict[str, Mapping[str, object]] = {
    "vpc-cni": {
        "enableNetworkPolicy": "true",
        # By default a node takes a whole interface's addresses, which on metal is fifty.
        "env": {"WARM_IP_TARGET": "2", "MINIMUM_IP_TARGET": "8"},
    },
    "kube-proxy": {},
    "eks-pod-identity-agent": {},
}
_ADDONS_AFTER_NODES = ("coredns", "metrics-server")


class Cluster(Component):
    """The EKS cluster, and the Kubernetes provider through which other components use it."""

    def __init__(
        self,
        config: AwsConfig,
        account: Account,
        network: Network,
        key_arn: pulumi.Input[str],
        sessions: Sessions,
    ) -> None:
        super().__init__(account.scope, "cluster", after=[network])
        name, self._config = account.name, config.cluster
        role = Role("cluster", account, "eks.amazonaws.com", ["AmazonEKSClusterPolicy"])
        logs = log_group(self, account, "cluster", f"/aws/eks/{name}/cluster", _LOG_RETENTION_DAYS)
        is_private = config.cluster.private
        default_cidrs = account.vpc_cidrs if is_private else ["0.0.0.0/0"]
        allowed_cidrs = [str(cidr) for cidr in config.cluster.allowed_cidrs or default_cidrs]
        self.eks = aws.eks.Cluster(
            "fireyard",
            name=name,
            version=config.cluster.version,
            role_arn=role.arn,
            vpc_config={
                "subnet_ids": network.private_subnets_in(account.zones),
                "endpoint_private_access": True,
                "endpoint_public_access": not is_private,
                "public_access_cidrs": None if is_private else allowed_cidrs,
            },
            kubernetes_network_config={"service_ipv4_cidr": str(SERVICE_CIDR)},
            access_config={
                "authentication_mode": "API",
                "bootstrap_cluster_creator_admin_permissions": False,
            },
            encryption_config={"provider": {"key_arn": key_arn}, "resources": ["secrets"]},
            bootstrap_self_managed_addons=False,
            enabled_cluster_log_types=["audit", "authenticator"],
            tags=data_tags(config) or None,
            opts=self.child([role, logs], protect=config.production),
        )
        self.security_group_id = self.eks.vpc_config.apply(
            lambda vpc: str(vpc.cluster_security_group_id)
        )
        self.certificate_authority = self.eks.certificate_authority.apply(lambda ca: str(ca.data))
        admins = [self._add_admin(arn, account) for arn in account.admin_arns]
        if is_private:
            api = Firewall(self, "kubernetes-api", self.security_group_id)
            admins += api.allow_from_cidrs(allowed_cidrs, 443)

        early_addons = [self._add_addon(*addon, after=[]) for addon in _ADDONS_BEFORE_NODES.items()]
        self.control_firewall = Firewall.create(self, "control", network.vpc_id)
        nodes = self._add_control_nodes(config, account, network, sessions, after=early_addons)
        self.control_node_group = nodes.node_group_name
        self.control_scaling_group = _scaling_group_of(nodes)
        for addon in _ADDONS_AFTER_NODES:
            self._add_addon(addon, {}, after=[nodes])

        self.kubernetes = kubernetes.Provider(
            "cluster",
            kubeconfig=self._kubeconfig(account),
            # Without this, any edit of the kubeconfig could replace everything in the cluster.
            cluster_identifier=self.eks.arn,
            # The provider connects only once, at its start, and a new access entry takes seconds to
            # work. Waiting for the nodes, which take minutes, covers that delay.
            opts=self.child([*admins, nodes]),
        )
        self.register_outputs({})

    def _add_admin(self, arn: str, account: Account) -> pulumi.Resource:
        entry = aws.eks.AccessEntry(
            f"admin-{arn}".replace("::", ":"),
            cluster_name=self.eks.name,
            principal_arn=arn,
            opts=self.child(),
        )
        policy = (
            f"arn:{account.partition}:eks::aws:cluster-access-policy/AmazonEKSClusterAdminPolicy"
        )
        return aws.eks.AccessPolicyAssociation(
            f"admin-{arn}".replace("::", ":"),
            cluster_name=self.eks.name,
            principal_arn=entry.principal_arn,
            policy_arn=policy,
            access_scope={"type": "cluster"},
            opts=self.child(),
        )

    def _add_addon(
        self, name: str, settings: Mapping[str, object], after: list[pulumi.Resource]
    ) -> pulumi.Resource:
        return aws.eks.Addon(
            name,
            cluster_name=self.eks.name,
            addon_name=name,
            addon_version=self._addon_version(name),
            configuration_values=json.dumps(settings) if settings else None,
            resolve_conflicts_on_create="OVERWRITE",
            resolve_conflicts_on_update="OVERWRITE",
            opts=self.child(after),
        )

    def _addon_version(self, name: str) -> str:
        version, chosen = (
            self._config.version,
            {str(key): it for key, it in self._config.addons.items()},
        )
        pinned = PINS.kubernetes.addons if version == PINS.kubernetes.version else {}
        return (pinned | chosen).get(name) or aws.eks.get_addon_version(
            addon_name=name, kubernetes_version=version
        ).version

    def _add_control_nodes(
        self,
        config: AwsConfig,
        account: Account,
        network: Network,
        sessions: Sessions,
        after: list[pulumi.Resource],
    ) -> aws.eks.NodeGroup:
        machine = account.instance_specs[config.control.instance_type]
        role = Role(
            "control-node", account, "ec2.amazonaws.com", NODE_POLICIES, sessions.node_statements
        )
        template = aws.ec2.LaunchTemplate(
            "fireyard-control",
            metadata_options=NODE_METADATA,
            block_device_mappings=[encrypted_disk(account, "/dev/xvda", 40)],
            tag_specifications=tag_specifications(account, f"{account.name}-control-node"),
            # EKS adds the cluster's security group only if this list is empty.
            vpc_security_group_ids=[self.security_group_id, self.control_firewall.id],
            opts=self.child(),
        )
        count, current = config.control.nodes, _find_control_releases(account.name)
        # EKS cannot move a node group to an earlier release, so a rollback leaves these nodes be.
        release = max([config.cluster.release, *current], key=version_numbers)
        return aws.eks.NodeGroup(
            _NODE_GROUP,
            cluster_name=self.eks.name,
            node_role_arn=role.arn,
            subnet_ids=network.private_subnets_in(machine.zones),
            ami_type="AL2023_x86_64_STANDARD",
            version=self.eks.version,
            release_version=release,
            instance_types=[machine.name],
            launch_template={"id": template.id, "version": template.latest_version.apply(str)},
            scaling_config={"min_size": count, "desired_size": count, "max_size": count},
            opts=self.child([role, *after], replacement_trigger=replacement_trigger(bool(current))),
        )

    def _kubeconfig(self, account: Account) -> pulumi.Output[str]:
        """Return a kubeconfig that runs the AWS CLI for a token. A stored token would expire."""
        sign_in = {
            "apiVersion": "client.authentication.k8s.io/v1beta1",
            "command": "aws",
            "args": token_arguments(account.name, account.region),
        }
        server = {
            "server": self.eks.endpoint,
            "certificate-authority-data": self.certificate_authority,
        }
        return pulumi.Output.json_dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": "fireyard",
                "contexts": [{"name": "fireyard", "context": {"cluster": "eks", "user": "aws"}}],
                "clusters": [{"name": "eks", "cluster": server}],
                "users": [{"name": "aws", "user": {"exec": sign_in}}],
            }
        )


def _find_control_releases(cluster: str) -> list[str]:
    """Return the node release of each node group for control whose creation has not failed."""
    if cluster not in aws.eks.get_clusters().names:
        return []
    groups = [
        aws.eks.get_node_group(cluster_name=cluster, node_group_name=name)
        for name in aws.eks.get_node_groups(cluster_name=cluster).names
        if name.startswith(_NODE_GROUP)
    ]
    return [group.release_version for group in groups if group.status != "CREATE_FAILED"]


def _scaling_group_of(nodes: aws.eks.NodeGroup) -> pulumi.Output[str]:
    def find(urn: str, status: str) -> pulumi.Output[str]:
        if status == "CREATE_FAILED":
            raise creation_failed(urn, "the control plane's node group")
        return nodes.resources.apply(lambda found: str((found[0].autoscaling_groups or [])[0].name))

    return pulumi.Output.all(nodes.urn, nodes.status).apply(lambda values: find(*values))
