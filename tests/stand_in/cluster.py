"""An imaginary Kubernetes cluster, as kubectl would describe it."""

import base64
import json
import shlex


def node(name="node-1", labels=None, memory="32Gi", address="10.0.0.5", ready=True, **changes):
    return {
        "metadata": {
            "name": name,
            "labels": {"fireyard/host-group": "main"} if labels is None else labels,
        },
        "spec": {"taints": changes.get("taints", [])},
        "status": {
            "nodeInfo": {"operatingSystem": "linux", "architecture": changes.get("cpu", "amd64")},
            "allocatable": {"memory": memory},
            "addresses": [{"type": "InternalIP", "address": address}],
            "conditions": [{"type": "Ready", "status": str(ready)}],
        },
    }


def _secret(label, values):
    return {
        "metadata": {"labels": {"fireyard/secret": label}, "creationTimestamp": ""},
        "data": {key: base64.b64encode(it.encode()).decode() for key, it in values.items()},
    }


def kubectl_script(
    nodes=None, version="v1.34.1", has_storage=True, service="10.96.0.1", secrets=None
):
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    storage = [{"metadata": {"name": "standard", "annotations": default}}] * has_storage
    replies = {
        "get nodes": {"items": [node()] if nodes is None else nodes},
        "get storageclasses": {"items": storage},
        "get service": {"spec": {"clusterIP": service}},
        "get secrets": {"items": [_secret(*item) for item in (secrets or {}).items()]},
        "version": {"serverVersion": {"gitVersion": version}},
        "config view": {"clusters": [{"cluster": {"server": "https://kubernetes.example:6443"}}]},
    }
    cases = [f'"{key} "*) echo {shlex.quote(json.dumps(it))} ;;' for key, it in replies.items()]
    return "\n".join(['case "$*" in', *cases, "esac"])
