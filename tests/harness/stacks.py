"""What each stack declares."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml

from fireyard.serving.certificates import Issuer, new_private_key
from harness.platform import REPOSITORY
from stand_in.account import ACCOUNT, DEPLOYER
from stand_in.cluster import kubectl_script
from stand_in.engine import write_aws_cli, write_program
from stand_in.settings import completed

STACKS = ("dev", "staging", "prod")
PINNED_IMAGE = f"{ACCOUNT}.dkr.ecr.us-east-1.amazonaws.com/fireyard-1@sha256:{'a' * 64}"
RESERVATIONS = f"arn:aws:resource-groups:us-east-1:{ACCOUNT}:group/launch"
BOUNDARY = f"arn:aws:iam::{ACCOUNT}:policy/boundary"
KEY = f"arn:aws:kms:us-east-1:{ACCOUNT}:key/1234abcd-12ab-34cd-56ef-1234567890a"
COMPANY_CA = Issuer.new_root("Company", new_private_key()).certificate
# Between them, these take every branch that the three stacks do not.
VARIANTS = {
    "public": {
        "api": {"domain": "API.example.com", "hostedZoneId": "Z123"},
        "release": {"shareWithAccounts": ["210987654321"]},
        "cluster": {"adminArns": [DEPLOYER, f"arn:aws:iam::{ACCOUNT}:role/sre"]},
        "hostGroups": {
            "main": {"priority": 1, "surge": 3, "capacityReservation": "cr-0123456789abcdef0"},
            "ebs": {"instanceType": "m6i.metal", "minSize": 0, "spot": True},
        },
        "memoryOvercommit": 1.5,
        "autoscaling": {"hostBootSeconds": 600, "retirementsPerHour": 0},
        "pools": {
            "default": {"minSize": 5},
            "large": {
                "memoryMib": 4096,
                "schedules": [
                    {"start": "08:00", "end": "18:00", "timeZone": "Europe/Paris", "minSize": 50}
                ],
            },
        },
        "templates": {
            "app": {"dockerfile": "hostimage/container/Dockerfile"},
            "browser": {"recipe": "browser"},
            "private": {"image": "images.example.com:5000/a", "login": "ci", "password": "hunter2"},
        },
        "privateRegistries": ["images.example.com:5000"],
        "ports": {"domain": "ports.example.net", "hostedZoneId": "Z456"},
        "egress": {
            "openCidrs": ["10.0.0.0/8"],
            "closed": ["admin.example.com"],
            "caCertificates": COMPANY_CA,
        },
        "tuning": {"guestSilenceSeconds": 90, "reattachSeconds": 2.5, "egressConnections": 64},
    },
    "pinned": {
        "network": {"existing": {"vpcId": "vpc-1", "privateSubnetIds": ["subnet-a", "subnet-b"]}},
        "api": {
            "domain": "api.example.com",
            "certificateArn": f"arn:aws:acm:us-east-1:{ACCOUNT}:certificate/1",
            "internal": True,
        },
        "ports": {
            "domain": "ports.example.net",
            "certificateArn": f"arn:aws:acm:us-east-1:{ACCOUNT}:certificate/2",
        },
        "hostGroups": {"main": {"capacityReservation": RESERVATIONS}},
        "pools": {},
        "tuning": {"hostMemoryMib": 100_000},
        "release": {"hostAmi": "ami-0123456789abcdef0", "image": PINNED_IMAGE},
    },
    "governed": {
        "iam": {"permissionsBoundary": BOUNDARY, "rolePath": "/platform/"},
        "keys": {name: f"{KEY}{n}" for n, name in enumerate(("dataArn", "ebsArn", "logsArn"))},
        "network": {"existing": {"vpcId": "vpc-1", "privateSubnetIds": ["subnet-a", "subnet-b"]}},
        "cluster": {"private": True, "version": "1.37", "nodeRelease": "1.37.1-20261201"},
        "hostGroups": {"main": {"otherInstanceTypes": ["m6idn.metal"], "spot": True}},
        "database": {
            "existing": {
                "host": "db.example.com",
                "port": 6432,
                "name": "agents",
                "user": "owner",
                "secretArn": f"arn:aws:secretsmanager:us-east-1:{ACCOUNT}:secret:db-AbCdEf",
                "securityGroupId": "sg-0123456789abcdef0",
            },
            "caCertificates": COMPANY_CA,
        },
        "bucket": {"existing": {"name": "company-sandboxes", "keyArn": f"{KEY}3"}},
        "bakes": {"proxy": "http://proxy.example.com:3128", "parentAmi": "ami-0aaaaaaaaaaaaaaaa"},
        "monitoring": {"managed": False, "pageTo": ["oncall@example.com"]},
    },
}
EVERY_SHAPE = (*STACKS, *VARIANTS)
# The Kubernetes stack, with every branch that its trial does not take.
OWN_SERVERS = {
    "database": {"host": "db.example.com", "password": "db-s3cret", "caCertificates": COMPANY_CA},
    "objectStore": {
        "endpoint": "https://s3.example.com:9443",
        "bucket": "sandboxes",
        "accessKeyId": "key-id",
        "secretAccessKey": "s3-s3cret",
        "caCertificates": COMPANY_CA,
    },
    "masterKey": "12" * 32,
    "registryLogin": {"user": "ci", "password": "registry-s3cret"},
    "hostGroups": {"main": {"dataDevice": "/dev/nvme1n1"}, "spare": {}},
    "api": {"allowedNamespaces": ["ingress"]},
    "ports": {"domain": "ports.example.net"},
    "egress": {"openCidrs": ["10.0.0.0/8"]},
    "clusterCidrs": ["10.244.0.0/16"],
    "templates": {"browser": {"recipe": "browser"}},
}
KUBERNETES_SHAPES = ("kubernetes", "own-servers")


@dataclass(frozen=True)
class Resource:
    type: str
    name: str
    inputs: dict
    outputs: dict

    @property
    def kind(self):
        return self.type.rpartition(":")[2]


@dataclass(frozen=True)
class Declared:
    resources: list[Resource]
    error: str | None

    def all(self, kind):
        return [resource for resource in self.resources if resource.kind == kind]

    def one(self, kind, name=None):
        (found,) = [resource for resource in self.all(kind) if name in (None, resource.name)]
        return found

    def pods(self):
        """Each workload, with its pod's template."""
        kinds = ("Deployment", "DaemonSet", "StatefulSet", "Job", "CronJob")
        return [
            (it, it.inputs["spec"].get("jobTemplate", it.inputs)["spec"]["template"])
            for kind in kinds
            for it in self.all(kind)
        ]


