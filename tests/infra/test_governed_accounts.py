"""What a company's security review and its account's rules ask of the AWS stack."""

import httpx
import pytest

from harness.stacks import BOUNDARY, KEY, VARIANTS, declare, env_of, shape
from infra.aws import database_cas
from infra.config.reader import ConfigError

EXISTING_VPC = VARIANTS["governed"]["network"]


def test_every_role_has_the_boundary_and_everything_has_the_customers_keys():
    stack = shape("governed")
    disks = [
        disk["ebs"]
        for it in stack.all("LaunchTemplate")
        for disk in it.inputs["blockDeviceMappings"]
    ]

    assert {(it.inputs["permissionsBoundary"], it.inputs["path"]) for it in stack.all("Role")} == {
        (BOUNDARY, "/platform/")
    }
    assert stack.all("Key") == []
    assert stack.one("Cluster").inputs["encryptionConfig"]["provider"]["keyArn"] == f"{KEY}0"
    assert env_of(stack, "control")["FIREYARD_MASTER_KEY_ARN"] == f"{KEY}0"
    assert {disk["kmsKeyId"] for disk in disks} == {f"{KEY}1"}
    assert {it.inputs["kmsKeyId"] for it in stack.all("LogGroup")} == {f"{KEY}2"}


def test_the_default_tags_reach_every_instance_and_volume():
    stack, wanted = shape("prod"), {"cost-centre": "agents", "fireyard-stack": "prod"}.items()

    for template in stack.all("LaunchTemplate"):
        tags = {it["resourceType"]: it["tags"] for it in template.inputs["tagSpecifications"]}
        assert wanted <= tags["instance"].items() & tags["volume"].items()
    assert wanted <= {(it["key"], it["value"]) for it in stack.one("Group").inputs["tags"]}
    assert wanted <= stack.one("InfrastructureConfiguration").inputs["resourceTags"].items()


def test_an_existing_database_and_bucket_are_used_and_not_changed():
    stack = shape("governed")
    control, migrate = (env_of(stack, name) for name in ("control", "migrate"))
    policy = stack.one("RolePolicy", "control-permissions").inputs["policy"]

    assert not [it for it in stack.resources if "aws:rds" in it.type or "objects" in it.name]
    address = "db.example.com:6432/agents?sslmode=verify-full"
    assert control["FIREYARD_DATABASE_URL"] == f"postgresql://agents_control@{address}"
    assert migrate["FIREYARD_DATABASE_URL"] == f"postgresql://owner@{address}"
    assert control["FIREYARD_OBJECT_STORE"] == "s3://company-sandboxes"
    assert f"{KEY}3" in policy
    rule = stack.one("SecurityGroupIngressRule", "database-from-control").inputs
    assert (rule["securityGroupId"], rule["fromPort"]) == ("sg-0123456789abcdef0", 6432)


def test_control_cannot_read_the_masters_password_and_nothing_uses_plain_http():
    stack = shape("prod")
    master = stack.one("Instance").outputs["masterUserSecrets"][0]["secretArn"]
    readers = [it.name for it in stack.all("RolePolicy") if master in it.inputs["policy"]]
    urls = [env_of(stack, name)["FIREYARD_CONTROL_URL"] for name in ("worker-main", "gateway-main")]
    ingress = stack.one("NetworkPolicy", "allow-control").inputs["spec"]["ingress"]

    assert readers == ["migrate-permissions"]
    assert all(
        url.startswith("https://") for url in [*urls, env_of(stack, "smoke")["FIREYARD_URL"]]
    )
    assert 7720 not in {port["port"] for rule in ingress for port in rule["ports"]}


def test_the_bucket_keeps_old_versions_for_a_while_and_no_role_can_delete_them():
    stack = shape("dev")
    rules = stack.one("BucketLifecycleConfiguration").inputs["rules"]

    assert stack.one("BucketVersioning").inputs["versioningConfiguration"] == {"status": "Enabled"}
    assert {"noncurrentDays": 7} in [rule.get("noncurrentVersionExpiration") for rule in rules]
    assert not any("DeleteObjectVersion" in it.inputs["policy"] for it in stack.all("RolePolicy"))


def test_in_a_companys_vpc_sandboxes_are_kept_from_its_gateway_endpoints():
    def is_closed(name):
        return "52.216.0.0/15" in env_of(shape(name), "gateway-main")["FIREYARD_EGRESS_CLOSED"]

    assert (is_closed("governed"), is_closed("dev")) == (True, False)


