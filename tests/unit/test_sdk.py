"""The SDK's retries, against a scripted HTTP server, and the parity of its two forms."""

import inspect
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import fireyard
from fireyard import Client, RateLimitError, UnavailableError
from fireyard.model.errors import Code

BAD_GATEWAY = (502, b"<html>Bad Gateway</html>")
GATEWAY_TIMEOUT = (504, b"")
CLOSED_CONNECTION = None
SUCCESS = (204, b"")
UNREPEATABLE_CALLS = {
    "create_key": lambda client: client.create_key("ci"),
    "create_project": lambda client: client.create_project("web"),
    "create_organisation": lambda client: client.create_organisation("acme"),
    "roll": lambda client: client.fleet.roll(),
    "rotate": lambda client: client.fleet.rotate("token-seed"),
}


def problem(error):
    return error.status, error.to_problem().model_dump_json().encode()


LOST_COMMIT = problem(UnavailableError(Code.DATABASE_UNAVAILABLE, "The connection was lost."))
RATE_LIMITED = problem(RateLimitError(Code.RATE_LIMITED, "Too many requests."))


class ScriptedHandler(BaseHTTPRequestHandler):
    def reply(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.idempotency_keys.append(self.headers["idempotency-key"])
        time.sleep(self.server.delay_seconds)
        if reply := self.server.replies.pop(0):
            self.send_response(reply[0])
            self.end_headers()
            self.wfile.write(reply[1])

    do_POST = do_DELETE = reply  # noqa: N815


@pytest.fixture
def server():
    """A server that gives `replies` in order, and records each request's idempotency key."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.idempotency_keys, server.delay_seconds = [], 0
        server.client = Client(f"http://127.0.0.1:{server.server_port}", "key")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", UNREPEATABLE_CALLS)
def test_a_call_that_may_have_taken_effect_is_not_repeated(server, name):
    for reply in (BAD_GATEWAY, GATEWAY_TIMEOUT, LOST_COMMIT, CLOSED_CONNECTION):
        server.replies = [reply, SUCCESS]

        with pytest.raises(UnavailableError, match="may have taken effect"):
            UNREPEATABLE_CALLS[name](server.client)

        assert server.replies == [SUCCESS]


def test_a_call_that_was_rate_limited_is_sent_again(server):
    server.replies = [RATE_LIMITED, BAD_GATEWAY]

    with pytest.raises(UnavailableError, match="502"):
        server.client.create_key("ci")

    assert server.replies == []


@pytest.mark.parametrize("reply", [BAD_GATEWAY, LOST_COMMIT, CLOSED_CONNECTION])
def test_a_repeatable_call_is_retried_with_the_same_idempotency_key(server, reply):
    server.replies = [reply, SUCCESS]

    server.client.delete_checkpoint("one")

    first, second = server.idempotency_keys
    assert first == second


def test_a_long_operation_is_awaited_through_several_timeouts(server):
    server.replies, server.delay_seconds = [GATEWAY_TIMEOUT, GATEWAY_TIMEOUT, SUCCESS], 0.25
    client = Client(f"http://127.0.0.1:{server.server_port}", "key", retry_seconds=0.2)

    client.delete_checkpoint("one")

    assert server.replies == []


def parameters_by_method(kind):
    return {
        name: [(item.name, item.kind, item.default) for item in signature.parameters.values()]
        for name, method in inspect.getmembers(kind, inspect.isroutine)
        if not name.startswith("_") and (signature := inspect.signature(method))
    }


@pytest.mark.parametrize("name", [name for name in fireyard.client.__all__ if "Async" in name])
def test_the_blocking_sdk_has_the_same_methods_as_the_asyncio_sdk(name):
    asyncio_class = getattr(fireyard, name)
    blocking_class = getattr(fireyard, name.removeprefix("Async"))

    assert parameters_by_method(blocking_class) == parameters_by_method(asyncio_class)
