"""The one test in the default run: from a pasted key to a command in a VM."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"


def test_a_pasted_key_leads_to_a_shell_and_text_stays_text(platform, console):
    asked = []
    console.page.on("request", lambda request: asked.append(request.url))
    with platform.create(metadata={"task": MARKUP}) as box:
        page = console.sign_in()
        console.rows("Fleet").get_by_role("link", name=box.info.host).click()
        expect(console.rows("Sandboxes", box.id)).to_contain_text(f"task={MARKUP}")
        page.get_by_role("link", name=box.id).click()
        expect(console.rows("Timeline", "created")).to_be_visible()

        console.open_shell()
        console.enter(f"echo '{MARKUP}' | tee /tmp/typed")

        expect(console.line(MARKUP)).to_be_visible()
        assert box.run("cat /tmp/typed").stdout == f"{MARKUP}\n"
    assert page.locator("main img").count() == 0
    assert console.profile.cookies() == []
    assert [url for url in asked if not url.startswith((console.url, f"{platform.url}/v1/"))] == []
    assert [url for url in asked if platform.api_key in url] == []
