"""The pods of the control plane and of the Jobs."""

from collections.abc import Sequence

import pulumi
from pulumi_kubernetes.core import v1

from fireyard.model.connection import DEFAULT_PORT, DEFAULT_TLS_PORT
from infra.k8s.containers import (
    HOST_TOLERATION,
    METRICS,
    SERVE_METRICS,
    FromSecret,
    PodSettings,
    container,
    pod_spec,
    pod_template,
)
from infra.k8s.names import labels_of
from infra.k8s.template_builds import FILES_FOLDER, BuildCommand

IMAGES_DIR = "/opt/fireyard/images"  # As in hostimage/container/build.sh.


def control_pod(image: pulumi.Input[str], settings: PodSettings) -> v1.PodTemplateSpecArgsDict:
    """Return the pod of a control plane replica."""
    main = container(
        "control", image, ["python", "-m", "fireyard.control"], SERVE_METRICS | settings
    )
    # Readiness ignores the database. Otherwise a database outage would remove every replica at
    # once, and clients would lose the error that names the cause.
    health_check: v1.HTTPGetActionArgsDict = {"path": "/healthz", "port": DEFAULT_PORT}
    main |= {
        "ports": [{"container_port": DEFAULT_PORT}, {"container_port": DEFAULT_TLS_PORT}, METRICS],
        "startup_probe": {
            "http_get": {"path": "/readyz", "port": DEFAULT_PORT},
            "period_seconds": 2,
            "failure_threshold": 150,
        },
        "readiness_probe": {"http_get": health_check, "period_seconds": 5, "timeout_seconds": 3},
        "liveness_probe": {"http_get": health_check, "timeout_seconds": 5, "failure_threshold": 6},
        # Keep serving until every node has stopped sending requests here.
        "lifecycle": {"pre_stop": {"sleep": {"seconds": 10}}},
    }
    spec = pod_spec("control", main, settings)
    spec |= {
        "automount_service_account_token": True,  # Needed to verify workers' tokens.
        "topology_spread_constraints": [
            {
                "max_skew": 1,
                "topology_key": key,
                "when_unsatisfiable": "ScheduleAnyway",
                "label_selector": {"match_labels": labels_of("control")},
            }
            for key in ("topology.kubernetes.io/zone", "kubernetes.io/hostname")
        ],
    }
    return pod_template("control", spec)


def job_pod(
    app: str, image: pulumi.Input[str], command: Sequence[pulumi.Input[str]], settings: PodSettings
) -> v1.PodTemplateSpecArgsDict:
    """Return a pod that runs one command."""
    main = container(app, image, command, settings)
    # A small request, so that a Job still fits on a small node beside everything else.
    main["resources"] = {"requests": {"cpu": "50m", "memory": "256Mi"}, "limits": {"memory": "2Gi"}}
    spec = pod_spec(app, main, settings)
    spec["restart_policy"] = "Never"
    return pod_template(app, spec)


def templates_pod(
    builds: Sequence[BuildCommand],
    image: pulumi.Input[str],
    client: PodSettings,
    files: pulumi.Input[str],
) -> v1.PodTemplateSpecArgsDict:
    """Return a pod that runs the builds in order, with all but the last as init containers."""
    settings = client | PodSettings(folders={FILES_FOLDER: files})
    containers = []
    for number, build in enumerate(builds, start=1):
        file = build.password_file
        login = {"FIREYARD_REGISTRY_PASSWORD": FromSecret(files, file)} if file else {}
        command = [word.replace("$", "$$") for word in build.command]  # Kubelet expands $(NAME).
        containers.append(container(f"build-{number}", image, command, settings | login))
    spec = pod_spec("templates", containers[-1], settings)
    spec |= {"restart_policy": "Never", "init_containers": containers[:-1] or None}
    return pod_template("templates", spec)


def drain_guard_pod(image: pulumi.Input[str]) -> v1.PodTemplateSpecArgsDict:
    """Return the idle pod that the control plane puts on each host, to make a drain wait."""
    main = container("drain-guard", image, ["sleep", "infinity"], PodSettings())
    main["resources"] = {"requests": {"cpu": "1m", "memory": "4Mi"}, "limits": {"memory": "32Mi"}}
    spec = pod_spec("drain-guard", main, PodSettings())
    spec |= {"tolerations": [HOST_TOLERATION], "termination_grace_period_seconds": 1}
    return pod_template("drain-guard", spec)
