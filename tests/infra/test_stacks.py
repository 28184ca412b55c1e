"""What the stacks promise, read from the resources that they declare."""

import base64
import copy
import email
import json
import ssl
import subprocess
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

import pytest
from pydantic import TypeAdapter
from starlette.datastructures import State

from fireyard.control.cloud.aws_calls import TERMINATION_HOOK
from fireyard.control.http.e2b.app import create_e2b_app
from fireyard.model import limits
from fireyard.model.address_space import AddressSpace
from fireyard.model.destinations import parse_host
from fireyard.model.gateway import DECISIONS_PATH
from fireyard.model.pools import PoolSchedule, PoolSpec, PoolSpecs
from harness.stacks import EVERY_SHAPE, KUBERNETES_SHAPES, PINNED_IMAGE, RESERVATIONS, shape
from infra.config.builds import BakeConfig
from infra.images.recipes import container_recipe, host_recipe
from infra.pins import PINS
from infra.policy.rules import RULES


def node_config(template):
    message = email.message_from_bytes(base64.b64decode(template.inputs["userData"]))
    (part,) = message.get_payload()
    assert part.get_content_type() == "application/node.eks.aws"
    return json.loads(part.get_payload())["spec"]


def env_of(pod):
    return {entry["name"]: entry.get("value") for entry in pod["spec"]["containers"][0]["env"]}


def test_hosts_join_labelled_and_tainted_as_their_workers_expect():
    stack = shape("public")
    for group in ("main", "ebs"):
        spec = node_config(stack.one("LaunchTemplate", f"fireyard-{group}-host"))
        pod = stack.one("DaemonSet", f"worker-{group}").inputs["spec"]["template"]
        ((label, value),) = pod["spec"]["nodeSelector"].items()
        (toleration,) = pod["spec"]["tolerations"]

        assert spec["kubelet"]["flags"] == [
            f"--node-labels={label}={value}",
            f"--register-with-taints={toleration['key']}=true:{toleration['effect']}",
        ]
        assert set(spec["cluster"]) == {"name", "apiServerEndpoint", "certificateAuthority", "cidr"}
        reserved = int(spec["kubelet"]["config"]["systemReserved"]["memory"].removesuffix("Mi"))
        assert 350_000 < int(env_of(pod)["FIREYARD_HOST_MEMORY_MIB"]) < reserved < 524_288


@pytest.mark.parametrize(("name", "host_mib"), [("dev", 32_768), ("prod", 524_288)])
def test_the_gateway_may_hold_its_limit_for_every_sandbox_of_a_full_host(name, host_mib):
    stack = shape(name)
    worker, gateway = (
        stack.one("DaemonSet", f"{program}-main").inputs["spec"]["template"]
        for program in ("worker", "gateway")
    )
    kubelet = node_config(stack.one("LaunchTemplate", "fireyard-main-host"))["kubelet"]["config"]
    reserved = sum(int(kubelet[kind]["memory"][:-2]) for kind in ("systemReserved", "kubeReserved"))
    limit = int(gateway["spec"]["containers"][0]["resources"]["limits"]["memory"][:-2])
    sandboxes = int(env_of(worker)["FIREYARD_HOST_MEMORY_MIB"]) // limits.MIN_MEMORY_MIB

    assert (
        sandboxes * limits.GATEWAY_MEMORY_BYTES // limits.MIB < limit < host_mib * 0.93 - reserved
    )


