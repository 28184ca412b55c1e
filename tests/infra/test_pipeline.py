"""The example pipeline agrees with the stack and with its trust policies. It has never run."""

import json
import re
import subprocess

import pytest
import yaml

from harness.platform import REPOSITORY

EXAMPLE = REPOSITORY / "examples/pipeline"
TEXT = "\n".join(path.read_text() for path in sorted(EXAMPLE.rglob("*.*")))
JOBS = yaml.safe_load((EXAMPLE / "github/workflows/fireyard.yml").read_text())["jobs"]


def sign_in_of(job):
    (step,) = [it for it in job["steps"] if it.get("uses") == "./.github/actions/prepare"]
    return step["with"]


def test_every_stack_output_and_path_that_it_uses_exists():
    outputs = re.findall(r'stack output -s "\$STACK" (\w+)', TEXT)
    paths = re.findall(r"\b(?:scripts|infra|docs)/[\w/-]+(?:\.md)?", TEXT)
    program = (REPOSITORY / "infra/aws/stack.py").read_text()

    assert outputs
    assert [name for name in outputs if f'"{name}":' not in program] == []
    assert "scripts/setup" in paths
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_it_holds_no_key_and_reads_no_stored_secret():
    assert not re.search(r"A[KS]IA|access.key|secrets\.|passphrase", TEXT, re.IGNORECASE)


@pytest.mark.parametrize(
    ("role", "jobs"), [("deploy", {"deploy", "destroy"}), ("preview", {"preview", "drift"})]
)
def test_each_role_trusts_exactly_the_environments_of_its_jobs(role, jobs):
    (statement,) = json.loads((EXAMPLE / f"trust-{role}.json").read_text())["Statement"]
    trusted = statement["Condition"]["StringEquals"]["token.actions.githubusercontent.com:sub"]

    assert {name for name, job in JOBS.items() if role.upper() in sign_in_of(job)["role"]} == jobs
    assert {it.rpartition(":")[2] for it in trusted} == {JOBS[name]["environment"] for name in jobs}


def test_every_session_outlasts_its_job():
    for job in JOBS.values():
        assert sign_in_of(job).get("seconds", 3600) > 60 * job["timeout-minutes"]


@pytest.mark.parametrize(("typed", "status"), [("dev", 0), ("prod", 1), ("*", 1), ("", 1)])
def test_destroy_first_demands_the_stacks_name(typed, status):
    check = JOBS["destroy"]["steps"][0]["run"]

    done = subprocess.run(["/bin/bash", "-c", check], env={"STACK": "dev", "TYPED": typed})

    assert done.returncode == status
