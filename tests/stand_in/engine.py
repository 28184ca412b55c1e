"""The real engine running the real program, on a file back end, against the stand-in."""

import json
import os
import shlex
import shutil
import sys
from contextlib import chdir
from pathlib import Path

import yaml
from pulumi import automation

from stand_in.account import DEPLOYER
from stand_in.cluster import kubectl_script
from stand_in.pulumi_tools import pulumi_folder
from stand_in.resources import FOLDER_VARIABLE
from stand_in.settings import completed, stand_in_for_rds_trust_store

REPOSITORY = Path(__file__).parents[2]
TOKEN = "stand-in-admin"
_CREDENTIAL = {
    "apiVersion": "client.authentication.k8s.io/v1beta1",
    "kind": "ExecCredential",
    "status": {"token": TOKEN},
}


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def write_aws_cli(folder, principal=DEPLOYER):
    """The CLI is signed in as the role `principal`, and may assume the deployer's role."""
    session = principal.replace(":iam:", ":sts:").replace(":role/", ":assumed-role/") + "/me"
    script = f"""case "$*" in
    "sts get-caller-identity "*) echo {shlex.quote(json.dumps({"Arn": session}))}; exit ;;
    *"--role-arn {DEPLOYER}"*) ;;
    *--role-arn*) echo 'An error occurred (AccessDenied) when calling AssumeRole' >&2; exit 254 ;;
esac
echo {shlex.quote(json.dumps(_CREDENTIAL))}"""
    write_program(folder / "aws", script)


def prepare(folder, kubernetes_provider=None, **account):
    """Put a project's settings and the stand-ins in `folder`. Returns the engine's environment."""
    shutil.copy(REPOSITORY / "Pulumi.yaml", folder)
    shutil.copytree(REPOSITORY / "stacks", folder / "stacks", dirs_exist_ok=True)
    for file in (folder / "stacks").iterdir():
        # A real stack's file may name a secrets provider, which must not be reached from here.
        config = completed(file.name.split(".")[1], yaml.safe_load(file.read_bytes())["config"])
        file.write_text(yaml.safe_dump({"config": config}))
    (folder / "state").mkdir()
    (folder / "resources").mkdir()
    (folder / "infra").mkdir(exist_ok=True)  # The engine insists, even for an inline program.
    python = (
        f"PYTHONPATH={shlex.quote(str(REPOSITORY / 'tests'))} exec {shlex.quote(sys.executable)}"
    )
    stand_in = f"{python} -m stand_in.provider"
    real = kubernetes_provider and f'exec {shlex.quote(str(kubernetes_provider))} "$@"'
    write_program(folder / "bin/pulumi-resource-aws", stand_in)
    write_program(folder / "bin/pulumi-resource-kubernetes", real or stand_in)
    write_aws_cli(folder / "bin", account.get("cli_principal", DEPLOYER))
    write_program(folder / "bin/kubectl", kubectl_script(**account.get("cluster", {})))
    return {
        "PATH": os.pathsep.join([str(folder / "bin"), str(pulumi_folder()), os.environ["PATH"]]),
        "PULUMI_BACKEND_URL": (folder / "state").as_uri(),
        "PULUMI_HOME": str(folder / "home"),
        "PULUMI_CONFIG_PASSPHRASE": "stand-in",
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
        "PULUMI_SKIP_CHECKPOINTS": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
        FOLDER_VARIABLE: str(folder / "resources"),
        "STAND_IN": json.dumps(account),
    }


def open_stack(folder, name, program):
    """The program runs in this process, whose environment must be the one from `prepare`."""
    stand_in_for_rds_trust_store()
    options = automation.LocalWorkspaceOptions(work_dir=str(folder))

    def in_its_folder():
        with chdir(folder / "infra"):  # As the language host does, because of `main: infra`.
            program()

    return automation.create_or_select_stack(name, "fireyard", in_its_folder, opts=options)
