"""Look-ups and checks of an existing cluster, which run before any resource is declared."""

import base64
import json
import re
import shutil
import string
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Self
from urllib.parse import urlsplit

import pulumi

from fireyard.model import limits
from infra.config.kubernetes import KubernetesConfig
from infra.config.reader import ConfigError
from infra.k8s.names import HOST_TAINT, SECRET_LABEL, Names
from infra.k8s.nodes import reserved_mib
from infra.k8s.storage import DeployedSecrets

# From this version, a service account's token names its pod's node.
_MIN_VERSION = (1, 30)
_KUBECTL_SECONDS = 60
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_HOST_PODS_MIB = 1536  # What the worker and the gateway request.
# A Kubernetes quantity can have any of these suffixes, even "m" for thousandths of a byte.
_UNITS = {"": 1, "m": 0.001, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12} | {
    f"{prefix}i": 1024**power for power, prefix in enumerate("KMGT", start=1)
}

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
    """The public addresses of the API server, nodes and pods. Private ranges are always closed."""
    are_hosts_ready: bool = True
    secrets: DeployedSecrets = field(default_factory=dict, repr=False)


def inspect_cluster(config: KubernetesConfig, access: ClusterAccess) -> ClusterFacts:
    """Look up the cluster, or raise ConfigError if the cluster cannot run this stack."""
    nodes = access.read("get", "nodes")["items"]
    label = Names(config.namespace).group_label
    hosts = [node for node in nodes if label in node["metadata"]["labels"]]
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
    service = access.read("get", "service", "kubernetes", "--namespace=default")
    problems += _check_service_range(config, service["spec"]["clusterIP"])
    secrets = _read_secrets(config, access)
    problems += _check_changes(config, secrets)
    if problems:
        raise ConfigError(problems)
    server = urlsplit(access.read("config", "view", "--minify")["clusters"][0]["cluster"]["server"])
    addresses = {
        address["address"]
        for node in nodes
        for address in node["status"].get("addresses", [])
        if address["type"].endswith("IP")
    }
    addresses |= {cidr for node in nodes for cidr in node["spec"].get("podCIDRs", [])}
    public = sorted(filter(_may_be_public, {str(server.hostname), *addresses}))
    return ClusterFacts(tuple(public), all(map(_is_ready, hosts)), secrets)


def _read_secrets(config: KubernetesConfig, access: ClusterAccess) -> DeployedSecrets:
    query = [f"--namespace={config.namespace}", f"--selector={SECRET_LABEL}"]
    found = access.read("get", "secrets", *query)["items"]
    # A failed update can leave two Secrets with one label. The data was made with the older one.
    found.sort(key=lambda secret: secret["metadata"]["creationTimestamp"], reverse=True)
    return {
        secret["metadata"]["labels"][SECRET_LABEL]: {
            key: base64.b64decode(value).decode() for key, value in secret["data"].items()
        }
        for secret in found
    }


def _check_changes(config: KubernetesConfig, deployed: DeployedSecrets) -> Iterator[str]:
    """Report each change that would leave the deployed database unable to read its data."""
    if ("trial-database" if config.database else "database") in deployed:
        return  # The stack moves to another database, which starts afresh.
    if ("trial-objects" if config.object_store else "object-store") in deployed:
        yield (
            "fireyard:objectStore: the database refers to snapshots and volumes in the current "
            "store. Add or remove `objectStore` only together with `database`, or destroy first."
        )
    keys = deployed.get("master-key", {}).get("master-key", "").split()
    if keys and config.master_key and keys[0] not in config.master_key.get_secret_value().split():
        yield (
            "fireyard:masterKey: the database is encrypted with another key, which is in the "
            f"Secret labelled {SECRET_LABEL}=master-key. Keep that key on the second line."
        )


def _check_service_range(config: KubernetesConfig, address: str) -> Iterator[str]:
    if _may_be_public(address) and not any(
        ip_address(address) in it for it in config.cluster_cidrs
    ):
        yield (
            f"fireyard:clusterCidrs: Services have public addresses here, such as {address}, "
            "which sandboxes could reach. List their range. On GKE, that is 34.118.224.0/20."
        )


def _check_version(version: str) -> Iterator[str]:
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_VERSION:
        needed = ".".join(map(str, _MIN_VERSION))
        yield f"The cluster runs Kubernetes {version}. Upgrade it to {needed} or later."


def _check_host(config: KubernetesConfig, node: Node, group: str) -> Iterator[str]:
    name, system = node["metadata"]["name"], node["status"]["nodeInfo"]
    if group not in config.host_groups:
        yield (
            f"fireyard:hostGroups: node {name} has the label of the group {group}, which is not "
            "listed. Add the group, or drain the node and remove its label."
        )
        return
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
    number = memory.rstrip(string.ascii_letters)
    has_mib = int(float(number) * _UNITS[memory.removeprefix(number)]) // limits.MIB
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
        address = ip_network(host)
    except ValueError:
        return True  # A name.
    return address.version == 4 and address.is_global


def _is_ready(node: Node) -> bool:
    return any(
        (it["type"], it["status"]) == ("Ready", "True") for it in node["status"]["conditions"]
    )
