"""The Jobs, Deployment and DaemonSets that run the platform's pods."""

import base64
from collections.abc import Sequence

import pulumi
import pulumi_kubernetes as kubernetes
from pulumi_kubernetes.core.v1 import PodTemplateSpecArgsDict

from fireyard.model.connection import DEFAULT_PORT
from infra.component import Component
from infra.config.schema import StackConfig
from infra.k8s import pods
from infra.k8s.names import GROUP_LABEL, HOST_NAMESPACE, NAMESPACE, NODE_PORT
from infra.k8s.template_builds import BuildCommand

CONTROL_URL = f"http://control.{NAMESPACE}.svc.cluster.local:{DEFAULT_PORT}"

_BUILD_SECONDS = 3600


def add_template_builds(
    owner: Component,
    builds: Sequence[BuildCommand],
    image: pulumi.Input[str],
    keys: pulumi.Input[str],
    smoke_test: pulumi.Resource,
) -> None:
    """Declare the Job that builds the stack's templates after the smoke test."""
    contents = {
        name: base64.b64encode(content).decode()
        for build in builds
        for name, content in build.files.items()
    }
    # A change creates a Secret with a new name, which replaces the Job.
    files = kubernetes.core.v1.Secret(
        "templates",
        metadata={"namespace": NAMESPACE},
        immutable=True,
        data=contents,
        opts=owner.child(),
    ).metadata.apply(lambda metadata: str(metadata.name))
    pod = pods.templates_pod(builds, image, {"FIREYARD_URL": CONTROL_URL}, keys, files)
    add_job(owner, "templates", pod, len(builds) * _BUILD_SECONDS, retries=1, after=[smoke_test])


def add_job(
    owner: Component,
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
            "namespace": NAMESPACE,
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
    config: StackConfig,
    pod: PodTemplateSpecArgsDict,
    migration_job: pulumi.Resource,
) -> list[pulumi.Resource]:
    """Declare the control plane's Deployment, autoscaler, disruption budget and Service.

    Return the resources that the control plane's clients must wait for.
    """
    metadata: kubernetes.meta.v1.ObjectMetaArgsDict = {
        "name": "control",
        "namespace": NAMESPACE,
    }
    labels = pods.labels_of("control")
    deployment = kubernetes.apps.v1.Deployment(
        "control",
        metadata=metadata,
        # No `replicas`: the HorizontalPodAutoscaler sets the number.
        spec={
            "selector": {"match_labels": labels},
            "strategy": {"rolling_update": {"max_unavailable": 0, "max_surge": 1}},
            "template": pod,
        },
        opts=owner.child([migration_job]),
    )
    cpu: kubernetes.autoscaling.v2.ResourceMetricSourceArgsDict = {
        "name": "cpu",
        "target": {"type": "AverageValue", "average_value": "500m"},  # A replica is one thread.
    }
    kubernetes.autoscaling.v2.HorizontalPodAutoscaler(
        "control",
        metadata=metadata,
        spec={
            "scale_target_ref": {
                "api_version": "apps/v1",
                "kind": "Deployment",
                "name": "control",
            },
            "min_replicas": config.control.min_replicas,
            "max_replicas": config.control.max_replicas,
            "metrics": [{"type": "Resource", "resource": cpu}],
        },
        opts=owner.child([deployment]),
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
    service = kubernetes.core.v1.Service(
        "control",
        metadata=metadata,
        spec={
            "type": "NodePort",
            "selector": labels,
            # The VPC CNI's network policies need a service's port to be its container's.
            "ports": [{"port": DEFAULT_PORT, "target_port": DEFAULT_PORT, "node_port": NODE_PORT}],
        },
        opts=owner.child([deployment]),
    )
    return [deployment, service]


def add_daemon_set(
    owner: Component,
    app: str,
    group: str,
    pod: PodTemplateSpecArgsDict,
    after: list[pulumi.Resource],
) -> pulumi.Resource:
    """Declare the DaemonSet that runs an app on every host of a group."""
    return kubernetes.apps.v1.DaemonSet(
        f"{app}-{group}",
        metadata={
            "name": f"{app}-{group}",
            "namespace": HOST_NAMESPACE,
            # Waiting for every pod would let one dead host fail the whole update. The smoke
            # test waits for the workers that are alive instead.
            "annotations": {"pulumi.com/skipAwait": "true"},
        },
        spec={
            "selector": {"match_labels": pods.labels_of(app) | {GROUP_LABEL: group}},
            # No surge: a host can run only one worker and one gateway at a time.
            "update_strategy": {"rolling_update": {"max_unavailable": "25%", "max_surge": 0}},
            "min_ready_seconds": 10,
            "template": pod,
        },
        opts=owner.child(after),
    )
