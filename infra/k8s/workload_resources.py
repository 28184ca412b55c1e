"""The Jobs, Deployment and DaemonSets that run the platform's pods."""

from dataclasses import dataclass

import pulumi
import pulumi_kubernetes as kubernetes
from pulumi_kubernetes.core.v1 import PodTemplateSpecArgsDict, ServicePortArgsDict

from fireyard.model.connection import DEFAULT_PORT, DEFAULT_TLS_PORT
from infra.component import Component
from infra.k8s.names import Names, labels_of


@dataclass(frozen=True)
class ReplicaRange:
    """The bounds within which CPU use sets the number of replicas. This needs metrics-server."""

    minimum: int
    maximum: int


def add_job(
    owner: Component,
    names: Names,
    name: str,
    pod: PodTemplateSpecArgsDict,
    timeout_seconds: int,
    retries: int,
    after: list[pulumi.Resource],
) -> pulumi.Resource:
    """Declare a Job that `pulumi up` waits for."""
    return kubernetes.batch.v1.Job(
        name,
        metadata={
            "namespace": names.namespace,
            "labels": labels_of(name),
            "annotations": {
                "pulumi.com/timeoutSeconds": str(timeout_seconds + 60),
                "pulumi.com/replaceUnready": "true",  # The next `up` reruns a failed Job.
            },
        },
        spec={
            "template": pod,
            "backoff_limit": retries,
            "active_deadline_seconds": timeout_seconds,
        },
        opts=owner.child(after),
    )


def add_control(
    owner: Component,
    names: Names,
    pod: PodTemplateSpecArgsDict,
    replicas: int | ReplicaRange,
    node_port: int | None,
    migration_job: pulumi.Resource,
) -> list[pulumi.Resource]:
    """Declare the control plane's Deployment, autoscaler, disruption budget and Service.

    Return the resources that the control plane's clients must wait for.
    """
    metadata: kubernetes.meta.v1.ObjectMetaArgsDict = {
        "name": "control",
        "namespace": names.namespace,
    }
    labels = labels_of("control")
    deployment = kubernetes.apps.v1.Deployment(
        "control",
        metadata=metadata,
        spec={
            "replicas": replicas if isinstance(replicas, int) else None,
            "selector": {"match_labels": labels},
            "strategy": {"rolling_update": {"max_unavailable": 0, "max_surge": 1}},
            "template": pod,
        },
        opts=owner.child([migration_job]),
    )
    if isinstance(replicas, ReplicaRange):
        kubernetes.autoscaling.v2.HorizontalPodAutoscaler(
            "control", metadata=metadata, spec=_autoscaler(replicas), opts=owner.child([deployment])
        )
    kubernetes.policy.v1.PodDisruptionBudget(
        "control",
        metadata=metadata,
        spec={
            "selector": {"match_labels": labels},
            "max_unavailable": 1,
            "unhealthy_pod_eviction_policy": "AlwaysAllow",
        },
        opts=owner.child([deployment]),
    )
    # The VPC CNI's network policies need a service's port to be its container's.
    ports: list[ServicePortArgsDict] = [
        # For `kubectl port-forward`, which no network policy applies to, and for an ingress.
        {"name": "http", "port": DEFAULT_PORT, "target_port": DEFAULT_PORT},
        {
            "name": "https",
            "port": DEFAULT_TLS_PORT,
            "target_port": DEFAULT_TLS_PORT,
            "node_port": node_port,
        },
    ]
    service = kubernetes.core.v1.Service(
        "control",
        metadata=metadata,
        spec={"type": "NodePort" if node_port else "ClusterIP", "selector": labels, "ports": ports},
        opts=owner.child([deployment]),
    )
    return [deployment, service]


def _autoscaler(
    replicas: ReplicaRange,
) -> kubernetes.autoscaling.v2.HorizontalPodAutoscalerSpecArgsDict:
    cpu: kubernetes.autoscaling.v2.ResourceMetricSourceArgsDict = {
        "name": "cpu",
        "target": {"type": "AverageValue", "average_value": "500m"},  # A replica is one thread.
    }
    return {
        "scale_target_ref": {"api_version": "apps/v1", "kind": "Deployment", "name": "control"},
        "min_replicas": replicas.minimum,
        "max_replicas": replicas.maximum,
        "metrics": [{"type": "Resource", "resource": cpu}],
    }


def add_daemon_set(
    owner: Component,
    names: Names,
    app: str,
    group: str,
    pod: PodTemplateSpecArgsDict,
    after: list[pulumi.Resource],
    is_awaited: bool = False,
) -> pulumi.Resource:
    """Declare the DaemonSet that runs an app on every host of a group.

    Waiting for every pod lets one dead host fail the whole update, so that is not the default.
    """
    return kubernetes.apps.v1.DaemonSet(
        f"{app}-{group}",
        metadata={
            "name": f"{app}-{group}",
            "namespace": names.host_namespace,
            "annotations": None if is_awaited else {"pulumi.com/skipAwait": "true"},
        },
        spec={
            "selector": {"match_labels": labels_of(app) | {names.group_label: group}},
            # No surge: a host can run only one pod of an app at a time.
            "update_strategy": {"rolling_update": {"max_unavailable": "25%", "max_surge": 0}},
            "min_ready_seconds": 10,
            "template": pod,
        },
        opts=owner.child(after),
    )
