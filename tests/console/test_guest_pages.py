"""Each way in which a guest's page reaches a browser, in the tab that is signed in."""

import e2b
import httpx
import pytest
from playwright.sync_api import expect

from harness.e2b_clients import aimed_at
from harness.waiting import PATIENCE_SECONDS, eventually

pytestmark = pytest.mark.slow

# It tries what a page could do with the console's login, and shows how far it got.
PAGE = """<!doctype html><title>guest</title><body><script>
const attempt = (deed) => deed().then((got) => got ?? "nothing", () => "refused");
async function look(api) {
  const key = await attempt(async () => Object.values(sessionStorage)[0]);
  const headers = { Authorization: `Bearer ${key}` };
  const status = await attempt(async () => (await fetch(`${api}/v1/identity`, { headers })).status);
  return { key, status };
}
document.body.append("the guest's script ran");
</script>"""
SERVER = r"""
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LOOSER = "allow-scripts allow-same-origin allow-popups allow-popups-to-escape-sandbox"

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_script = self.path.endswith(".js")
        body = b"self.planted = true" if is_script else open("/tmp/page.html", "rb").read()
        self.send_response(200)
        self.send_header("Content-Type", "text/javascript" if is_script else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", "sandbox " + LOOSER)
        self.send_header("Cache-Control", "max-age=3600")
        self.send_header("ETag", self.headers.get("Wanted-ETag", '"guest"'))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass

server = ThreadingHTTPServer(("127.0.0.1", 8000), Handler)
open("/tmp/ready", "w")
server.serve_forever()
"""
REGISTER = "() => attempt(async () => !!await navigator.serviceWorker.register('/w.js'))"


@pytest.fixture(scope="module")
def guest(platform):
    with platform.create() as box:
        box.files.write("/tmp/page.html", PAGE)
        box.start(["python", "-c", SERVER])
        eventually(lambda: box.files.exists("/tmp/ready"))
        yield box


@pytest.fixture(scope="module")
def port(guest):
    return guest.ports.expose(8000, public=True)


def visit(page, url, api):
    page.goto(url)
    expect(page.locator("body")).to_contain_text("the guest's script ran", use_inner_text=True)
    return page.evaluate("api => look(api)", api)


def test_the_guests_page_would_take_the_key_if_it_had_the_consoles_origin(platform, console):
    """The twin of the tests below: the browser is given the page without control's headers."""
    page = console.sign_in()
    page.route("**/unguarded", lambda route: route.fulfill(body=PAGE, content_type="text/html"))

    found = visit(page, f"{platform.url}/unguarded", platform.url)

    assert found == {"key": platform.api_key, "status": 200}


def test_by_name_a_page_has_an_origin_and_storage_of_its_own(platform, console, port):
    page = console.sign_in()

    for path in ("/", "/console"):
        found = visit(page, port.url + path, platform.url)
        assert found == {"key": "nothing", "status": "refused"}


@pytest.mark.parametrize(
    "names", [("Fireyard-Sandbox", "Fireyard-Port"), ("E2b-Sandbox-Id", "E2b-Sandbox-Port")]
)
@pytest.mark.parametrize("path", ["/page", "/console"])
def test_by_header_a_page_at_the_apis_address_has_no_origin(
    platform, console, guest, port, names, path
):
    """An extension or a test tool can add these headers to a visit."""
    page = console.sign_in("sandboxes")
    page.set_extra_http_headers(dict(zip(names, (guest.id, "8000"), strict=True)))

    found = visit(page, f"{platform.url}{path}?visit", platform.url)

    assert found == {"key": "refused", "status": "refused"}
    assert page.evaluate("origin") == "null"
    assert page.evaluate(REGISTER) == "refused"


def test_a_script_that_a_guest_left_in_the_cache_is_not_run(platform, console, port):
    script = f"{console.url}/main.js"
    ours = httpx.get(script, timeout=PATIENCE_SECONDS, trust_env=False)
    page = console.sign_in()
    headers = port.headers | {"Wanted-ETag": ours.headers.get("etag", '"none"')}
    fetch = "async ([url, headers]) => (await fetch(url, { headers })).text()"
    assert page.evaluate(fetch, [script, headers]) == "self.planted = true"

    page.goto("about:blank")
    page.goto(console.url)

    expect(console.button("Sign out")).to_be_visible()
    assert page.evaluate("self.planted") is None


def test_a_guests_page_can_neither_frame_the_console_nor_keep_hold_of_it(platform, console, port):
    page = console.sign_in()
    visit(page, port.url, platform.url)
    frame = "url => { document.body.appendChild(document.createElement('iframe')).src = url }"

    with page.expect_console_message(lambda line: "frame-ancestors" in line.text):
        page.evaluate(frame, console.url)

    with console.profile.expect_page() as opened:
        page.evaluate("url => { self.held = open(url) }", console.url)
    expect(opened.value.get_by_role("banner")).to_contain_text("Fireyard")
    eventually(lambda: page.evaluate("held.closed"))


def test_a_file_is_downloaded_and_never_shown(platform, console, guest):
    page = console.sign_in()
    with aimed_at(platform), e2b.Sandbox.create() as sandbox:
        sandbox.files.write("page.html", PAGE)
        signed = sandbox.download_url("page.html")
        native = f"{platform.url}/v1/sandboxes/{guest.id}/files?path=/tmp/page.html"
        assert signed.startswith(platform.url)
        page.set_extra_http_headers({"Authorization": f"Bearer {platform.api_key}"})

        for url in (signed, native):
            with page.expect_download() as download:
                page.evaluate("url => { location = url }", url)
            assert download.value.path().read_text() == PAGE
            assert page.url.startswith(console.url)


def test_every_other_reply_on_the_origin_is_confined_too(api):
    for path in ("/v1/identity", "/openapi.json", "/sandboxes", "/console/none.js", "/none"):
        headers = api.get(path).headers
        assert headers["content-security-policy"].startswith("sandbox "), path
        assert "allow-same-origin" not in headers["content-security-policy"]
        assert headers["x-content-type-options"] == "nosniff"


def test_only_the_consoles_own_files_are_served(api):
    for path in ("..%2Fpages.py", "%2e%2e/origin.py", "/etc/passwd", "terminal", "%00"):
        assert api.get(f"/console/{path}").json()["code"] == "not_found", path


def test_the_browser_refuses_markup_and_other_origins_in_the_console(console, port):
    page = console.sign_in()
    attempt = "async () => {{ try {{ {} }} catch (error) {{ return error.name }} }}".format

    assert page.evaluate(attempt("document.body.innerHTML = '<b>'")) == "TypeError"
    assert page.evaluate(attempt(f"await fetch('{port.url}', {{mode: 'no-cors'}})")) == "TypeError"
    assert eventually(lambda: page.title() and console.faults)
    console.faults.clear()