def env_of(stack, name):
    (pod,) = [pod for workload, pod in stack.pods() if workload.name == name]
    return {it["name"]: it.get("value") for it in pod["spec"]["containers"][0]["env"]}


def as_pulumi_passes(settings):
    return {
        key if ":" in key else f"fireyard:{key}": value
        if isinstance(value, str)
        else json.dumps(value)
        for key, value in settings.items()
    }


def declare(stack, overrides=(), **account):
    config = yaml.safe_load((REPOSITORY / f"stacks/Pulumi.{stack}.yaml").read_text())["config"]
    request = {
        "stack": stack,
        "config": as_pulumi_passes(completed(stack, config)) | as_pulumi_passes(dict(overrides)),
    }
    with tempfile.TemporaryDirectory() as programs:
        write_aws_cli(Path(programs), account.get("cli_principal", DEPLOYER))
        write_program(Path(programs, "kubectl"), kubectl_script(**account.get("cluster", {})))
        env = {"PATH": programs, "STAND_IN": json.dumps(account)}
        env["PYTHONPATH"] = f"{REPOSITORY}:{REPOSITORY / 'tests'}"
        output = subprocess.check_output(
            [sys.executable, "-P", "-m", "stand_in.record"],
            input=json.dumps(request).encode(),
            cwd=REPOSITORY / "infra",  # As under `pulumi up`, because of `main: infra`.
            env=os.environ | env,
        )
    recorded = json.loads(output)
    return Declared([Resource(**found) for found in recorded["resources"]], recorded["error"])


@cache
def shape(name):
    variants = {key: ("staging", it) for key, it in VARIANTS.items()}
    variants["own-servers"] = "kubernetes", OWN_SERVERS
    declared = declare(*variants.get(name, [name]))
    assert declared.error is None, declared.error
    return declared
