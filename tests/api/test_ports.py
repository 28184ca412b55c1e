import hashlib
import json
import os
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from fireyard.model import limits
from harness.guest_python import install_packages
from harness.http import assert_problem
from harness.waiting import PATIENCE_SECONDS, eventually

SERVER = r"""
import hashlib, json, socket, threading, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from websockets.sync.server import serve

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Set-Cookie", "a=1")
        self.send_header("Set-Cookie", "b=2; Domain=localhost")
        if self.path == "/short":
            self.send_header("Content-Length", "9999")
        self.end_headers()
        if self.path == "/ticks":
            try:
                while self.wfile.write(b"tick\n"):
                    time.sleep(0.1)
            finally:
                open("/tmp/left", "w")
        self.wfile.write(json.dumps({"path": self.path, **self.headers}).encode())

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.end_headers()
        self.wfile.write(body[::-1])

    def log_message(self, *_):
        pass

class Server(ThreadingHTTPServer):
    request_queue_size = 256

class Server6(Server):
    address_family = socket.AF_INET6

def echo(websocket):
    for message in websocket:
        websocket.close(4001, "asked") if message == "close" else websocket.send(message)

for server in (
    Server(("127.0.0.1", 8000), Handler),
    Server6(("::1", 8001), Handler),
    serve(echo, "127.0.0.1", 8002, subprotocols=["chat"]),
):
    threading.Thread(target=server.serve_forever).start()
open("/tmp/ready", "w")
"""


def serving(box):
    box.start([*install_packages(box, "websockets"), SERVER])
    eventually(lambda: box.files.exists("/tmp/ready"))
    return box


@pytest.fixture(scope="module")
def server(platform):
    with platform.create() as box:
        yield serving(box)


@pytest.fixture
def outside(platform):
    """A client with no API key."""
    with httpx.Client(base_url=platform.url, timeout=PATIENCE_SECONDS, trust_env=False) as client:
        yield client


def by_name(exposed):
    return {"Host": exposed.url.removeprefix("http://")}


@pytest.mark.parametrize("port", [8000, 8001])
def test_a_server_bound_only_to_loopback_is_reached_by_header_and_by_name(server, outside, port):
    exposed = server.ports.expose(port, public=True)

    for headers in (exposed.headers, by_name(exposed)):
        reply = outside.get("/v1/sandboxes/a%2Fb?x=%20&y", headers=headers)

        assert reply.json()["path"] == "/v1/sandboxes/a%2Fb?x=%20&y"
        assert reply.headers.get_list("set-cookie") == ["a=1", "b=2"]


def test_a_server_gets_header_names_in_the_conventional_case(server, outside):
    exposed = server.ports.expose(8000, public=True)

    seen = outside.get("/", headers={"x-e2b-trace": "aB", **exposed.headers}).json()

    assert (seen["Host"], seen["X-E2b-Trace"]) == ("localhost:8000", "aB")


def test_a_port_is_private_unless_made_public_and_its_token_never_reaches_the_guest(
    platform, server, outside
):
    server.ports.close(8000)
    address = {"Fireyard-Sandbox": server.id, "Fireyard-Port": "8000"}
    assert_problem(outside.get("/healthz", headers=address), 404, "port_not_exposed")
    exposed, neighbour = server.ports.expose(8000), server.ports.expose(8003)

    for wrong in ({}, {"Fireyard-Port-Token": neighbour.token}):
        assert_problem(outside.get("/", headers=address | wrong), 403, "forbidden")
    seen = outside.get(
        "/", headers=exposed.headers | {"Authorization": f"Bearer {platform.api_key}"}
    )
    assert (seen.status_code, exposed.token in seen.text, platform.api_key in seen.text) == (
        200,
        False,
        False,
    )

    assert server.ports.expose(8000) == exposed
    server.ports.close(8000)
    assert server.ports.expose(8000).token != exposed.token
    assert_problem(outside.get("/", headers=exposed.headers), 403, "forbidden")


def test_a_link_turns_its_token_into_a_cookie_that_other_pages_cannot_use(
    platform, server, outside
):
    link = httpx.URL(platform.cli("sandbox", "expose", server.id, 8000).stdout.strip())
    host = {"Host": link.netloc.decode()}

    opened = outside.get(f"/page?{link.query.decode()}&a=1", headers=host | {"Accept": "text/html"})

    assert (opened.status_code, opened.headers["location"]) == (303, "/page?a=1")
    assert "HttpOnly" in opened.headers["set-cookie"]
    browser = host | {"Cookie": f"mine=1; {opened.headers['set-cookie'].partition(';')[0]}"}
    assert outside.get("/page", headers=browser).json()["Cookie"] == "mine=1"
    for elsewhere in ({"Origin": "http://80-other.localhost"}, {"Sec-Fetch-Site": "same-site"}):
        assert_problem(outside.get("/page", headers=browser | elsewhere), 403, "forbidden")
    own_form = {"Origin": "null", "Sec-Fetch-Site": "same-origin"}
    planted = {"Cookie": f"fireyard_token=planted; {browser['Cookie']}"}
    assert outside.get("/page", headers=browser | own_form | planted).status_code == 200
    assert str(link) in platform.cli("sandbox", "ports", server.id).stdout


