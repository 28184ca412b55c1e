"""Look-ups and checks of an existing cluster, which run before any resource is declared."""

import json
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Self
from urllib.parse import urlsplit

import pulumi

from fireyard.model import limits
from infra.config.kubernetes import KubernetesConfig
from infra.config.reader import ConfigError
from infra.k8s.names import HOST_TAINT, Names
from infra.k8s.nodes import reserved_mib

# From this version, a service account's token names its pod's node.
_MIN_VERSION = (1, 30)
_KUBECTL_SECONDS = 60
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_HOST_PODS_MIB = 1536  # What the worker and the gateway request.
_UNITS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}

Node = dict[str, Any]


@dataclass(frozen=True)
class ClusterAccess:
    """Which cluster kubectl talks to. The defaults are those of the user's kubeconfig."""

    kubeconfig: str | None = None
    """A path, or the text of a kubeconfig."""
    context: str | None = None

    @classmethod
    def of_stack(cls) -> Self:
        """Return the cluster of the stack's default Kubernetes provider."""
        settings = pulumi.Config("kubernetes")
        return cls(settings.get("kubeconfig"), settings.get("context"))

    def read(self, *arguments: str) -> Any:
        """Run kubectl and return its JSON output, or raise ConfigError."""
        if not shutil.which("kubectl"):
            raise ConfigError(
                ["kubectl is not on PATH. Install it: the stack checks nodes with it."]
            )
        command = ["kubectl", *arguments, "--output=json", f"--request-timeout={_KUBECTL_SECONDS}s"]
        command += [f"--context={self.context}"] if self.context else []
        with NamedTemporaryFile("w") as inline:
            if given := self.kubeconfig:
                inline.write(given)
                inline.flush()
                path = inline.name if "clusters" in given and ":" in given else given
                command.append(f"--kubeconfig={Path(path).expanduser()}")
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode != 0:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise ConfigError([f"`kubectl {' '.join(arguments)}` failed: {cause}"])
        return json.loads(done.stdout)


@dataclass(frozen=True)
class ClusterFacts:
    """The facts about the cluster that the components need."""

    public_addresses: tuple[str, ...] = ()
    """The API server and the nodes' public addresses. Private addresses are closed already."""
    are_hosts_ready: bool = True


def inspect_cluster(config: KubernetesConfig, access: ClusterAccess) -> ClusterFacts:
    """Look up the cluster, or raise ConfigError if the cluster cannot run this stack."""
    nodes = access.read("get", "nodes")["items"]
    label = Names(config.namespace).group_label
    hosts = [node for node in nodes if node["metadata"]["labels"].get(label) in config.host_groups]
    problems = list(_check_version(access.read("version")["serverVersion"]["gitVersion"]))
    if not hosts:
        problems.append(
            f"No node has the label of a host group. Choose a node with KVM, and run: "
            f"kubectl label node NODE {label}={next(iter(config.host_groups))}"
        )
    for host in hosts:
        problems += _check_host(config, host, host["metadata"]["labels"][label])
    if config.is_trial:
        problems += _check_storage(config, access.read("get", "storageclasses")["items"])
    if problems:
        raise ConfigError(problems)
    server = urlsplit(access.read("config", "view", "--minify")["clusters"][0]["cluster"]["server"])
    addresses = {
        address["address"]
        for node in nodes
        for address in node["status"].get("addresses", [])
        if address["type"].endswith("IP")
    }
    public = sorted(filter(_may_be_public, {str(server.hostname), *addresses}))
    return ClusterFacts(tuple(public), all(map(_is_ready, hosts)))


def _check_version(version: str) -> Iterator[str]:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_VERSION:
        needed = ".".join(map(str, _MIN_VERSION))
        yield f"The cluster runs Kubernetes {version}. Upgrade it to {needed} or later."


def _check_host(config: KubernetesConfig, node: Node, group: str) -> Iterator[str]:
    name, system = node["metadata"]["name"], node["status"]["nodeInfo"]
    if (system["operatingSystem"], system["architecture"]) != ("linux", "amd64"):
        yield f"Node {name} is not x86-64 Linux. Remove its host group label."
    if len(name) > limits.NAME_CHARACTERS:
        yield f"The name of node {name} is over {limits.NAME_CHARACTERS} characters. Use another."
    for taint in node["spec"].get("taints", []):
        is_tolerated = taint["key"] == HOST_TAINT or taint["key"].startswith("node.kubernetes.io/")
        if not is_tolerated and taint["effect"] != "PreferNoSchedule":
            yield (
                f"Node {name} has the taint {taint['key']}, which keeps workers off it. "
                f"To reserve a node for sandboxes, use the taint {HOST_TAINT}=true:NoSchedule."
            )
    memory = node["status"]["allocatable"]["memory"]
    number = memory.rstrip("kKMGi")
    has_mib = int(number) * _UNITS[memory.removeprefix(number)] // limits.MIB
    needs_mib = reserved_mib(config.host_groups[group]) + _HOST_PODS_MIB
    if has_mib < needs_mib:
        yield (
            f"fireyard:hostGroups.{group}.memoryMib: a host then needs {needs_mib} MiB, and node "
            f"{name} offers pods {has_mib} MiB. Lower the setting, or use a larger node."
        )


def _check_storage(config: KubernetesConfig, classes: list[dict[str, Any]]) -> Iterator[str]:
    found = {it["metadata"]["name"]: it["metadata"].get("annotations", {}) for it in classes}
    wanted = config.trial.storage_class
    has_default = any(annotations.get(_DEFAULT_CLASS) == "true" for annotations in found.values())
    if wanted not in found if wanted else not has_default:
        yield (
            f"fireyard:trial.storageClass: the trial's data needs a StorageClass, and the cluster "
            f"has {f'none named {wanted}' if wanted else 'no default'}. Its classes are: "
            f"{', '.join(found) or 'none'}. Name one, or set both database and objectStore."
        )


def _may_be_public(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return True  # A name.
    return address.version == 4 and address.is_global


def _is_ready(node: Node) -> bool:
    return any(
        (it["type"], it["status"]) == ("Ready", "True") for it in node["status"]["conditions"]
    )
