import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

STORED = "JSON.stringify([sessionStorage, localStorage])"


def test_a_wrong_key_is_explained_and_not_kept(console):
    page = console.page
    page.goto(console.url)

    for key, said in {"e2b_" + "0" * 40: "unknown", "ключ": "hexadecimal"}.items():
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(said)
    assert page.evaluate(STORED) == "[{},{}]"


def test_a_key_lasts_through_a_reload_in_one_tab_until_signing_out(console):
    page = console.sign_in()
    page.reload()
    expect(console.panel("Fleet")).to_be_visible()
    other = console.profile.new_page()
    other.goto(console.url)
    expect(other.get_by_label("API key")).to_be_visible()

    console.button("Sign out").click()

    expect(page.get_by_label("API key")).to_be_focused()
    assert page.evaluate(STORED) == "[{},{}]"


def test_a_revoked_key_signs_out(platform, console):
    made = platform.client.create_key("short-lived")
    page = console.sign_in(key=made.key)

    platform.client.revoke_key(made.id)

    expect(page.get_by_role("alert")).to_contain_text("revoked")
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate(STORED) == "[{},{}]"