@pytest.mark.parametrize("client", ["python", pytest.param("node", marks=pytest.mark.slow)])
def test_a_link_works_in_a_client_with_no_dns_and_no_cookies(server, client):
    link = server.ports.expose(8000).link
    fetch = "fetch(process.argv[1]).then(reply => reply.text()).then(console.log)"

    if client == "python":
        body = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(link).read()
    else:
        body = subprocess.check_output(["node", "-e", fetch, link])

    assert json.loads(body)["path"] == "/"


def test_bodies_of_any_size_pass_and_a_cut_one_is_an_error(server, outside):
    headers, body = server.ports.expose(8000).headers, os.urandom(3 * limits.BODY_BYTES)

    reply = outside.put("/", headers=headers, content=body)

    assert hashlib.sha256(reply.content).digest() == hashlib.sha256(body[::-1]).digest()
    with pytest.raises(httpx.RemoteProtocolError):
        outside.get("/short", headers=headers)


@pytest.mark.slow
def test_a_stream_outlasts_its_worker_and_ends_when_the_port_is_closed(platform, server, outside):
    with outside.stream("GET", "/ticks", headers=server.ports.expose(8000).headers) as reply:
        lines = reply.iter_lines()
        assert next(lines) == "tick"
        platform.kill("worker-1")
        server.run("true")
        assert {next(lines) for _ in range(20)} == {"tick"}
        server.ports.close(8000)
        with pytest.raises(httpx.RemoteProtocolError):
            list(lines)

    eventually(lambda: server.files.exists("/tmp/left"))


@pytest.mark.slow
def test_more_requests_than_the_cap_wait_their_turn(spare_platform):
    """An emulated guest may need longer for so many than the shared platform lets them wait."""
    platform = spare_platform(pools="{}", worker_outage_seconds=PATIENCE_SECONDS)
    platform.up()
    headers = serving(platform.create()).ports.expose(8000).headers
    count = limits.PORT_CONNECTIONS + 10
    outside = httpx.Client(base_url=platform.url, timeout=2 * PATIENCE_SECONDS, trust_env=False)

    with outside, ThreadPoolExecutor(count) as threads:
        replies = list(threads.map(lambda n: outside.get(f"/{n}", headers=headers), range(count)))

    assert [reply.text for reply in replies if reply.is_error] == []
    assert [reply.json()["path"] for reply in replies] == [f"/{n}" for n in range(count)]


def test_a_websocket_carries_messages_its_subprotocol_and_its_close(platform, server):
    exposed = server.ports.expose(8002)

    def dial(query="", **options):
        connection = socket.create_connection(("127.0.0.1", platform.port))
        url = f"{exposed.url.replace('http', 'ws')}/{query}"
        return connect(url, sock=connection, open_timeout=PATIENCE_SECONDS, **options)

    with dial(f"?fireyard_token={exposed.token}", subprotocols=["other", "chat"]) as websocket:
        for message in ("€" * 10, os.urandom(600_000), ""):
            websocket.send(message)
            assert websocket.recv() == message
        websocket.send("close")
        with pytest.raises(ConnectionClosed, match=r"4001.*asked"):
            websocket.recv()
        assert websocket.subprotocol == "chat"
    with pytest.raises(InvalidStatus, match="403"):
        dial()
    with pytest.raises(InvalidStatus, match="400"):  # The guest's own refusal.
        dial(f"?fireyard_token={exposed.token}", subprotocols=["other"])


def test_what_cannot_be_reached_says_why(api, server, outside):
    server.start("echo not HTTP | /.fireyard/busybox nc -l -p 8005")
    silent, babbling = (server.ports.expose(port).headers for port in (8004, 8005))

    assert (
        "Nothing"
        in assert_problem(outside.get("/", headers=silent), 502, "port_not_answering")["detail"]
    )
    eventually(lambda: "did not answer in HTTP" in outside.get("/", headers=babbling).text)
    for headers in ({"Fireyard-Sandbox": ""}, {"Host": "api.localhost"}):
        assert_problem(outside.get("/metrics", headers=headers), 404, "port_not_exposed")
    assert_problem(api.put(f"/v1/sandboxes/{server.id}/ports/0"), 400, "invalid_request", "port")
