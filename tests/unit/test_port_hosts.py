"""What a server behind a ports domain is told about its own name."""

from dataclasses import replace

import pytest

from fireyard.control.http.ports.addressing import PortRequest
from fireyard.control.http.ports.http import response_headers

OWN = "5173-abc.ports.example.com"


def request_to(host=OWN, keeps_host=False, **headers):
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    scope = {"headers": [(b"host", host.encode()), *pairs], "method": "POST"}
    found = PortRequest.recognise(scope, f"https://{host.partition('.')[2]}")
    return replace(found, keeps_host=keeps_host)


def test_the_ports_own_origin_becomes_localhost_and_back():
    request = request_to(
        origin=f"https://{OWN}", referer=f"https://{OWN}/a?b", x_forwarded_proto="https"
    )
    redirect = [(b"Location", b"http://localhost:5173/login")]

    assert request.host == b"localhost:5173"
    assert dict(request.headers) == {
        b"origin": b"http://localhost:5173",
        b"referer": b"http://localhost:5173/a?b",
    }
    assert response_headers(request, 302, redirect) == [(b"Location", f"//{OWN}/login".encode())]


@pytest.mark.parametrize("origin", ["https://evil.test", f"https://{OWN}.evil.test", "null"])
def test_another_origin_is_left_for_the_server_to_refuse(origin):
    assert dict(request_to(origin=origin).headers)[b"origin"] == origin.encode()


def test_the_name_is_kept_on_request_and_under_localhost():
    assert request_to(keeps_host=True).host == OWN.encode()
    assert request_to("5173-abc.localhost:7720").host == b"5173-abc.localhost:7720"
