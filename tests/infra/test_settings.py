"""A mistake stops the stack before anything is made, and the error says how to fix it."""

import json
import re
from typing import get_args

import pytest

from harness.platform import REPOSITORY
from harness.stacks import COMPANY_CA, as_pulumi_passes, declare
from infra.aws.sign_in import check_sign_in
from infra.config.aws import AwsConfig
from infra.config.examples import example_documents, find_example
from infra.config.kubernetes import KubernetesConfig
from infra.config.reader import ConfigError, read_config
from infra.config.section import Section
from stand_in.account import ACCOUNT, DEPLOYER
from stand_in.engine import write_aws_cli
from stand_in.settings import IMAGE

CI = f"arn:aws:iam::{ACCOUNT}:role/ci"
CI_WITH_PATH = f"arn:aws:iam::{ACCOUNT}:role/automation/ci"
TRIAL = {"target": "kubernetes", "image": IMAGE, "trial": {"image": IMAGE}}
SCHEDULE = {"start": "08:00", "end": "18:00", "minSize": 1}
TOO_MANY_SCHEDULES = {f"p{n}": {"schedules": [SCHEDULE] * 32} for n in range(100)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hostGroup": {}}, "fireyard:hostGroup: no such setting here. Did you mean hostGroups?"),
        ({"hostGroups": {"a": {"max_size": 3}}}, "hostGroups.a.max_size: no such .* maxSize"),
        ({"hostGroups": {"a": {"minSize": 3}}}, r"hostGroups.a: minSize \(3\) is above maxSize"),
        ({"hostGroups": {"Big Ones": {}}}, "hostGroups.Big Ones: String should match"),
        (
            {"hostGroups": {"a": {"minSize": 0, "maxSize": 0}}},
            "hostGroups: give one group a maxSize",
        ),
        ({"hostGroups": {"a": {"surge": 0}}}, "hostGroups.a.surge: .* or equal to 1"),
        ({"hostGroups": {"a": {"capacityReservation": "r-1"}}}, "Reservation: give a reservation"),
        ({"hostGroups": {"a": {"capacityReservation": "cr-1", "spot": True}}}, "a: Spot hosts"),
        ({"memoryOvercommit": 0.5}, "memoryOvercommit: .* or equal to 1"),
        ({"memoryOvercommit": 4.5}, "memoryOvercommit: .* or equal to 4"),
        ({"memoryOvercommit": "NaN"}, "memoryOvercommit: "),
        ({"tuning": {"memoryOvercommit": 2}}, "set fireyard:memoryOvercommit instead"),
        ({"tuning": {"hostBootSeconds": 60}}, "set fireyard:autoscaling.hostBootSeconds instead"),
        ({"autoscaling": {"hostBootSecond": 60}}, "Did you mean hostBootSeconds?"),
        ({"autoscaling": {"hostBootSeconds": -1}}, "autoscaling.hostBootSeconds: .* greater"),
        ({"pools": {"a": {"min_size": 1}}}, "pools.a.min_size: no such .* minSize"),
        ({"pools": {"Big Ones": {}}}, "pools.Big Ones: String should match"),
        ({"pools": {f"p{n}": {} for n in range(101)}}, "pools: .* at most 100"),
        ({"pools": {"a": {"minSize": 3, "maxSize": 2}}}, "pools.a: a minimum of 3 is above"),
        ({"pools": {"a": {"checkpoint": "c", "vcpus": 2}}}, "pools.a: a checkpoint keeps"),
        (
            {"pools": {"a": {"schedules": [{"start": "08:00", "timeZone": "Paris"}]}}},
            "(?s)pools.a.schedules.0.end: Field required.*schedules.0.timeZone: no such time zone",
        ),
        ({"pools": TOO_MANY_SCHEDULES}, "pools: the pools take .* bytes"),
        ({"templates": {"a": {}}}, "templates.a: give exactly one of image"),
        ({"templates": {"a": {"dockerfile": "no/such"}}}, "a.dockerfile: Path does not point"),
        ({"templates": {"a": {"image": "x", "login": "me"}}}, "login and password go together"),
        ({"privateRegistries": ["https://a.example"]}, "privateRegistries.0: "),
        ({"production": "perhaps"}, "production: Input should be a valid boolean.*'perhaps'"),
        ({"network": {"cidr": "10.0.0.0/24"}}, "network: cidr must be a /16 to /20"),
        ({"network": {"cidr": "172.20.0.0/16"}}, "does not overlap 172.20.0.0/16"),
        ({"api": {"domain": "a.example.com"}}, "api: domain goes with hostedZoneId"),
        ({"api": {"domain": "https://a.example.com", "hostedZoneId": "Z1"}}, "api.domain: "),
        ({"release": {"image": "fireyard:latest"}}, "release.image: .*sha256"),
        ({"release": {"shareWithAccounts": [123456789012]}}, "put it in quotes"),
        ({"tuning": {"bootSecond": 5}}, "tuning.bootSecond: .* Did you mean bootSeconds?"),
        ({"tuning": {"bootSeconds": -1}}, "tuning.bootSeconds: Input should be greater than 0"),
        (
            {"tuning": {"objectRetentionSeconds": 3600}},
            "objectRetentionSeconds: it must be at least",
        ),
        ({"egress": {"openCidrs": ["169.254.0.0/16"]}}, "egress.openCidrs.0: .* is not within"),
        ({"egress": {"closed": ["https://a.example"]}}, "egress.closed.0: this is a URL"),
        ({"egress": {"caCertificates": "ca.pem"}}, "egress.caCertificates: .* in PEM"),
        ({"ports": {"domain": "example.com"}}, "ports: domain needs a hostedZoneId"),
        (
            {
                "ports": {"domain": "example.com", "hostedZoneId": "Z1"},
                "api": {"domain": "api.example.com", "hostedZoneId": "Z1"},
            },
            "ports.domain: .* a domain of their own",
        ),
        ({"monitoring": {"pageTo": ["http://a.example/key"]}}, r"pageTo.0: .* email address\n"),
        ({"monitoring": {"ticketTo": ["a@example.com"] * 11}}, "ticketTo: .* at most 10"),
        ({"monitoring": {"logDays": 10}}, "logDays: give one of 1, 3, 5, 7, 14"),
        ({"monitoring": {"metricsDays": 0}}, "metricsDays: .* or equal to 1"),
        ({"monitoring": {"otlpEndpoint": "collector:4318"}}, "otlpEndpoint: give a URL"),
        ({"monitoring": {"otlpEndpoint": "http://a:99999"}}, "otlpEndpoint: give a URL"),
        ({"monitoring": {"otlpEndpoint": "https://me:key@a"}}, "no login or query\n"),
        ({"production": True}, "(?s)allowedCidrs: production may not.*adminArns: .*pageTo: "),
        ({"production": True, "cluster": {"allowedCidrs": ["0.0.0.0/1"]}}, "cluster.allowedCidrs"),
        ({"cluster": {"version": "1.37"}}, "nodeRelease: 1.36.* is not for Kubernetes 1.37"),
        ({"cluster": {"version": 1.4}}, "cluster.version: .*put it in quotes"),
        ({"hostGroups": {"a": {"dataVolumeIops": 3000}}}, "a: gp3 needs dataVolumeIops"),
        ({"keys": {"ebsArn": "alias/disks"}}, "keys.ebsArn: give a KMS key's ARN"),
        ({"bakes": {"debianSources": ["deb http://a b c'; rm -r /"]}}, "a line of sources.list"),
        ({"target": "gcp"}, "target: give aws or kubernetes"),
        ({"target": "kubernetes"}, "(?s)fireyard:image: run `scripts/images.*trial.image: "),
        (TRIAL | {"production": True}, "production: no such setting here. See .*kubernetes.md"),
        (TRIAL | {"database": {"host": "db", "password": "a"}}, "masterKey: your database outl"),
        (TRIAL | {"database": "postgresql://me:s3cret@db"}, "database: Input should be a valid d"),
        (TRIAL | {"masterKey": "s3cret"}, "masterKey: give the output of `openssl"),
        (TRIAL | {"egress": {"openCidrs": ["10.0.0.0/8"]}}, "clusterCidrs: egress.openCidrs could"),
        (TRIAL | {"hostGroups": {"a": {"dataDevice": "sdb"}}}, "a.dataDevice: give a path in /dev"),
        ({"fireyrd:production": True}, "Did you mean fireyard:production?"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        read_config(as_pulumi_passes(settings))

    assert re.search("For example, |no such setting|Did you mean| instead", str(refusal.value))
    assert "s3cret" not in str(refusal.value)


def test_an_error_shows_an_example_of_the_wrong_setting():
    with pytest.raises(ConfigError) as refusal:
        read_config(as_pulumi_passes({"hostGroups": {"big": {"dataVolumeGib": "1TB"}}}))

    assert str(refusal.value).endswith("For example, hostGroups.main.dataVolumeGib: 1000")


@pytest.mark.parametrize("document", example_documents())
def test_the_examples_are_valid(document):
    text = json.dumps(document)
    text = re.sub('"-----BEGIN[^"]*"', lambda _: json.dumps(COMPANY_CA), text)

    assert read_config(as_pulumi_passes(json.loads(text))).target == document.get("target", "aws")


def settings_of(annotation, path=()):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for field in annotation.model_fields.values():
            yield (*path, field.alias)
            yield from settings_of(field.annotation, (*path, field.alias))
    is_named = path[-1:] in (("hostGroups",), ("pools",), ("templates",))
    for argument in get_args(annotation):
        is_entry = is_named and isinstance(argument, type)
        yield from settings_of(argument, (*path, "NAME") if is_entry else path)


@pytest.mark.parametrize("config", [AwsConfig, KubernetesConfig])
def test_every_setting_has_an_example(config):
    paths = list(settings_of(config))

    assert ("pools", "NAME", "minSize") in paths
    assert [path for path in paths if not find_example(config().target, path)] == []


def test_values_as_pulumi_config_set_writes_them_read_the_same():
    typed = {
        "api": {"internal": True},
        "hostGroups": {"a": {"maxSize": 4}},
        "tuning": {"maxSandboxes": 5},
    }
    text = {
        "api": {"internal": "True"},
        "hostGroups": {"a": {"maxSize": "4"}},
        "tuning": {"maxSandboxes": "5"},
    }

    typed |= {"pools": {"a": {"schedules": [SCHEDULE]}}, "autoscaling": {"hostBootSeconds": 60}}
    text["pools"] = {"a": {"schedules": [SCHEDULE | {"minSize": "1"}]}}
    text["autoscaling"] = {"hostBootSeconds": "60"}

    assert read_config(as_pulumi_passes(text)) == read_config(as_pulumi_passes(typed))


def test_machines_that_cannot_be_hosts_are_all_named_and_nothing_is_made():
    types = {"a": "m6i.2xlarge", "b": "m7g.metal", "c": "m6id.metl", "d": "c8id.large"}
    groups = {name: {"instanceType": kind} for name, kind in types.items()}
    admins = {"adminArns": ["arn:aws:iam::123456789012:role/other"]}

    settings = {"hostGroups": groups, "cluster": admins, "egress": {"openCidrs": ["10.64.1.0/24"]}}
    settings["network"] = {"avoidZones": ["us-east-1b", "us-east-1c", "use1-az1"]}

    hosts = {"i-1": "fireyard-dev-a", "i-2": "fireyard-dev-a-old"}

    declared = declare("dev", settings, hosts=hosts, cli_principal=CI)

    assert declared.resources == []
    for expected in (
        "fireyard:hostGroups.a.instanceType: m6i.2xlarge has no KVM. Choose a metal type",
        "fireyard:hostGroups.b.instanceType: m7g.metal is not x86-64",
        "fireyard:hostGroups.c.instanceType: m6id.metl is misspelt",
        "fireyard:hostGroups.d.instanceType: c8id.large has too little memory",
        "fireyard:egress.openCidrs: 10.64.1.0/24 is within the platform's own 10.64.0.0/16",
        "fireyard:network.avoidZones: use1-az1 is not one of the stack's us-east-1a, us-east-1b",
        "fireyard:network.avoidZones: no other zone offers m7g.metal",
        "fireyard:cluster.adminArns: add arn:aws:iam::123456789012:role/deployer",
        f"The AWS CLI would sign in to the cluster as {CI}",
        "fireyard:hostGroups: a removed group still has the hosts i-2, whose",
    ):
        assert expected in declared.error


def test_template_paths_start_beside_pulumi_yaml(monkeypatch):
    monkeypatch.chdir(REPOSITORY / "infra")
    app = {"dockerfile": "hostimage/container/Dockerfile", "context": "."}

    found = read_config(as_pulumi_passes({"templates": {"app": app}})).templates["app"]

    assert (found.dockerfile, found.context) == (REPOSITORY / app["dockerfile"], REPOSITORY)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"aws:assumeRoles": [{"roleArn": DEPLOYER}]}, None),
        ({"aws:assumeRoles": [{"roleArn": CI}]}, "cannot sign in.*AccessDenied"),
        ({"aws:assumeRoles": [{"roleArn": DEPLOYER, "externalId": "x"}]}, "role/ci.*aws:profile"),
        ({"aws:assumeRoles": [{"roleArn": CI}, {"roleArn": DEPLOYER}]}, "role/ci.*aws:profile"),
        ({"aws:assumeRoleWithWebIdentity": {"roleArn": DEPLOYER}}, "role/ci.*aws:profile"),
        ({"aws:accessKey": "key", "aws:secretKey": "secret"}, "role/ci.*aws:profile"),
        ({"aws:accessKey": "key", "cluster": {"adminArns": [DEPLOYER, CI_WITH_PATH]}}, None),
    ],
)
def test_the_aws_cli_must_be_able_to_sign_in_as_an_administrator(
    settings, message, tmp_path, monkeypatch
):
    write_aws_cli(tmp_path, principal=CI)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PULUMI_CONFIG", json.dumps(as_pulumi_passes(settings)))
    admins = settings.get("cluster", {}).get("adminArns", [DEPLOYER])

    mistakes = "".join(check_sign_in("fireyard-dev", "us-east-1", admins))

    assert re.search(message or "^$", mistakes)


