"""Each program's place in the cluster: its namespace, identity, permissions and network policy."""

import pulumi
import pulumi_aws as aws
import pulumi_kubernetes as kubernetes

from infra.cluster import Cluster
from infra.component import Component
from infra.config import StackConfig
from infra.data import POSTGRES_PORT, Data
from infra.hosts import Hosts
from infra.iam import POD_IDENTITY, Role
from infra.metrics import Metrics
from infra.network_policies import (
    DENY_ALL,
    HOST_NAMESPACE,
    NAMESPACE,
    NAMESPACE_OF,
    policies_by_program,
)
from infra.permissions import monitoring_statements, statements_by_program
from infra.preflight import Account

_POD_SECURITY = {NAMESPACE: "restricted", HOST_NAMESPACE: "privileged"}


class Access(Component):
    """Pods get their AWS credentials when they are made, so every pod must wait for this."""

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
        data.firewall.admit(cluster.control_firewall, POSTGRES_PORT, owner=self)
        namespaces = {name: self._add_namespace(name) for name in _POD_SECURITY}

        for program, policy in policies_by_program(config, account.vpc_cidrs).items():
            metadata: kubernetes.meta.v1.ObjectMetaArgsDict = {
                "name": program,
                "namespace": NAMESPACE_OF[program],
            }
            after = [namespaces[NAMESPACE_OF[program]]]
            kubernetes.core.v1.ServiceAccount(program, metadata=metadata, opts=self.child(after))
            kubernetes.networking.v1.NetworkPolicy(
                program, metadata=metadata, spec=policy, opts=self.child(after)
            )

        permissions = statements_by_program(data, account, hosts.scaling_groups.values())
        permissions |= monitoring_statements(config.monitoring, data, metrics)
        for program, statements in permissions.items():
            role = Role(program, account, POD_IDENTITY, statements=statements)
            aws.eks.PodIdentityAssociation(
                program,
                cluster_name=cluster.eks.name,
                namespace=NAMESPACE_OF[program],
                service_account=program,
                role_arn=role.arn,
                opts=self.child([role]),
            )
        self._let_control_review_tokens()
        self.register_outputs({})

    def _add_namespace(self, name: str) -> pulumi.Resource:
        labels = {
            f"pod-security.kubernetes.io/{mode}": _POD_SECURITY[name]
            for mode in ("enforce", "warn")
        }
        namespace = kubernetes.core.v1.Namespace(
            name, metadata={"name": name, "labels": labels}, opts=self.child()
        )
        kubernetes.networking.v1.NetworkPolicy(
            f"{name}-deny-all",
            metadata={"name": "deny-all", "namespace": name},
            spec=DENY_ALL,
            opts=self.child([namespace]),
        )
        return namespace

    def _let_control_review_tokens(self) -> None:
        """This is the only thing that any program may ask of Kubernetes."""
        name = "fireyard-review-tokens"
        review: kubernetes.rbac.v1.PolicyRuleArgsDict = {
            "api_groups": ["authentication.k8s.io"],
            "resources": ["tokenreviews"],
            "verbs": ["create"],
        }
        role = kubernetes.rbac.v1.ClusterRole(
            name, metadata={"name": name}, rules=[review], opts=self.child()
        )
        kubernetes.rbac.v1.ClusterRoleBinding(
            name,
            metadata={"name": name},
            role_ref={
                "api_group": "rbac.authorization.k8s.io",
                "kind": "ClusterRole",
                "name": name,
            },
            subjects=[{"kind": "ServiceAccount", "namespace": NAMESPACE, "name": "control"}],
            opts=self.child([role]),
        )
