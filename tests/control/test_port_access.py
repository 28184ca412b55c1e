"""Who reaches an exposed port, and with which cookies."""

import pytest

from fireyard import InvalidRequestError
from fireyard.control.http.ports.addressing import PortRequest
from fireyard.control.http.ports.exposure import INTERPRETER_PORT
from fireyard.control.http.ports.http import response_headers


async def test_the_interpreters_port_always_needs_a_token(control):
    box = await control.create()
    with pytest.raises(InvalidRequestError, match="cannot be public"):
        await box.ports.expose(INTERPRETER_PORT, public=True)

    await box.ports.expose(INTERPRETER_PORT)
    await control.database.value("UPDATE exposed_ports SET is_public = true")  # An older release.

    (exposed,) = [port async for port in box.ports.list()]
    address = {"Fireyard-Sandbox": box.id, "Fireyard-Port": str(INTERPRETER_PORT)}
    assert (exposed.public, bool(exposed.token)) == (False, True)
    assert (await control.http.post("/execute", headers=address)).status_code == 403


def request_with(method="POST", **headers):
    headers = {"host": "80-mine.ports.test:7720", "cookie": "session=1"} | headers
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return PortRequest.recognise({"method": method, "headers": pairs}, "http://ports.test:7720")


@pytest.mark.parametrize(
    ("method", "headers", "has_cookies"),
    [
        ("POST", {}, True),
        ("POST", {"sec_fetch_site": "same-origin", "origin": "null"}, True),
        ("POST", {"sec_fetch_site": "same-site", "origin": "http://81-mine.ports.test:7720"}, True),
        ("GET", {"sec_fetch_site": "same-site", "referer": "http://app.ports.test/a"}, True),
        ("GET", {"sec_fetch_site": "same-site", "sec_fetch_dest": "document"}, True),
        ("POST", {"sec_fetch_site": "same-site", "origin": "http://80-other.ports.test"}, False),
        ("POST", {"sec_fetch_site": "same-site", "sec_fetch_dest": "document"}, False),
        ("POST", {"sec_fetch_site": "same-site", "origin": "null"}, False),
        ("GET", {"sec_fetch_site": "same-site", "sec_fetch_dest": "script"}, False),
        (None, {"origin": "http://80-other.ports.test:7720"}, False),
    ],
)
def test_another_sandboxs_page_neither_sends_nor_sets_a_ports_cookies(method, headers, has_cookies):
    request = request_with(method, **headers)

    reply = response_headers(request, 200, [(b"Set-Cookie", b"session=2")])

    assert (b"cookie" in dict(request.headers), bool(reply)) == (has_cookies, has_cookies)


@pytest.mark.parametrize(
    ("asked", "passed"), [(b'"cookies", "cache"', b'"cache"'), (b'"*"', b'"cache", "storage"')]
)
def test_a_port_cannot_clear_other_ports_cookies(asked, passed):
    reply = response_headers(request_with(), 200, [(b"Clear-Site-Data", asked)])

    assert [value for _, value in reply] == [passed]
