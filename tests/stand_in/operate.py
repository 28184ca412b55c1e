"""One operation of the engine on the project in this folder, reported as JSON."""

import json
import runpy
import sys
from pathlib import Path

import pulumi

from infra.stack import deploy
from stand_in.account import setting
from stand_in.engine import open_stack


def _without_waiting(resource):
    if not resource.type_.startswith("kubernetes:"):
        return None
    metadata = resource.props["metadata"]
    annotations = (metadata.get("annotations") or {}) | {"pulumi.com/skipAwait": "true"}
    annotations.pop("pulumi.com/replaceUnready", None)
    props = resource.props | {"metadata": metadata | {"annotations": annotations}}
    return pulumi.ResourceTransformationResult(props, resource.opts)


def _waiting_longer(resource):
    if resource.type_.rpartition(":")[2] not in ("Deployment", "DaemonSet", "StatefulSet"):
        return None
    metadata = resource.props["metadata"]
    annotations = (metadata.get("annotations") or {}) | {"pulumi.com/timeoutSeconds": "1800"}
    props = resource.props | {"metadata": metadata | {"annotations": annotations}}
    return pulumi.ResourceTransformationResult(props, resource.opts)


def _with_credentials(resource):
    """What EKS does to the pods of a service account that has a role."""
    if resource.type_.rpartition(":")[2] not in ("Job", "Deployment", "DaemonSet"):
        return None
    pod = resource.props["spec"]["template"]["spec"]
    added = setting("pod_environment").get(pod["service_account_name"], {})
    for container in pod["containers"]:
        container["env"] += [{"name": name, "value": value} for name, value in added.items()]
    return pulumi.ResourceTransformationResult(resource.props, resource.opts)


def _ancestors(stack):
    """For each resource, all that must exist before it."""
    found = {}
    for resource in stack.export_stack().deployment.get("resources", []):
        direct = resource.get("dependencies", [])
        found[resource["urn"]] = {*direct, *(urn for one in direct for urn in found[one])}
    return found


def main(name, operation, *flags):
    def program():
        if "nothing-runs" in flags:  # The cluster has no nodes, so no pod will ever be ready.
            pulumi.runtime.register_stack_transformation(_without_waiting)
        if "emulated" in flags:
            pulumi.runtime.register_stack_transformation(_waiting_longer)
        pulumi.runtime.register_stack_transformation(_with_credentials)
        if own := [flag for flag in flags if flag.endswith(".py")]:
            runpy.run_path(own[0])
        else:
            deploy()

    steps, messages = [], []

    def on_event(event):
        if event.diagnostic_event:
            messages.append(event.diagnostic_event.message)
        step = event.resource_pre_event and event.resource_pre_event.metadata
        if (
            step
            and step.op.value not in ("same", "refresh")
            and step.type.startswith(("aws:", "kubernetes:"))
        ):
            kind, resource = step.type.rpartition(":")[2], step.urn.split("::", 3)[3]
            steps.append({"op": step.op.value, "kind": kind, "name": resource, "urn": step.urn})

    stack = open_stack(Path.cwd(), name, program)
    options = {"expect_no_changes": True} if "expect-no-changes" in flags else {}
    getattr(stack, operation)(on_event=on_event, **options)
    ancestors = _ancestors(stack)
    report = {
        "steps": [step | {"waits_for": sorted(ancestors.get(step["urn"], ()))} for step in steps],
        "messages": messages,
        "outputs": {key: output.value for key, output in stack.outputs().items()},
    }
    json.dump(report, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
