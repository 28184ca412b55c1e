"""The platform's namespaces, with their service accounts, network policies and RBAC."""

import pulumi
import pulumi_kubernetes as kubernetes

from infra.component import Component
from infra.config.schema import StackConfig
from infra.k8s.names import HOST_NAMESPACE, NAMESPACE, NAMESPACE_OF
from infra.k8s.network_policies import DENY_ALL, policies_by_app

_POD_SECURITY = {NAMESPACE: "restricted", HOST_NAMESPACE: "privileged"}


def add_namespaces(owner: Component, config: StackConfig, vpc_cidrs: tuple[str, ...]) -> None:
    """Declare both namespaces, and a service account and a network policy for each app."""
    namespaces = {name: _add_namespace(owner, name) for name in _POD_SECURITY}

    for app, policy in policies_by_app(config, vpc_cidrs).items():
        metadata: kubernetes.meta.v1.ObjectMetaArgsDict = {
            "name": app,
            "namespace": NAMESPACE_OF[app],
        }
        after = [namespaces[NAMESPACE_OF[app]]]
        kubernetes.core.v1.ServiceAccount(app, metadata=metadata, opts=owner.child(after))
        kubernetes.networking.v1.NetworkPolicy(
            app, metadata=metadata, spec=policy, opts=owner.child(after)
        )


def allow_token_review(owner: Component) -> None:
    """Let the control plane verify workers' tokens. No app has another Kubernetes permission."""
    name = "fireyard-review-tokens"
    review: kubernetes.rbac.v1.PolicyRuleArgsDict = {
        "api_groups": ["authentication.k8s.io"],
        "resources": ["tokenreviews"],
        "verbs": ["create"],
    }
    role = kubernetes.rbac.v1.ClusterRole(
        name, metadata={"name": name}, rules=[review], opts=owner.child()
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
        opts=owner.child([role]),
    )


def _add_namespace(owner: Component, name: str) -> pulumi.Resource:
    labels = {
        f"pod-security.kubernetes.io/{mode}": _POD_SECURITY[name] for mode in ("enforce", "warn")
    }
    namespace = kubernetes.core.v1.Namespace(
        name, metadata={"name": name, "labels": labels}, opts=owner.child()
    )
    kubernetes.networking.v1.NetworkPolicy(
        f"{name}-deny-all",
        metadata={"name": "deny-all", "namespace": name},
        spec=DENY_ALL,
        opts=owner.child([namespace]),
    )
    return namespace