def test_a_private_cluster_has_its_own_version_and_admits_the_vpc():
    stack = shape("governed")
    cluster = stack.one("Cluster").inputs

    assert (cluster["version"], cluster["vpcConfig"]["endpointPublicAccess"]) == ("1.37", False)
    assert stack.one("SecurityGroupIngressRule", "kubernetes-api-from-10.9.0.0/16")
    assert stack.one("NodeGroup").inputs["releaseVersion"] == "1.37.1-20261201"
    assert stack.one("Addon", "kube-proxy").inputs["addonVersion"].startswith("v1.37.")


def test_without_managed_monitoring_a_dead_control_plane_still_pages():
    stack = shape("governed")
    alarm = stack.one("MetricAlarm").inputs

    assert not [it for it in stack.resources if "aws:amp" in it.type or "grafana" in it.name]
    assert alarm["dimensions"]["TargetGroup"] == stack.one("TargetGroup").outputs["arnSuffix"]
    assert alarm["alarmActions"] == [stack.one("TopicSubscription").inputs["topic"]]


def test_a_group_with_several_types_buys_spot_through_its_policy():
    stack = shape("governed")
    group = stack.one("Group").inputs
    policy = group["mixedInstancesPolicy"]

    assert [it["instanceType"] for it in policy["launchTemplate"]["overrides"]] == [
        "m6id.metal",
        "m6idn.metal",
    ]
    assert policy["instancesDistribution"]["onDemandPercentageAboveBaseCapacity"] == 0
    assert "launchTemplate" not in group
    assert "instanceMarketOptions" not in stack.one("LaunchTemplate", "fireyard-main-host").inputs


def test_bakes_use_the_proxy_and_the_parent_ami_and_leave_no_proxy_in_the_image():
    stack = shape("governed")
    dockerfile = stack.one("ContainerRecipe").inputs["dockerfileTemplateData"]

    assert stack.one("ImageRecipe").inputs["parentImage"] == "ami-0aaaaaaaaaaaaaaaa"
    assert stack.one("SecurityGroupEgressRule", "builder-to-3128")
    for component in stack.all("Component"):
        assert "export https_proxy=http://proxy.example.com:3128" in component.inputs["data"]
    assert [line.split()[0] for line in dockerfile.splitlines() if "3128" in line] == ["ARG"] * 2


def test_old_images_expire_unless_another_account_may_run_them():
    recorded = {it.inputs["name"] for it in shape("pinned").all("Parameter")}

    assert recorded == {f"/fireyard/releases/staging/{kind}" for kind in ("host-ami", "image")}
    assert (len(shape("dev").all("CronJob")), shape("public").all("CronJob")) == (1, [])


def test_an_account_that_would_fail_half_way_is_refused_first():
    settings = {
        "network": EXISTING_VPC,
        "api": {"domain": "api.example.com", "hostedZoneId": "ZPRIVATE", "internal": True},
        "bucket": {"existing": {"name": "abroad"}},
        "hostGroups": {"main": {"otherInstanceTypes": ["c6id.metal"]}},
    }

    declared = declare("dev", settings, vpc_is_broken=True, ebs_key=f"{KEY}9")

    assert declared.resources == []
    for expected in (
        f"fireyard:keys.ebsArn: the account encrypts disks with its own key, {KEY}9",
        "fireyard:bucket.existing.name: abroad is in eu-west-1",
        "fireyard:hostGroups.main.otherInstanceTypes: each type must have the memory of",
        "fireyard:api.hostedZoneId: the zone is private",
        "Turn on its enableDnsSupport",
        "subnet-a is in use1-az3",
        "subnet-a has 5 free addresses",
        "subnet-b has no route to 0.0.0.0/0",
    ):
        assert expected in declared.error


def test_a_new_vpc_needs_elastic_ips_and_cannot_start_private():
    error = declare("dev", {"cluster": {"private": True}}, elastic_ips=5).error

    assert "--quota-code L-0263D0A3 --desired-value 6" in error
    assert "fireyard:cluster.private: this machine cannot reach" in error


def test_an_unreachable_trust_store_names_the_setting_to_use(monkeypatch):
    def unreachable(url, **_):
        raise httpx.ConnectError("no route")

    monkeypatch.setattr(httpx, "get", unreachable)

    with pytest.raises(ConfigError, match=r"database.caCertificates: .*/eu-west-1-bundle.pem"):
        database_cas.download_rds_cas("eu-west-1")
