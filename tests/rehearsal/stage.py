"""Everything that is there before `pulumi up`, put together."""

import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fireyard.system.programs import run
from harness import servers
from harness.container_images import container_image, pause_image, push_unpacked
from harness.internet import LOAD_BALANCER, NAMESERVER, Internet
from harness.project import Project
from harness.stacks import declare
from rehearsal import cluster, machine_images, vpc
from rehearsal.machine import Machine
from rehearsal.services import Services, services
from stand_in.account import INSTANCE_TYPES
from stand_in.pulumi_tools import kubernetes_provider, pulumi_folder

SMOKE_HOST = "allowed.test"
TIMEOUT_SECONDS = 1200

_INSTANCE_TYPE = "c8id.2xlarge"
# Two layers of emulation make everything dozens of times slower.
TIME_LIMITS = {
    "bootSeconds": 900,
    "guestSilenceSeconds": 300,
    "heartbeatSeconds": 10,
    "hostSilenceSeconds": 180,
    "hostLostSeconds": 900,
    "workerOutageSeconds": 600,
    "gatewayCallSeconds": 120,
    "controllerSeconds": 10,
    "fleetSeconds": 30,
}
_STARTED = time.monotonic()


def say(text):
    minutes, seconds = divmod(round(time.monotonic() - _STARTED), 60)
    print(f"[{minutes:2}:{seconds:02}] {text}", file=sys.stderr, flush=True)


@dataclass
class Stage(cluster.Objects):
    internet: Internet
    services: Services
    project: Project
    control_node: Machine
    host: Machine
    instance_id: str
    user_data: str

    def join(self, machine):
        cluster.preload(machine, self.services.registry_port, "fireyard")
        say(f"{machine.name} has the image.")
        user_data = self.user_data if machine is self.host else None
        cluster.join(machine, self.kubernetes, self.services.registry_port, user_data)


@contextmanager
def set_stage(folder, firecracker_dir):
    say("Getting tools, and building images. What was built before is used again.")
    images = {"fireyard": container_image(), "pause": pause_image()}
    provider, node_image = kubernetes_provider(), machine_images.node_image()
    pulumi_folder(), servers.conda_prefix(), cluster.coredns()  # The VPC has no way out.
    for name in ("web", "kubernetes", "project"):
        (folder / name).mkdir()
    with ExitStack() as stack:
        internet = stack.enter_context(vpc.vpc(folder / "web"))
        host_image = machine_images.host_image(firecracker_dir, folder)
        settings = {
            "hostGroups": {"main": {"instanceType": _INSTANCE_TYPE}},
            "egress": {
                "publicNameservers": [NAMESERVER],
                "caCertificates": internet.authority.certificate,
            },
            "monitoring": {"shipLogs": False, "grafana": False},  # Their images are out of reach.
            "pools": {"default": {"maxSize": 1}},
            "smokeUrl": f"https://{SMOKE_HOST}/smoke",
            "tuning": TIME_LIMITS,
        }
        # The stand-in gives a resource the same name each time, so it can be made ahead.
        declared = declare("dev", settings)
        assert declared.error is None, declared.error
        internet.records[declared.one("LoadBalancer").outputs["dnsName"]] = [LOAD_BALANCER]

        say("Starting PostgreSQL, MinIO, moto, a registry and Kubernetes.")
        aws = stack.enter_context(services(folder, declared.one("Instance").inputs))
        settings["database"] = {"caCertificates": aws.database_ca}
        digests = {
            name: push_unpacked(f"oci:{image}:latest", aws.registry_port, name, folder)
            for name, image in images.items()
        }
        aws.s3.create_bucket(Bucket=declared.one("Bucket", "fireyard-objects").outputs["bucket"])
        control_node = stack.enter_context(Machine(folder, node_image, 1, memory_gib=4))
        memory_gib = INSTANCE_TYPES[_INSTANCE_TYPE][1] // 1024
        host = stack.enter_context(Machine(folder, host_image, 2, memory_gib))
        host.add_disk("blank0", 16), host.add_disk("blank1", 16)
        run("mkfs.ext4", "-q", host.add_disk("foreign", 1))
        group = aws.aws.create_group(
            max_size=2, scaling_group=declared.one("Group").outputs["name"]
        )
        (instance_id,) = aws.aws.instances(group)
        aws.aws.name_host(instance_id, host.name)
        names = [control_node.name, host.name]
        kubernetes = stack.enter_context(cluster.cluster(folder / "kubernetes", names))

        with_roles = [it.inputs["serviceAccount"] for it in declared.all("PodIdentityAssociation")]
        project = Project(
            folder / "project",
            "dev",
            kubernetes_provider=provider,
            endpoint=kubernetes.url,
            ca=kubernetes.ca_data,
            image_digest=digests["fireyard"],
            outputs=aws.outputs,
            secrets_manager=aws.aws.moto_url,
            pod_environment=dict.fromkeys(with_roles, aws.pod_environment),
        )
        project.edit_settings(
            lambda config: config.update({f"fireyard:{key}": it for key, it in settings.items()})
        )
        user_data = declared.one("LaunchTemplate", "fireyard-main-host").inputs["userData"]
        yield Stage(kubernetes, internet, aws, project, control_node, host, instance_id, user_data)
