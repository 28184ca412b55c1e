"""`harbor run` with its oracle agent, which runs each task's own solution."""

import json

import pytest

from fireyard import Sandbox
from harness import frameworks
from harness.small_image import IMAGE
from harness.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

NATIVE = "fireyard.integrations.harbor:FireyardEnvironment"
SETTINGS = """
[agent]
timeout_sec = 600
[verifier]
timeout_sec = 600
[environment]
build_timeout_sec = 3000
cpus = 1
memory_mb = 512
"""
DOCKERFILE = """
FROM base
WORKDIR /app
RUN --mount=type=cache,target=/cache echo 'print(6 - 7)' >answer.py && chmod -R a+w .
USER root
"""
COMPOSE = f"""
services:
  main:
    depends_on: {{store: {{condition: service_healthy}}}}
  store:
    image: {IMAGE}
    command: sh -c 'echo "$$WORD" >/tmp/word; httpd -f -h /tmp'
    environment: [WORD]
    healthcheck:
      test: wget -qO- 127.0.0.1/word
      interval: 1h
      start_period: 9m
      start_interval: 5s
"""


def write_task(folder, solution, check, environment, settings=""):
    verifier = f"if {check}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
    files = {
        "instruction.md": "Make the check pass.",
        "task.toml": SETTINGS + settings,
        "solution/solve.sh": f"#!/bin/sh\n{solution}\n",
        "tests/test.sh": f"#!/bin/sh\n{verifier}\n",
        **{f"environment/{name}": text for name, text in environment.items()},
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def arguments(environment, *more):
    return "harbor", "run", "--path", "tasks", "--agent", "oracle", "--env", environment, *more


def rewards(folder):
    """Each task's rewards. A trial that was lost shows its exception instead."""
    found = {}
    for path in sorted(folder.glob("jobs/*/*/result.json")):
        trial = json.loads(path.read_text())
        outcome = trial["exception_info"] or trial["verifier_result"]["rewards"]["reward"]
        found.setdefault(trial["task_name"], []).append(outcome)
    return found


def test_single_container_tasks_are_scored(world, platform, tmp_path):
    entrypoint = (
        """ENTRYPOINT ["sh", "-c", "touch /tmp/entered; exec \\"$@\\"", "-"]\nCMD false\n"""
    )
    environment = {"Dockerfile": DOCKERFILE + entrypoint}
    check = "[ $(python answer.py) = 42 ] && [ -e /tmp/entered ]"
    fix = "sed -i 's/-/*/' answer.py; ln -s /etc/passwd /logs/agent/leak"
    write_task(tmp_path / "tasks/solved", fix, check, environment)
    write_task(tmp_path / "tasks/unsolved", "true", check, environment)
    offline = "! curl -kfso /dev/null https://allowed.test"
    write_task(tmp_path / "tasks/online", "true", offline, environment)
    write_task(
        tmp_path / "tasks/offline", "true", offline, environment, 'network_mode="no-network"'
    )

    frameworks.run(world, tmp_path, *arguments(NATIVE, "--n-concurrent", 2))

    assert rewards(tmp_path) == {"solved": [1], "unsolved": [0], "online": [0], "offline": [1]}
    assert list(tmp_path.glob("jobs/*/solved*/agent/oracle.txt"))
    assert list(tmp_path.glob("jobs/*/solved*/agent/leak")) == []
    assert list(platform.client.list_sandboxes(metadata={"made-by": "harbor"})) == []


def test_a_compose_task_is_scored(world, docker_and_registry, tmp_path):
    environment = {"Dockerfile": f"FROM {IMAGE}\nWORKDIR /app", "docker-compose.yaml": COMPOSE}
    settings = 'network_mode = "no-network"\nenv = { WORD = "plum" }'
    check = '[ "$(cat /app/word) $WORD" = "plum plum" ]'
    write_task(tmp_path / "tasks/two", "wget store/word", check, environment, settings)

    frameworks.run(world, tmp_path, *arguments(NATIVE, "--n-attempts", 2, "--n-concurrent", 1))

    assert rewards(tmp_path) == {"two": [1, 1]}


@pytest.mark.parametrize("environment", [NATIVE, "e2b"], ids=["native", "e2b"])
def test_a_job_wider_than_the_quota_loses_no_trial(world, platform, tmp_path, environment):
    tenant = platform.new_tenant(f"one-{environment[:3]}", max_sandboxes=1)
    for name in ("a", "b"):
        dockerfile = f"FROM base\nRUN touch /tmp/{name}"
        write_task(
            tmp_path / "tasks" / name, "sleep 3", f"test -e /tmp/{name}", {"Dockerfile": dockerfile}
        )
    wide = arguments(environment, "--n-attempts", 2, "--n-concurrent", 4)

    frameworks.run(world, tmp_path, *wide, api_key=tenant.key)

    assert rewards(tmp_path) == {"a": [1, 1], "b": [1, 1]}


def test_a_sandbox_lasts_while_its_run_does_and_expires_after_a_kill(world, platform, tmp_path):
    write_task(tmp_path / "tasks/long", "sleep 600", "true", {"Dockerfile": "FROM base"})

    def sandboxes():
        return list(platform.client.list_sandboxes(metadata={"made-by": "harbor"}))

    with frameworks.start(world, tmp_path, *arguments(NATIVE, "--ek", "lifetime=30")) as run:
        try:
            (first,) = eventually(sandboxes, 600)
            eventually(lambda: (sandboxes()[0].expires_at - first.expires_at).seconds > 30)
        finally:
            run.kill()

    eventually(lambda: sandboxes() == [])


def test_only_a_failed_trial_keeps_its_history(world, platform, tmp_path):
    environment = {"Dockerfile": DOCKERFILE}
    check = "[ $(python answer.py) = 42 ]"
    write_task(tmp_path / "tasks/right", "sed -i 's/-/*/' answer.py", check, environment)
    write_task(tmp_path / "tasks/wrong", "sed -i 's/-/+/' answer.py", check, environment)

    frameworks.run(world, tmp_path, *arguments(NATIVE, "--ek", "history=true"))

    assert rewards(tmp_path) == {"right": [1], "wrong": [0]}
    listed = platform.client.list_sandboxes(states=["deleted"], metadata={"made-by": "harbor"})
    histories = {
        info.metadata["harbor-session"][:5]: Sandbox.connect(
            info.id, client=platform.client, allow_deleted=True
        ).history
        for info in listed
        if info.history
    }
    assert {step.status for step in histories["right"].list()} == {"deleted"}
    (change,) = histories["wrong"].diff(path="/app", patch=True)
    assert "+print(6 + 7)" in change.patch