def test_the_gateway_has_no_role_shares_its_workers_socket_and_shuts_out_the_platform():
    stack = shape("public")
    worker, gateway = (
        stack.one("DaemonSet", f"{program}-main").inputs["spec"]["template"]
        for program in ("worker", "gateway")
    )
    env = env_of(gateway)
    space = AddressSpace(
        [IPv4Network(env["FIREYARD_EGRESS_OPEN"])], env["FIREYARD_EGRESS_CLOSED"].split(",")
    )

    assert "gateway" not in {
        link.inputs["serviceAccount"] for link in stack.all("PodIdentityAssociation")
    }
    for setting in ("FIREYARD_GATEWAY_SOCKET", "FIREYARD_GATEWAY_UID"):
        assert env[setting] == env_of(worker)[setting]
    assert gateway["spec"]["containers"][0]["securityContext"]["runAsUser"] == int(env[setting])
    assert gateway["spec"]["volumes"][0] in worker["spec"]["volumes"]
    ours = [
        stack.one("LoadBalancer").outputs["dnsName"],
        "api.example.com",
        "80-a.ports.example.net",
    ]
    ours += ["admin.example.com", "10.64.3.4", "172.20.0.1"]
    assert all(space.find_bar(parse_host(host)) for host in ours)
    assert not any(space.find_bar(parse_host(host)) for host in ("10.1.2.3", "example.com"))

    blocks = [
        to["ipBlock"]
        for to in stack.one("NetworkPolicy", "allow-gateway").inputs["spec"]["egress"][-1]["to"]
    ]
    for address in map(
        IPv4Address,
        ("10.1.2.3", "10.64.3.4", "172.20.0.1", "192.168.0.1", "169.254.0.1", "192.0.2.1"),
    ):
        is_let_out = any(
            address in IPv4Network(block["cidr"])
            and not any(address in IPv4Network(part) for part in block.get("except", []))
            for block in blocks
        )
        assert is_let_out == (space.find_bar(address) is None)


def test_each_kind_of_machine_gets_what_it_needs():
    nested = shape("dev").one("LaunchTemplate", "fireyard-main-host").inputs
    metal, without_disks = (
        shape("public").one("LaunchTemplate", f"fireyard-{group}-host").inputs
        for group in ("main", "ebs")
    )

    assert nested["cpuOptions"] == {"nestedVirtualization": "enabled"}
    assert "cpuOptions" not in metal
    assert [len(template["blockDeviceMappings"]) for template in (metal, without_disks)] == [1, 2]
    assert without_disks["blockDeviceMappings"][1]["ebs"]["throughput"] == 1000
    # The stand-in offers metal in two of the three zones.
    assert len(shape("prod").one("Group").inputs["vpcZoneIdentifiers"]) == 2


def control_env(name):
    return env_of(shape(name).one("Deployment", "control").inputs["spec"]["template"])


def test_control_is_told_each_group_in_order_of_preference_and_may_surge_above_its_maximum():
    stack = shape("public")

    told = json.loads(control_env("public")["FIREYARD_HOST_GROUPS"])

    assert [group["name"] for group in told] == ["main", "ebs"]
    for group, sizes in zip(told, ((1, 2, 5), (0, 2, 3)), strict=True):
        made = stack.one("Group", f"fireyard-{group['name']}").outputs
        assert (group["scaling_group"], group["min_size"]) == (made["name"], made["minSize"])
        assert (group["min_size"], group["max_size"], made["maxSize"]) == sizes
        assert stack.one("LifecycleHook", group["name"]).inputs["name"] == TERMINATION_HOOK


@pytest.mark.parametrize(("name", "overcommit"), [("prod", 1), ("public", 1.5), ("pinned", 1)])
def test_control_expects_of_a_new_host_the_memory_that_its_worker_is_given(name, overcommit):
    worker = env_of(shape(name).one("DaemonSet", "worker-main").inputs["spec"]["template"])
    group = json.loads(control_env(name)["FIREYARD_HOST_GROUPS"])[0]

    assert float(worker["FIREYARD_MEMORY_OVERCOMMIT"]) == overcommit
    assert group["host_mib"] == int(int(worker["FIREYARD_HOST_MEMORY_MIB"]) * overcommit)


def test_pools_and_the_scaling_policy_reach_control_only_when_they_are_set():
    env = control_env("public")
    office_hours = PoolSchedule(start="08:00", end="18:00", time_zone="Europe/Paris", min_size=50)

    assert TypeAdapter(PoolSpecs).validate_json(env["FIREYARD_POOLS"]) == {
        "default": PoolSpec(min_size=5),
        "large": PoolSpec(memory_mib=4096, schedules=[office_hours]),
    }
    assert float(env["FIREYARD_HOST_BOOT_SECONDS"]) == 600
    assert env["FIREYARD_RETIREMENTS_PER_HOUR"] == "0"
    assert control_env("pinned")["FIREYARD_POOLS"] == "{}"
    assert not {"FIREYARD_POOLS", "FIREYARD_HOST_BOOT_SECONDS"} & set(control_env("prod"))


