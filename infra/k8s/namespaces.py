"""The platform's namespaces, with their service accounts, network policies and RBAC."""

from collections.abc import Mapping, Sequence

import pulumi
import pulumi_kubernetes as kubernetes
from pulumi_kubernetes.networking.v1 import NetworkPolicySpecArgsDict

from infra.component import Component
from infra.k8s.names import Names
from infra.k8s.network_policies import DENY_ALL

Rule = kubernetes.rbac.v1.PolicyRuleArgsDict


def add_namespaces(owner: Component, names: Names) -> None:
    """Declare both namespaces, which deny all traffic. The owner's later children wait for them."""
    levels = {names.namespace: "restricted", names.host_namespace: "privileged"}
    namespaces: list[pulumi.Resource] = []
    for name, level in levels.items():
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        namespace = kubernetes.core.v1.Namespace(
            name, metadata={"name": name, "labels": labels}, opts=owner.child()
        )
        kubernetes.networking.v1.NetworkPolicy(
            f"{name}-deny-all",
            metadata={"name": "deny-all", "namespace": name},
            spec=DENY_ALL,
            opts=owner.child([namespace]),
        )
        namespaces.append(namespace)
    owner.wait_for(namespaces)


def add_apps(
    owner: Component,
    names: Names,
    policies: Mapping[str, NetworkPolicySpecArgsDict],
    pull_secrets: Mapping[str, pulumi.Input[str]] | None = None,
) -> None:
    """Declare each app's service account and network policy. `pull_secrets` is by namespace."""
    for app, policy in policies.items():
        namespace = names.namespace_of(app)
        kubernetes.core.v1.ServiceAccount(
            app,
            metadata={"name": app, "namespace": namespace},
            image_pull_secrets=[{"name": pull_secrets[namespace]}] if pull_secrets else None,
            opts=owner.child(),
        )
        # Release 0.1.0 named a policy after its app alone. Pulumi deletes those policies last, so
        # old pods can use plain HTTP until an upgrade has replaced them.
        kubernetes.networking.v1.NetworkPolicy(
            f"allow-{app}",
            metadata={"name": f"allow-{app}", "namespace": namespace},
            spec=policy,
            opts=owner.child(),
        )
    review: Rule = {
        "api_groups": ["authentication.k8s.io"],
        "resources": ["tokenreviews"],
        "verbs": ["create"],
    }
    grant(owner, names, "control", f"{names.namespace}-review-tokens", [review], None)


def grant(
    owner: Component,
    names: Names,
    app: str,
    name: str,
    rules: Sequence[Rule],
    namespace: str | None,
) -> None:
    """Give an app permissions in one namespace, or in the whole cluster if `namespace` is None."""
    rbac = kubernetes.rbac.v1
    role_type, binding_type = (
        (rbac.Role, rbac.RoleBinding) if namespace else (rbac.ClusterRole, rbac.ClusterRoleBinding)
    )
    metadata: kubernetes.meta.v1.ObjectMetaArgsDict = {"name": name, "namespace": namespace}
    role = role_type(name, metadata=metadata, rules=rules, opts=owner.child())
    binding_type(
        name,
        metadata=metadata,
        role_ref={
            "api_group": "rbac.authorization.k8s.io",
            "kind": role_type.__name__,
            "name": name,
        },
        subjects=[{"kind": "ServiceAccount", "namespace": names.namespace_of(app), "name": app}],
        opts=owner.child([role]),
    )
