"""What a build may reach: its steps, and the tools that fetch its images."""

import pytest

from fireyard import BuildFailedError
from fireyard.model.presets import PRESETS


@pytest.mark.slow
def test_a_step_reaches_only_what_its_build_allows(platform, internet):
    templates, steps = platform.client.templates, [{"run": "curl -fsS https://allowed.test >/page"}]

    with pytest.raises(BuildFailedError, match=r"The gateway denied allowed\.test"):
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


@pytest.mark.slow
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
    assert "42</body>" not in distrusted.stdout
    assert "net_error -202" in distrusted.stderr, "that is ERR_CERT_AUTHORITY_INVALID"
    (arrived,) = [request for request in internet.web.requests if request.path == "/page.html"]
    assert arrived.headers["authorization"] == f"Bearer {value}"
