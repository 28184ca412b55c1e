"""What a developer does in the console, checked against the SDK's view."""

import re

import pytest
from playwright.sync_api import expect

from fireyard import Sandbox
from harness.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)>"


def shown_sandbox(console, platform, other_than=None):
    expect(console.page).to_have_url(re.compile(rf"/sandboxes/(?!{other_than})\w+$"))
    return Sandbox.connect(console.page.url.rpartition("/")[2], client=platform.client)


def test_a_sandbox_from_create_to_delete(platform, console):
    page = console.sign_in("sandboxes")
    console.act("Create", "a sandbox", {"Allow": "pypi:read\n"})
    box = shown_sandbox(console, platform)
    assert box.info.network.allow == ["pypi:read"]

    console.tab("Files")
    console.button("Upload files").click()
    file = {"name": f"{MARKUP} & é", "mimeType": "text/html", "buffer": b"\0\xff"}
    console.dialog.get_by_label("Files").set_input_files(file)
    console.confirm("Upload")
    console.act("Checkpoint", box.id, {"Name": "uploaded"})
    box.files.write(file["name"], "changed")
    console.tab("Checkpoints")
    console.act("Roll back", "to uploaded")
    console.tab("Files")
    with page.expect_download() as download:
        console.button(f"Download {file['name']}").click()
    assert download.value.path().read_bytes() == file["buffer"]
    assert page.locator("main img").count() == 0

    console.act("Suspend", box.id)
    page.reload()
    expect(console.panel("Files")).to_contain_text("not running")
    assert box.refresh().state == "suspended"
    console.act("Resume", box.id)
    console.act("Delete", box.id)
    expect(page.locator(".heading")).to_contain_text("deleted")


@pytest.mark.slow
def test_a_bad_request_is_explained_in_a_dialog_that_keeps_its_input(console):
    console.sign_in("sandboxes")
    console.button("Create a sandbox").click()
    console.dialog.get_by_label("Allow").fill("https://pypi.org/simple")

    console.button("Create").click()

    expect(console.dialog.get_by_role("alert")).to_contain_text("pypi.org")
    expect(console.dialog.get_by_label("Allow")).to_have_value("https://pypi.org/simple")


@pytest.mark.slow
def test_the_list_follows_the_event_stream(platform, console):
    console.page.clock.install()
    page = console.sign_in("sandboxes?metadata=seen%3Dlive")
    expect(page.get_by_text("No sandbox matches.")).to_be_visible()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)

    with platform.create(metadata={"seen": "live"}) as box:
        # Too little time passes for the periodic refresh.
        for _ in range(20):
            page.clock.run_for(500)
            page.wait_for_timeout(200)
        expect(page.get_by_role("link", name=box.id)).to_be_visible()


@pytest.mark.slow
def test_stepping_through_a_history_and_forking_from_a_step(platform, console):
    with platform.create(history=True) as box:
        box.run("echo first >notes")
        box.run(f"echo '{MARKUP}' | tee notes")
        page = console.sign_in(f"sandboxes/{box.id}?tab=history")

        console.tab("Step 2")
        expect(page.get_by_role("group", name="Output")).to_have_text(MARKUP)
        expect(page.get_by_role("group", name="notes")).to_contain_text(f"-first\n+{MARKUP}")
        assert page.locator("main img").count() == 0
        console.tab("Previous step")
        page.reload()
        console.act("Fork", "from step 1")

        with shown_sandbox(console, platform, other_than=box.id) as fork:
            assert fork.files.read_text("notes") == "first\n"


@pytest.mark.slow
def test_a_port_opens_and_the_charts_show_load(console, box):
    box.run("echo served >index.html")
    box.start("/.fireyard/busybox httpd -f -p 8000 & yes >/dev/null")
    console.sign_in(f"sandboxes/{box.id}?tab=ports")

    console.act("Expose", "a port", {"Port": "8000"})
    with console.profile.expect_page() as opened:
        console.rows("Ports").get_by_role("link").click()
    expect(opened.value.locator("body")).to_have_text("served")
    opened.value.close()

    console.tab("Metrics")
    expect(console.page.get_by_role("img", name=re.compile(r"CPU: latest \d\d+%"))).to_be_visible()


@pytest.mark.slow
def test_a_build_shows_its_log_while_it_runs(platform, console):
    page = console.sign_in("templates")
    dockerfile = f"FROM base\nRUN echo '{MARKUP}' | tr a-z A-Z; sleep 9999"

    console.act("Build", "a template", {"Name": "slow", "Dockerfile": dockerfile})
    expect(console.panel("Build log")).to_contain_text(MARKUP.upper())
    console.act("Stop", f"build {page.url.rpartition('/')[2]}")
    expect(page.locator(".heading")).to_contain_text("cancelled")

    console.tab("Templates")
    console.act("Build", "a template", {"Name": "quick", "Dockerfile": "FROM base\nENV A=b"})
    expect(page.locator(".heading")).to_contain_text("ready")
    console.tab("Templates")
    console.act("Tag", "quick:latest", {"Tag": "stable"})
    console.act("Delete", "quick:latest")
    expect(console.rows("Templates", "quick").locator("td").first).to_have_text("quick:stable")
    assert platform.client.templates.get("quick:stable").env["A"] == "b"


@pytest.mark.slow
def test_volumes_credentials_keys_and_usage(platform, console):
    tenant = platform.new_tenant("managed")
    page = console.sign_in("volumes", tenant.key)
    console.act("Create", "a volume", {"Name": "data", "Size": "256"})
    console.act("Clone", "volume data", {"Name": "copy"})
    console.act("Delete", "volume data")
    assert [(it.name, it.size_mib) for it in tenant.volumes.list()] == [("copy", 256)]

    console.tab("Credentials")
    fields = {"Name": "token", "Value": "first-secret", "Hosts": "a.test\nb.test"}
    console.act("Create", "a credential", fields)
    console.act("Rotate", "credential token", {"Value": "second-secret"})
    (credential,) = tenant.credentials.list()
    assert (credential.hosts, credential.version) == (["a.test", "b.test"], 2)
    console.act("Revoke", "credential token")
    assert list(tenant.credentials.list()) == []

    console.tab("Keys")
    console.act("Create", "a key", {"Name": "reviewer", "Can answer": True})
    with platform.http(page.get_by_role("group", name="New key").inner_text()) as http:
        assert http.get("/v1/identity").json()["can_approve"]
        console.button("Close").click()
        console.act("Revoke", "key reviewer")
        eventually(lambda: http.get("/v1/identity").status_code == 401)

    with Sandbox.create(client=tenant, memory_mib=768):
        console.tab("Usage")
        expect(console.panel("Quota")).to_contain_text("768 MiB")
        expect(console.rows("Metered usage", "managed")).to_be_visible()
