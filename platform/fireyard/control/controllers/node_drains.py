"""Making `kubectl drain` move a node's sandboxes before the drain ends.

Kubernetes cannot see VMs, and a drain skips the worker because a DaemonSet owns it. So each host
has a guard pod, which a disruption budget protects from eviction. Cordoning the node drains the
host, and the guard pod is deleted once the host is empty.
"""

from dataclasses import dataclass

from fireyard.control.wiring import Services
from fireyard.model.hosts import Cause, HostStatus
from fireyard.serving.kubernetes import Kubernetes, KubernetesObject
from fireyard.store.fleet import host_status
from fireyard.store.fleet.hosts import HostRow
from fireyard.store.history import step_saves
from fireyard.store.lifecycle import failed_disks

_GUARD = "drain-guard"
_NODE_CAUSE: Cause = "maintenance"


async def follow_node_drains(services: Services) -> None:
    """Drain the hosts whose nodes are cordoned, and keep a guard pod on every other host."""
    settings, kubernetes = services.settings, services.kubernetes
    if not (kubernetes and settings.drain_guard_namespace):
        return
    guards = _Guards(kubernetes, f"/api/v1/namespaces/{settings.drain_guard_namespace}")
    nodes = await kubernetes.list("/api/v1/nodes", f"{settings.drain_guard_namespace}/host-group")
    is_cordoned = {it["metadata"]["name"]: it["spec"].get("unschedulable", False) for it in nodes}
    guarded, changes = set(), []
    for host in await services.scheduler.list_hosts():
        if host.name not in is_cordoned:
            continue
        is_empty = not (
            host.used_sandboxes
            or host.unknown_vms
            or await failed_disks.list_unstored(services.database, host.name)
            or await step_saves.has_uploads_on(services.database, host.name)
        )
        # A host that was in service when it was read may have been given a sandbox since.
        if not (is_cordoned[host.name] and is_empty and host.status != "in_service"):
            guarded.add(host.name)
        if change := next_status(host, is_cordoned[host.name], is_empty):
            changes.append((host, *change))
    try:
        await guards.keep_on(guarded)
    finally:
        for host, status, cause in changes:
            await host_status.change_status(services.database, host, status, cause)


def next_status(
    host: HostRow, is_cordoned: bool, is_empty: bool
) -> tuple[HostStatus, Cause | None] | None:
    """Return the status that the host should change to, if any. An operator's cordon is kept."""
    if not is_cordoned:
        return ("in_service", None) if host.cause == _NODE_CAUSE else None
    if host.status == "in_service":
        return "draining", _NODE_CAUSE
    return ("draining", host.cause) if host.status == "cordoned" and not is_empty else None


@dataclass(frozen=True)
class _Guards:
    kubernetes: Kubernetes
    namespace_path: str

    async def keep_on(self, nodes: set[str]) -> None:
        path = f"{self.namespace_path}/pods"
        missing = set(nodes)
        for pod in await self.kubernetes.list(path, f"app.kubernetes.io/name={_GUARD}"):
            node = pod["spec"]["nodeName"]
            missing.discard(node)
            # A pod that has ended, as at a node's shutdown, is created again in the next pass.
            if node not in nodes or pod["status"]["phase"] in ("Failed", "Succeeded"):
                await self.kubernetes.delete(f"{path}/{pod['metadata']['name']}")
        template_path = f"{self.namespace_path}/podtemplates/{_GUARD}"
        if missing and (template := await self.kubernetes.find(template_path)):
            for node in sorted(missing):
                await self.kubernetes.create(path, _guard_pod(template, node))


def _guard_pod(template: KubernetesObject, node: str) -> KubernetesObject:
    # `kubectl drain` refuses a pod with no controller. An owner also removes the pods with itself.
    owner = {"apiVersion": "v1", "kind": "PodTemplate", "name": _GUARD, "controller": True}
    metadata = {
        "name": f"{_GUARD}-{node}",
        "labels": template["template"]["metadata"]["labels"],
        "ownerReferences": [owner | {"uid": template["metadata"]["uid"]}],
    }
    return {"metadata": metadata, "spec": template["template"]["spec"] | {"nodeName": node}}
