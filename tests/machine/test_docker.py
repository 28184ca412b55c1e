"""Docker and Compose inside a sandbox."""

import json

import pytest

from fireyard import BuildFailedError
from harness.small_image import IMAGE, REGISTRY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

# busybox's wget checks no certificate, so the container borrows the sandbox's curl.
WITH_CURL = f"--volume /usr:/usr:ro {IMAGE}"
COMPOSE = f"""
services:
  store:
    image: {IMAGE}
    command: sh -c 'sleep 3; cat /proc/sys/kernel/random/uuid >/tmp/id; httpd -f -h /tmp'
    healthcheck:
      test: wget -qO- 127.0.0.1/id
      interval: 1h
      start_period: 9m
      start_interval: 5s
  app:
    build: .
    depends_on: {{store: {{condition: service_healthy}}}}
"""


@pytest.fixture(scope="module")
def box(platform, docker):
    with platform.create(template=docker, network={"allow": [REGISTRY, "allowed.test"]}) as box:
        yield box


def succeeds(box, command):
    result = box.run(command)
    assert result.exit_code == 0, result.stderr + result.stdout
    return result.stdout


def test_containers_follow_the_policy_and_trust_the_ca(box, internet):
    succeeds(box, f"docker run --detach --name idle --read-only {WITH_CURL} sleep inf")
    page = "/usr/bin/curl -fsS https://allowed.test"

    assert succeeds(box, f"docker exec idle env -i {page}") == "hello\n"
    assert "certificate" in box.run(f"docker exec idle {page} --cacert /etc/passwd").stderr
    assert "403" in box.run("docker exec idle /usr/bin/curl -fsS https://denied.test").stderr
    assert "denied.test" not in [request.host for request in internet.web.requests]
    variables = "sh -c 'echo $SSL_CERT_FILE $DENO_CERT'"
    expected = "/etc/ssl/certs/ca-certificates.crt own\n"
    assert succeeds(box, f"docker exec -e DENO_CERT=own idle {variables}") == expected
    assert succeeds(box, f"docker run --rm -e DENO_CERT=own {IMAGE} {variables}") == expected


def test_a_build_step_trusts_the_ca_and_its_image_does_not(box):
    step = 'grep -qF "$(sed -n 2p $NODE_EXTRA_CA_CERTS)" $SSL_CERT_FILE && touch /etc/checked'
    box.files.write("image/Dockerfile", f"FROM {IMAGE}\nRUN test -s $NODE_EXTRA_CA_CERTS && {step}")

    succeeds(box, "docker build --tag built image")

    files = succeeds(box, "docker export $(docker create built sh) | tar -t").split()
    assert "etc/checked" in files
    assert [name for name in files if "etc/ssl" in name or "fireyard" in name] == []


def test_a_compose_template_restores_a_healthy_stack_with_no_network(platform, docker, tmp_path):
    (tmp_path / "compose.yaml").write_text(COMPOSE)
    (tmp_path / "Dockerfile").write_text(f'FROM {IMAGE}\nCMD ["sleep", "inf"]')
    (tmp_path / ".dockerignore").write_text("*")
    (tmp_path / ".env").touch(mode=0o600)
    build = ("template", "build", "stack", "--compose", tmp_path / "compose.yaml")
    ask = "docker compose exec app wget -qO- store/id"

    platform.cli(*build, "--allow", REGISTRY)

    with platform.create(template="stack") as first, platform.create(template="stack") as second:
        listing = succeeds(first, "docker compose ps --format json").splitlines()
        states = {it["Service"]: (it["State"], it["Health"]) for it in map(json.loads, listing)}
        assert states == {"app": ("running", ""), "store": ("running", "healthy")}
        assert succeeds(first, ask) == succeeds(second, ask), "both continue the same processes"
        first.suspend()
        assert succeeds(first, ask) == succeeds(second, ask)


def test_a_stack_that_fails_to_start_is_not_saved(platform, docker, tmp_path):
    (tmp_path / "compose.yaml").write_text(f"services: {{bad: {{image: {IMAGE}, command: nope}}}}")

    with pytest.raises(BuildFailedError, match="executable file not found"):
        platform.client.templates.build(
            "broken", compose=[tmp_path / "compose.yaml"], network={"allow": [REGISTRY]}
        )


def test_the_benchmark_runs_and_leaves_no_template(platform, docker):
    done = platform.cli("bench", "compose", "--quick", "--json", check=False)

    (row,) = json.loads(done.stdout)["rows"]
    assert row["baseline"]["name"] == "docker compose up"
    assert list(platform.client.templates.list("fireyard-bench")) == []