def test_only_a_group_that_asks_gets_spot_or_a_reservation():
    def bought(name, group):
        template = shape(name).one("LaunchTemplate", f"fireyard-{group}-host").inputs
        scaling = shape(name).one("Group", f"fireyard-{group}").inputs
        target = scaling["capacityReservationSpecification"].get("capacityReservationTarget")
        return template.get("instanceMarketOptions"), target

    assert bought("prod", "main") == (None, None)
    assert bought("public", "ebs") == ({"marketType": "spot"}, None)
    assert bought("public", "main") == (None, {"capacityReservationIds": ["cr-0123456789abcdef0"]})
    assert bought("pinned", "main")[1] == {"capacityReservationResourceGroupArns": [RESERVATIONS]}


def test_production_is_redundant_and_the_others_are_cheap():
    for name, is_production, gateways in (("prod", True, 3), ("dev", False, 1)):
        database = shape(name).one("Instance").inputs

        assert database["multiAz"] == database["deletionProtection"] == is_production
        assert len(shape(name).all("NatGateway")) == gateways
        assert shape(name).one("Bucket", "fireyard-objects").inputs["forceDestroy"] != is_production


def test_a_pinned_release_bakes_nothing_and_an_existing_vpc_is_left_alone():
    stack = shape("pinned")

    assert not [
        r for r in stack.resources if "imagebuilder" in r.type or r.kind in ("Vpc", "Subnet")
    ]
    assert (
        stack.one("LaunchTemplate", "fireyard-main-host").inputs["imageId"]
        == "ami-0123456789abcdef0"
    )
    images = {pod["spec"]["containers"][0]["image"] for _, pod in stack.pods()}
    assert images == {PINNED_IMAGE, PINS.monitoring.fluent_bit, PINS.monitoring.grafana}
    assert stack.all("Repository"), "earlier releases are still in it"


def test_the_api_is_public_only_with_a_domain():
    sides = {name: shape(name).one("LoadBalancer").inputs["internal"] for name in EVERY_SHAPE}

    assert [name for name, is_internal in sides.items() if not is_internal] == ["public"]
    assert shape("public").one("Record", "api").inputs["name"] == "api.example.com"


def test_the_load_balancer_passes_the_api_the_console_and_e2bs_routes_and_nothing_internal():
    rules = [rule.inputs for rule in shape("public").all("ListenerRule")]
    conditions = [condition for rule in rules for condition in rule["conditions"]]
    patterns = [value for it in conditions for value in it.get("pathPattern", {}).get("values", [])]
    routes = [*create_e2b_app(State()).openapi()["paths"]]

    def is_published(path):
        return any(fnmatchcase(path, pattern) for pattern in patterns)

    assert "/process.Process/Start" in routes
    routes += ["/v1/sandboxes", "/console", "/console/", "/console/hosts"]
    assert [*filter(is_published, [*routes, "/metrics", DECISIONS_PATH])] == routes
    assert len({rule["priority"] for rule in rules}) == len(rules)


def test_ec2_refuses_to_terminate_a_host_unless_it_is_spot():
    on_demand, spot = (
        shape("public").one("LaunchTemplate", f"fireyard-{group}-host").inputs
        for group in ("main", "ebs")
    )

    assert on_demand["disableApiTermination"]
    assert "disableApiTermination" not in spot


def test_a_client_that_trusts_the_exported_ca_accepts_the_load_balancer(tmp_path):
    issued = shape("dev").one("Certificate").inputs
    (tmp_path / "server.pem").write_text(issued["certificateBody"] + issued["privateKey"])
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(tmp_path / "server.pem")
    client = ssl.create_default_context(cadata=issued["certificateChain"])
    client.verify_flags |= ssl.VERIFY_X509_STRICT

    def shake_hands(name):
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = [client.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, True)]
        for end in ends:
            with pytest.raises(ssl.SSLWantReadError):
                end.do_handshake()
        ends[0].do_handshake()

    shake_hands(shape("dev").one("LoadBalancer").outputs["dnsName"])
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands("example.com")


