"""Debian's Chromium, which can resolve no name but this machine's, and the console in it."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from harness.waiting import PATIENCE_SECONDS

_AT_HOME = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    """It runs an event loop on this thread, so it must be closed before any async test."""
    program = shutil.which("chromium")
    assert program, "Chromium is missing. Run scripts/setup --dev."
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_AT_HOME)


class Console:
    """One tab in a profile of its own. `faults` has uncaught errors and breaches of the policy."""

    def __init__(self, browser, platform):
        self.url = f"{platform.url}/console"
        self.faults = []
        self._key = platform.api_key
        self.profile = browser.new_context(viewport={"width": 1280, "height": 800})
        self.profile.set_default_timeout(PATIENCE_SECONDS * 1000)
        self.page = self.profile.new_page()
        self.page.on("pageerror", self._note)
        self.page.on("console", lambda line: "Policy" in line.text and self._note(line.text))

    def _note(self, fault):
        if self.page.url.startswith(self.url):
            self.faults.append(fault)

    def sign_in(self, at="", key=None):
        self.page.goto(f"{self.url}#/{at}" if at else self.url)
        self.page.get_by_label("API key").fill(key or self._key)
        self.page.keyboard.press("Enter")
        expect(self.button("Sign out")).to_be_visible()
        return self.page

    def go(self, at):
        self.page.goto(f"{self.url}#/{at}")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def panel(self, title):
        return self.page.get_by_role("region", name=title)

    def rows(self, title, containing=None):
        return self.panel(title).locator("tbody tr", has_text=containing)

    def confirm(self, verb):
        asking = self.page.get_by_role("dialog", name=re.compile(r"\?$"))
        asking.get_by_role("button", name=verb).click()
        failure = asking.get_by_text(f"{verb} failed.")
        expect(asking.filter(has_not=self.page.get_by_text(f"{verb} failed."))).to_have_count(0)
        assert not failure.count(), asking.inner_text()

    def act(self, verb, subject, fields=()):
        """Press a button, fill in its dialog, and confirm."""
        self.button(f"{verb} {subject}").click()
        for label, value in dict(fields).items():
            field = self.dialog.get_by_label(re.compile(f"^{re.escape(label)}"))
            field.check() if value is True else field.fill(value)
        self.confirm(verb)

    def tab(self, name):
        self.page.get_by_role("link", name=name, exact=True).click()

    @property
    def dialog(self):
        return self.page.get_by_role("dialog")

    def open_shell(self):
        self.button("Open a shell").click()
        expect(
            self.page.locator(".xterm-rows > div", has_text=re.compile(r"\S")).last
        ).to_have_text(re.compile(r"\$\s*$"))

    def enter(self, command):
        self.page.keyboard.insert_text(command)
        self.page.keyboard.press("Enter")

    def line(self, text):
        """The terminal's lines that say exactly this."""
        return self.page.locator(
            ".xterm-rows > div", has_text=re.compile(rf"^{re.escape(text)}\s*$")
        )
