"""What EKS would provide: Kubernetes' own control plane, its DNS, and the joining of a node."""

import base64
import email
import io
import json
import tarfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from harness import servers
from harness.internet import NAMESERVER
from harness.platform import free_port
from rehearsal import vpc
from stand_in.engine import TOKEN

REGISTRY = "123456789012.dkr.ecr.us-east-1.amazonaws.com"

_PROXY = "system:kube-proxy"
_CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{registry}/pause:latest"
cni.bin_dir = "/opt/cni/bin"
registry.mirrors."{registry}".endpoint = ["http://{mirror}"]
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.SystemdCgroup = true
"""


def coredns():
    return servers.conda_environment("coredns=1.8") / "bin/coredns"


@contextmanager
def cluster(folder, node_names):
    users = [(_PROXY, "proxies"), *((f"system:node:{name}", "system:nodes") for name in node_names)]
    with ExitStack() as stack:
        api = stack.enter_context(servers.kubernetes(folder, vpc.SERVICES, 443, users))
        admin = folder / "kubeconfig"
        admin.write_text(kubeconfig(api, TOKEN))
        own_options = {
            "kube-scheduler": [],
            "kube-controller-manager": [
                *("--root-ca-file", api.ca_file),
                *("--service-account-private-key-file", folder / "signer"),
                "--node-monitor-grace-period=5m",  # An emulated node can be busy for a long time.
            ],
        }
        for name, options in own_options.items():
            port = free_port()
            command = [servers.conda_prefix() / "bin" / name, "--kubeconfig", admin, *options]
            command += ["--leader-elect=false", "--bind-address=127.0.0.1", "--secure-port", port]
            is_ready = servers.answers(f"https://127.0.0.1:{port}/healthz", verify=False)
            stack.enter_context(servers.running(command, folder / f"{name}.log", is_ready))

        port = free_port()
        (folder / "Corefile").write_text(
            f""". {{
                bind {vpc.SERVICES}
                ready 127.0.0.1:{port}
                kubernetes cluster.local {{
                    kubeconfig {admin} cluster
                }}
                forward . {NAMESERVER}
            }}"""
        )
        command = [coredns(), "-conf", folder / "Corefile"]
        is_ready = servers.answers(f"http://127.0.0.1:{port}/ready")
        stack.enter_context(servers.running(command, folder / "coredns.log", is_ready))
        yield api


@dataclass
class Objects:
    kubernetes: servers.Kubernetes

    def list(self, kind, **query):
        group = {"jobs": "apis/batch", "daemonsets": "apis/apps", "deployments": "apis/apps"}
        reply = self.kubernetes.api.get(f"/{group.get(kind, 'api')}/v1/{kind}", params=query)
        return reply.raise_for_status().json()["items"]

    def pods_of(self, program):
        return self.list("pods", labelSelector=f"app.kubernetes.io/name={program}")

    def ready_nodes(self):
        return {node["metadata"]["name"] for node in self.list("nodes") if is_ready(node)}


def is_ready(item):
    conditions = item["status"].get("conditions", [])
    is_leaving = "deletionTimestamp" in item["metadata"]
    return not is_leaving and any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)


def preload(machine, registry_port, name):
    """Unpacking an image takes minutes here. Left to kubelet, the machines would do it in turn."""
    # ctr hands containerd a download in small pieces, at a tenth of curl's rate.
    registry = f"{vpc.SERVICES}:{registry_port}"
    machine.run(
        f"""blobs=/var/lib/containerd/io.containerd.content.v1.content/blobs/sha256
        at=http://{registry}/v2/{name}
        kind='Accept: application/vnd.oci.image.manifest.v1+json'
        manifest=$(curl -fsH "$kind" $at/manifests/latest)
        for blob in $(echo "$manifest" | grep -Po '"digest": *"sha256:\\K\\w+'); do
            [ -e $blobs/$blob ] || curl -fsS --create-dirs -o $blobs/$blob $at/blobs/sha256:$blob
        done
        ctr --namespace k8s.io images pull --plain-http {registry}/{name}:latest >/dev/null"""
    )


def join(machine, api, registry_port, user_data=None):
    """Do as nodeadm does with a launch template's user data, and have kubelet start from now on."""
    asked = _node_config(user_data)["spec"]["kubelet"] if user_data else {"config": {}, "flags": []}
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "cgroupDriver": "systemd",
        "clusterDNS": [vpc.SERVICES],
        "clusterDomain": "cluster.local",
        "runtimeRequestTimeout": "15m",
        "localStorageCapacityIsolation": False,
        **asked["config"],
    }
    flags = ["--kubeconfig=/etc/kubernetes/kubelet.kubeconfig", f"--node-ip={machine.address}"]
    flags.append("--housekeeping-interval=2m")  # Emulated, its statistics take much of a CPU.
    addresses = {"type": "host-local", "subnet": vpc.pod_range(machine.number)}
    addresses["routes"] = [{"dst": "0.0.0.0/0"}]
    network = {
        "cniVersion": "1.0.0",
        "name": "vpc",
        "plugins": [{"type": "ptp", "ipam": addresses}],
    }
    files = {
        "kubernetes/kubelet.json": json.dumps(kubelet),
        "kubernetes/kubelet.kubeconfig": kubeconfig(api, f"system:node:{machine.name}"),
        "kubernetes/kube-proxy.kubeconfig": kubeconfig(api, _PROXY),
        "kubernetes/environment": f"KUBELET_FLAGS={' '.join(flags + asked['flags'])}\n",
        "cni/net.d/10-vpc.conflist": json.dumps(network),
        "containerd/config.toml": _CONTAINERD.format(
            registry=REGISTRY, mirror=f"{vpc.SERVICES}:{registry_port}"
        ),
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    machine.run(
        """tar -C /etc -x; systemctl restart containerd; systemctl enable kubelet kube-proxy
        systemctl start kubelet kube-proxy || true""",
        packed.getvalue(),
    )


def _node_config(user_data):
    parts = email.message_from_bytes(base64.b64decode(user_data)).walk()
    (found,) = [part for part in parts if part.get_content_type() == "application/node.eks.aws"]
    return json.loads(found.get_payload())


def kubeconfig(api, token):
    server = {"server": api.url, "certificate-authority-data": api.ca_data}
    return json.dumps(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "cluster",
            "contexts": [{"name": "cluster", "context": {"cluster": "cluster", "user": "user"}}],
            "clusters": [{"name": "cluster", "cluster": server}],
            "users": [{"name": "user", "user": {"token": token}}],
        }
    )
