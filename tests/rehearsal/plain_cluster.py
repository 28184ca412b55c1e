"""Two plain Debian nodes and a registry, as a user has them before the first `pulumi up`."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fireyard.system.files import remove_tree
from fireyard.system.programs import run
from harness import servers
from harness.container_images import building, pause_image, push_unpacked, registry
from harness.internet import Internet
from harness.platform import REPOSITORY
from harness.project import Project
from infra.images.recipes import container_recipe
from rehearsal import cluster, machine_images, vpc
from rehearsal.machine import Machine
from rehearsal.stage import SMOKE_HOST, TIME_LIMITS, say
from stand_in.pulumi_tools import TOOLS, kubernetes_provider, pulumi_folder

DEVICE = "/dev/nvme0n1"
IMAGES = ("fireyard", "fireyard-trial")


@dataclass
class PlainCluster(cluster.Objects):
    internet: Internet
    registry_port: int
    project: Project
    file_node: Machine
    """Its data disk is a loop file. It also has the trial's volumes."""
    device_node: Machine

    def join(self, machine):
        for name in IMAGES[: 2 if machine is self.file_node else 1]:
            cluster.preload(machine, self.registry_port, name)
        cluster.join(machine, self.kubernetes, self.registry_port)

    def kubectl(self, *arguments):
        done = subprocess.run(
            ["kubectl", *arguments], env=self.project.env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def add_storage_class(self):
        """What a distribution's provisioner would do."""
        default = {"storageclass.kubernetes.io/is-default-class": "true"}
        storage_class = {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": "local", "annotations": default},
            "provisioner": "kubernetes.io/no-provisioner",
            "volumeBindingMode": "WaitForFirstConsumer",
        }
        self.kubernetes.create(storage_class).raise_for_status()
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [self.file_node.name]}
        for name in ("a", "b"):
            self.file_node.run(f"mkdir -p /srv/{name}")
            spec = {
                "storageClassName": "local",
                "capacity": {"storage": "20Gi"},
                "accessModes": ["ReadWriteOnce"],
                "local": {"path": f"/srv/{name}"},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
            }
            volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}}
            self.kubernetes.create(volume | {"spec": spec}).raise_for_status()


def published_images(firecracker_dir):
    """Run scripts/images, and keep what it pushed, decompressed, in a folder for each image."""

    def publish(folder):
        with registry(folder) as port:
            command = [REPOSITORY / "scripts/images", f"127.0.0.1:{port}", "--plain-http"]
            command += ["--parent-image", config.parent_image]
            command += [f"--debian-source={line}" for line in config.debian_sources]
            env = os.environ | {"FIREYARD_FIRECRACKER_DIR": str(firecracker_dir)}
            printed = subprocess.check_output(command, env=env, text=True).splitlines()
            assert [line.split()[-2] for line in printed] == ["image", "trial.image"]
            for name, line in zip(IMAGES, printed, strict=True):
                copy = ["copy", "--quiet", "--src-tls-verify=false", "--dest-decompress"]
                run("skopeo", *copy, f"docker://{line.split()[-1]}", f"dir:{folder / name}")
        remove_tree(folder / "registry")

    with building() as config:
        inputs = [container_recipe(config).hash, Path(firecracker_dir, "firecracker")]
        inputs += sorted(REPOSITORY.glob("hostimage/[nt]*/*"))
        built = TOOLS.get("published", inputs, "Running scripts/images", publish)
    for earlier in set(TOOLS.root.glob("published-" + "?" * 16)) - {built}:
        remove_tree(earlier)
    return built


@contextmanager
def plain_cluster(folder, firecracker_dir):
    say("Getting tools, and building images. What was built before is used again.")
    published, pause = published_images(firecracker_dir), pause_image()
    provider, node_image = kubernetes_provider(), machine_images.node_image()
    kubectl = servers.kubectl()
    pulumi_folder(), servers.conda_prefix(), cluster.coredns()  # The network has no way out.
    for name in ("web", "kubernetes", "project"):
        (folder / name).mkdir()
    with ExitStack() as stack:
        internet = stack.enter_context(vpc.vpc(folder / "web"))
        port = stack.enter_context(registry(folder))
        push_unpacked(f"oci:{pause}:latest", port, "pause", folder)
        digests = {it: push_unpacked(f"dir:{published / it}", port, it, folder) for it in IMAGES}
        image, trial_image = (f"{cluster.REGISTRY}/{it}@{digests[it]}" for it in IMAGES)
        nodes = [stack.enter_context(Machine(folder, node_image, n, memory_gib=8)) for n in (1, 2)]
        run("mkfs.ext4", "-q", "-L", "precious", nodes[1].add_disk("data", 16))
        names = [node.name for node in nodes]
        kubernetes = stack.enter_context(cluster.cluster(folder / "kubernetes", names))

        project = Project(folder / "project", "kubernetes", kubernetes_provider=provider)
        project.env["KUBECONFIG"] = str(folder / "kubernetes/kubeconfig")
        programs = project.folder / "bin"
        for stand_in in ("aws", "pulumi-resource-aws", "kubectl"):
            (programs / stand_in).unlink()
        (programs / "kubectl").symlink_to(kubectl)
        settings = {
            "image": image,
            "trial": {"image": trial_image},
            "hostGroups": {
                "main": {"memoryMib": 2048},
                "device": {"memoryMib": 2048, "dataDevice": DEVICE},
            },
            "control": {"replicas": 1},
            "egress": {"caCertificates": internet.authority.certificate},
            "pools": {"default": {"maxSize": 1}},
            "smokeUrl": f"https://{SMOKE_HOST}/smoke",
            "tuning": TIME_LIMITS,
        }
        project.edit_settings(
            lambda config: config.update({f"fireyard:{key}": it for key, it in settings.items()})
        )
        yield PlainCluster(kubernetes, internet, port, project, *nodes)
