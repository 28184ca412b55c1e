from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from fireyard import Sandbox

pytestmark = pytest.mark.slow

MARKUP = "<img/src=x/onerror=alert(1)>"


def test_the_list_is_filtered_and_paged(platform, console):
    tenant = platform.new_tenant("many")
    page = console.sign_in(key=tenant.key)
    title, search = "Organisation many", page.get_by_label("Metadata or id")
    expect(console.panel(title)).to_contain_text("There are no sandboxes.")
    ids = []
    for _ in range(26):
        with Sandbox.create(client=tenant) as deleted:
            ids.insert(0, deleted.id)

    with ExitStack() as stack:
        one, other = (
            stack.enter_context(Sandbox.create(client=tenant, metadata={"team": team}))
            for team in ("a&b=c", "other")
        )
        other.pause()
        links = console.rows(title).get_by_role("link")
        expect(links).to_have_text([other.id, one.id])

        page.get_by_label("State").select_option("deleted")
        expect(links).to_have_text(ids[:25])
        console.button("Next").click()
        expect(links).to_have_text(ids[25:])
        console.button("Previous").click()
        expect(links).to_have_text(ids[:25])

        page.get_by_label("State").select_option("")
        search.fill("team=a&b=c")
        search.press("Enter")
        expect(links).to_have_text([one.id])
        page.reload()
        expect(links).to_have_text([one.id])
        page.get_by_label("State").select_option("paused")
        expect(console.panel(title)).to_contain_text("No sandbox matches.")

        search.fill("not a pair")
        search.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("name=value")

    search.fill(ids[0])
    search.press("Enter")
    expect(console.rows("Timeline").first).to_contain_text("deleted")
    expect(console.button("Open a shell")).to_have_count(0)


def test_egress_decisions_are_newest_first_and_stay_text(platform, console):
    with platform.create(network={"allow": ["allowed.test"]}) as box:
        page = console.sign_in(f"sandboxes/{box.id}")
        expect(console.panel("Egress")).to_contain_text("No decisions to show.")
        box.run(f"curl -s 'http://allowed.test/{MARKUP}'")
        expect(console.rows("Egress", MARKUP)).to_contain_text("allowed")

        # More than the console reads at once.
        box.run("getent ahostsv4 $(seq -f n%g.test 520); true")

        expect(console.rows("Egress").first).to_contain_text("n520.test")
        assert len(list(platform.client.list_egress(box.id))) > 500
        expect(console.rows("Egress").first).to_contain_text("refused")
        console.panel("Egress").get_by_role("button", name="Next").click()
        expect(console.rows("Egress").first).to_contain_text("n505.test")
        page.get_by_label("Verdict").select_option("Allowed")
        expect(console.rows("Egress").first).to_contain_text(MARKUP)
        expect(console.rows("Egress", "refused")).to_have_count(0)
    assert page.locator("main img").count() == 0


def test_an_admin_quarantines_and_releases(platform, console):
    tenant = platform.new_tenant("own")
    with Sandbox.create(client=tenant) as box:
        page = console.sign_in(f"sandboxes/{box.id}", tenant.key)
        console.button("Quarantine").click()
        page.get_by_label("Reason").fill("é" * 600)
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("1000")
        assert box.refresh().quarantine is None

        page.get_by_label("Reason").fill(MARKUP)
        console.confirm("Quarantine")

        held = box.refresh().quarantine
        assert (box.info.state, held.reason) == ("paused", MARKUP)
        expect(page.get_by_role("alert")).to_contain_text(MARKUP)
        expect(page.get_by_role("alert")).to_contain_text(held.checkpoint)
        expect(console.rows("Timeline", MARKUP)).to_be_visible()
        expect(console.button("Open a shell")).to_have_count(0)
        assert page.locator("main img").count() == 0

        console.button("Release").click()
        console.confirm("Release")
        assert box.refresh().quarantine is None
        console.open_shell()


def test_an_operator_oversees_another_organisations_sandbox_but_gets_no_shell(platform, console):
    with Sandbox.create(client=platform.new_tenant("foreign")) as box:
        box.run("getent ahostsv4 other.test; true")
        page = console.sign_in(f"hosts/{box.info.host}")
        expect(console.rows("Sandboxes", box.id)).to_contain_text("foreign")
        page.get_by_role("link", name=box.id).click()

        expect(console.panel("Details")).to_contain_text("foreign / default")
        expect(console.rows("Egress", "other.test").first).to_contain_text("refused")
        expect(console.panel("Terminal")).to_contain_text("Only its own organisation")
        expect(console.button("Open a shell")).to_have_count(0)
        console.button("Quarantine").click()
        page.get_by_label("Reason").fill("scanning")
        console.confirm("Quarantine")
        assert box.refresh().quarantine.by_operator

        console.go(f"sandboxes/{box.id}")
        expect(page.get_by_text("Another organisation's.")).to_be_visible()
        console.button("Release").click()
        console.confirm("Release")
        assert box.refresh().quarantine is None


def test_a_user_is_offered_nothing_that_it_may_not_do(platform, console):
    key = platform.client.create_key("user", role="user").key
    with platform.create() as box:
        page = console.sign_in(f"sandboxes/{box.id}", key)
        expect(console.button("Open a shell")).to_be_visible()
        expect(console.button("Quarantine")).to_have_count(0)
    expect(page.get_by_role("navigation", name="Sections").get_by_role("link")).to_have_text(
        ["Sandboxes", "Approvals", "Templates", "Volumes", "Credentials", "Usage"]
    )

    for address, said in {
        "hosts": "This page is for operators.",
        "keys": "This page is for admins.",
        "sandboxes/none": "There is no sandbox 'none'.",
        "sandboxes/..%2Fkeys": "There is no such page.",
    }.items():
        console.go(address)
        expect(page.get_by_role("main")).to_contain_text(said)


def test_held_requests_are_denied_and_allowed(platform, console):
    page = console.sign_in("approvals")
    expect(page.get_by_text("No request is waiting.")).to_be_visible()
    with platform.create(network={"ask": ["allowed.test"]}) as box:
        for verb, reply in (("Deny", "a person denied"), ("Allow", "hello")):
            sending = box.start(["curl", "-s", "-d", f"{MARKUP}\u202e", "http://allowed.test/x"])
            expect(page.get_by_role("group")).to_contain_text(f"{MARKUP}\\u202e")
            (held,) = platform.client.approvals.list()

            console.act(verb, f"request {held.id}")

            assert reply in sending.wait().stdout
            expect(page.get_by_text("No request is waiting.")).to_be_visible()
