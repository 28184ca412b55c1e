"""Inspect's own checks of a sandbox, and an evaluation with two services."""

import json
import re

import pytest

from fireyard import Sandbox
from harness import frameworks
from harness.small_image import IMAGE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SELF_CHECKS = """
import pytest_asyncio
from inspect_ai.util._sandbox.self_check import *
from fireyard.integrations.inspect import FireyardSandboxEnvironment as Fireyard

@pytest_asyncio.fixture
async def sandbox_env():
    environments = await Fireyard.sample_init("checks", None, {})
    yield environments["default"]
    await Fireyard.sample_cleanup("checks", None, environments, False)
"""
COMPOSE = f"""
services:
  store:
    image: {IMAGE}
    command: sh -c 'echo $SAMPLE_METADATA_WORD >/tmp/word; httpd -f -h /tmp'
    healthcheck:
      test: wget -qO- 127.0.0.1/word
      interval: 1h
      start_period: 9m
      start_interval: 5s
  agent:
    image: {IMAGE}
    x-default: true
    command: sleep inf
    working_dir: /work
x-fireyard: {{vcpus: 1, memory_mib: 1024}}
"""
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import exact
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

async def error_of(call):
    try:
        await call
    except OSError as error:
        return type(error).__name__

@solver
def use_both():
    async def solve(state, generate):
        agent = sandbox()
        await sandbox("store").write_file("/tmp/new/page", b"written\\n")
        fetched = await agent.exec(["wget", "-qO-", "store/word", "store/new/page"])
        seen = [
            *fetched.stdout.split(),
            await agent.read_file("given.txt"),
            await error_of(agent.read_file("missing")),
            await error_of(agent.write_file("/etc/x", "x", user="guest")),
            await error_of(agent.exec(["/etc/passwd"])),
            await error_of(agent.exec(["sleep", "4321"], timeout=15)),
            "alive" if "4321" in (await agent.exec(["ps"])).stdout else "killed",
        ]
        state.output.completion = " ".join(map(str, seen))
        return state
    return solve

@task
def two_services():
    target = "plum written given FileNotFoundError PermissionError PermissionError "
    sample = Sample(
        "", target=target + "SandboxTimeoutError killed",
        metadata={"word": "plum"}, files={"given.txt": "given"},
    )
    return Task([sample], solver=use_both(), scorer=exact(), sandbox="fireyard")
"""
WITH_HISTORY = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import exact
from inspect_ai.solver import solver
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from fireyard.integrations.inspect import FireyardConfig

@solver
def echo():
    async def solve(state, generate):
        state.output.completion = (await sandbox().exec(["echo", state.input])).stdout
        return state
    return solve

@task
def echoes():
    samples = [Sample("right", target="right"), Sample("wrong", target="right")]
    spec = SandboxEnvironmentSpec("fireyard", FireyardConfig(history=True))
    return Task(samples, solver=echo(), scorer=exact(), sandbox=spec)
"""


def test_every_self_check_passes(world, tmp_path):
    (tmp_path / "test_checks.py").write_text(SELF_CHECKS)

    output = frameworks.run(world, tmp_path, "pytest", "-q", "--tb=short", "--asyncio-mode=auto")

    assert int(re.search(r"^(\d+) passed(,\ \d+ warnings?)? in", output, re.MULTILINE)[1]) >= 50


def test_a_task_with_two_services(world, platform, docker_and_registry, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / "task.py").write_text(TASK)
    options = ("--model", "none", "--display", "plain", "--log-format", "json")

    output = frameworks.run(world, tmp_path, "inspect", "eval", "task.py", *options)

    (log,) = [json.loads(path.read_text()) for path in tmp_path.glob("logs/*.json")]
    assert log["status"] == "success", output
    (sample,) = log["samples"]
    assert sample["output"]["completion"] == sample["target"]
    assert list(platform.client.list_sandboxes(metadata={"made-by": "inspect"})) == []


def test_only_a_failed_sample_keeps_its_history(world, platform, tmp_path):
    (tmp_path / "task.py").write_text(WITH_HISTORY)

    frameworks.run(world, tmp_path, "inspect", "eval", "task.py", "--model", "none")

    listed = platform.client.list_sandboxes(states=["deleted"], metadata={"inspect-task": "echoes"})
    boxes = [Sandbox.connect(it.id, client=platform.client, allow_deleted=True) for it in listed]
    kept = [step for box in boxes for step in box.history.list() if step.status != "deleted"]
    assert len(boxes) == 2
    assert [step.step for step in kept].count(0) == 1
    assert kept[-1].output == "wrong\n"