@pytest.mark.slow
def test_too_small_a_quota_gives_the_command_that_raises_it():
    # Seven metal hosts, nine control nodes at the peak of an update, and two builders.
    needed = 7 * 128 + 9 * 2 + 2 * 2

    declared = declare("prod", vcpu_quota=needed - 1)

    assert declared.resources == []
    assert f"--quota-code L-1216C47A --desired-value {needed}" in declared.error
    assert declare("prod", vcpu_quota=needed).error is None


def test_spot_hosts_and_their_surge_count_against_the_spot_quota():
    groups = {"main": {"maxSize": 1}, "cheap": {"spot": True, "maxSize": 2, "surge": 3}}

    error = declare("dev", {"hostGroups": groups}, vcpu_quota=4 * 128).error

    assert f"--quota-code L-34B43A08 --desired-value {5 * 128}" in error
    assert "L-1216C47A" not in error


@pytest.mark.parametrize(
    ("config", "pages"),
    [(AwsConfig, ["stack-settings"]), (KubernetesConfig, ["stack-settings", "kubernetes"])],
)
def test_every_setting_is_in_the_manual(config, pages):
    manual = "".join((REPOSITORY / f"docs/reference/{page}.md").read_text() for page in pages)

    names = {path[-1] for path in settings_of(config)}
    assert [it for it in names if not re.search(rf"^\| `[^|]*\b{it}\b", manual, re.MULTILINE)] == []
