"""What a build may reach: its steps, and the tools that fetch its images."""

import json

import pytest

from fireyard import BuildFailedError
from fireyard.model.destinations import PRESETS


def test_a_step_reaches_only_what_its_build_allows(platform, internet):
    templates, steps = platform.client.templates, [{"run": "curl -fsS https://allowed.test >/page"}]

    with pytest.raises(BuildFailedError, match=r"The gateway refused allowed\.test"):
        templates.build("fetched", parent="base", steps=steps)
    assert internet.web.requests == []
    templates.build("fetched", parent="base", steps=steps, network={"allow": ["allowed.test"]})

    with platform.create(template="fetched") as box:
        assert box.files.read("/page") == b"hello\n"
        assert box.info.network.mode == "none"


@pytest.mark.parametrize("registry", ["10.66.0.9", "192.168.0.9:443"])
def test_no_image_is_fetched_from_a_private_address(platform, internet, registry):
    with pytest.raises(BuildFailedError, match="not public; an operator can list"):
        platform.client.templates.build("inside", image=f"{registry}/app")

    assert [it for it in internet.packets if registry.startswith(it.destination)] == []


def test_a_public_registry_is_dialled_and_must_prove_its_name(platform, internet):
    with pytest.raises(BuildFailedError, match="certificate"):
        platform.client.templates.build("outside", image="203.0.113.10/app")

    assert any(packet.destination == "203.0.113.10" for packet in internet.packets)


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_browser_loads_a_page_through_the_gateway_and_checks_certificates(
    platform, internet, credential, monkeypatch
):
    monkeypatch.setattr(internet.web, "mirrored", PRESETS["debian"])
    platform.cli("template", "build", "browser", "--recipe", "browser", "--memory-mib", 1024)
    (internet.web.folder / "page.html").write_text("<script>document.write(6 * 7)</script>")
    _, value = credential()

    with platform.create(template="browser", network={"allow": ["allowed.test"]}) as box:
        page = box.run("chromium --dump-dom https://allowed.test/page.html")
        box.run("rm /etc/chromium/policies/managed/*", user="root")
        distrusted = box.run("chromium --dump-dom https://allowed.test/page.html?again")

    assert "42</body>" in page.stdout, page.stderr
    assert "ERR_CERT_AUTHORITY_INVALID" in distrusted.stdout + distrusted.stderr
    (arrived,) = [request for request in internet.web.requests if request.path == "/page.html"]
    assert arrived.headers["authorization"] == f"Bearer {value}"


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_code_interpreter_needs_only_pypi_and_is_ready_in_a_new_sandbox(
    platform, internet, monkeypatch
):
    monkeypatch.setattr(internet.web, "mirrored", PRESETS["pypi"])
    name = "code-interpreter-v1"
    platform.cli("template", "build", name, "--recipe", name, "--memory-mib", 1024)
    draw = "import numpy, random; print(random.random(), numpy.random.random())"

    def execute(box, code, **fields):
        headers, body = box.ports.expose(49999).headers, {"code": code, **fields}
        with platform.http() as api:
            reply = api.post("/execute", headers=headers, json=body).raise_for_status()
        return {event["type"]: event for event in map(json.loads, reply.iter_lines())}

    with platform.create(template=name) as box, platform.create(template=name) as other:
        chart = execute(box, "import pandas; pandas.Series([3, 4]).plot.bar(title='Sales');")
        place = execute(box, "echo $(id -un) $PWD", language="bash")
        draws = [execute(each, draw)["stdout"]["text"].split() for each in (box, other)]

    assert chart["result"]["chart"]["title"] == "Sales"
    assert chart["number_of_executions"]["execution_count"] == 1
    assert place["stdout"]["text"] == "user /home/user\n"
    assert len({*draws[0], *draws[1]}) == 4