def test_recipes_fit_image_builders_limits_and_hold_only_their_own_inputs():
    host, container = host_recipe("ami-1", BakeConfig()), container_recipe(BakeConfig())

    for component in shape("dev").all("Component"):
        assert len(component.inputs["data"]) <= 16_000
        assert "{{" not in component.inputs["data"], "Image Builder would substitute it"
    assert len(container.dockerfile) <= 16_000
    assert all(name.startswith("hostimage/ami/") for name in host.files)
    assert not any("__pycache__" in name for name in (*host.files, *container.files))
    assert (
        host.hash
        == host_recipe("ami-1", BakeConfig()).hash
        != host_recipe("ami-2", BakeConfig()).hash
    )


@pytest.mark.parametrize("is_tampered", [False, True])
def test_a_component_runs_its_script_only_from_the_archive_that_was_hashed(tmp_path, is_tampered):
    recipe = host_recipe("ami-1", BakeConfig())
    recipe.files[recipe.script] = f"cp -r . {tmp_path}/unpacked".encode()
    download, build = json.loads(recipe.component("s3://b/k", "1"))["phases"][0]["steps"]
    destination = download["inputs"][0]["destination"].replace("/var/tmp", str(tmp_path))
    script = "\n".join(build["inputs"]["commands"]).replace("/var/tmp", str(tmp_path))
    Path(destination).write_bytes(recipe.archive + b"\0" * is_tampered)

    done = subprocess.run(["bash", "-c", script], capture_output=True)

    assert (
        (done.returncode != 0)
        == is_tampered
        != (tmp_path / "unpacked/hostimage/ami/pins.env").exists()
    )


@pytest.mark.parametrize("name", [*EVERY_SHAPE, *KUBERNETES_SHAPES])
def test_no_stack_breaks_a_rule_of_the_policy_pack(name):
    broken = [
        (rule.name, resource.name)
        for rule in RULES
        for resource in shape(name).resources
        if rule.is_broken_by(resource.type, resource.inputs)
    ]

    assert broken == []


WEAKENINGS = {
    "metadata-is-out-of-reach-of-pods": (
        "LaunchTemplate",
        "metadataOptions.httpPutResponseHopLimit",
        2,
    ),
    "disks-are-encrypted": ("LaunchTemplate", "blockDeviceMappings.0.ebs.encrypted", "false"),
    "auto-scaling-ends-no-host": ("Group", "desiredCapacity", 2),
    "listeners-speak-tls": ("Listener", "protocol", "HTTP"),
    "targets-speak-tls": ("TargetGroup", "protocol", "HTTP"),
    "only-https-is-open-to-the-world": (
        "SecurityGroupIngressRule",
        "",
        {"cidrIpv4": "0.0.0.0/0", "fromPort": 22},
    ),
    "database-is-private": ("Instance", "publiclyAccessible", True),
    "buckets-are-never-public": ("BucketPublicAccessBlock", "blockPublicPolicy", False),
    "logs-expire": ("LogGroup", "retentionInDays", 0),
    "keys-rotate": ("Key", "enableKeyRotation", False),
    "cluster-is-locked-down": ("Cluster", "encryptionConfig", {}),
    "permissions-are-named": (
        "RolePolicy",
        "policy",
        json.dumps({"Statement": [{"Effect": "Allow", "Action": "s3:*", "Resource": "a"}]}),
    ),
    "images-are-pinned": ("Job", "spec.template.spec.containers.0.image", "fireyard:latest"),
    "only-workers-are-privileged": (
        "Deployment",
        "spec.template.spec.containers.0.securityContext.privileged",
        True,
    ),
}


def test_only_listing_may_be_allowed_on_every_resource():
    (rule,) = [rule for rule in RULES if rule.name == "permissions-are-named"]

    def holds(*actions):
        statement = {"Effect": "Allow", "Action": actions, "Resource": "*"}
        return rule.holds({"policy": json.dumps({"Statement": [statement]})})

    assert holds("ec2:DescribeInstances")
    assert not holds("ec2:DescribeInstances", "autoscaling:SetDesiredCapacity")


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
def test_each_rule_catches_its_weakening(rule):
    kind, path, value = WEAKENINGS[rule.name]
    resource = shape("prod").all(kind)[0]
    holder = {"inputs": copy.deepcopy(resource.inputs)}
    *parents, last = f"inputs.{path}".strip(".").split(".")
    place = holder
    for key in parents:
        place = place[int(key) if key.isdecimal() else key]
    place[last] = value

    assert rule.is_broken_by(resource.type, holder["inputs"])
