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
from stand_in.engine import write_aws_cli

STACKS = ("dev", "staging", "prod")
PINNED_IMAGE = f"{ACCOUNT}.dkr.ecr.us-east-1.amazonaws.com/fireyard-1@sha256:{'a' * 64}"
RESERVATIONS = f"arn:aws:resource-groups:us-east-1:{ACCOUNT}:group/launch"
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
            "caCertificates": Issuer.new_root("Company", new_private_key()).certificate,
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
}
EVERY_SHAPE = (*STACKS, *VARIANTS)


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
        workloads = self.all("Deployment") + self.all("DaemonSet") + self.all("Job")
        return [(workload, workload.inputs["spec"]["template"]) for workload in workloads]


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
        "config": as_pulumi_passes(config) | as_pulumi_passes(dict(overrides)),
    }
    with tempfile.TemporaryDirectory() as programs:
        write_aws_cli(Path(programs), account.get("cli_principal", DEPLOYER))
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
    declared = declare("staging", VARIANTS[name]) if name in VARIANTS else declare(name)
    assert declared.error is None, declared.error
    return declared
