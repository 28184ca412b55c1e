"""Pure functions that validate a request, and rewrite its headers before it is forwarded."""

import re
from dataclasses import replace
from http import HTTPStatus
from ipaddress import IPv6Address
from urllib.parse import unquote_to_bytes, urlsplit

from fireyard.gateway.denial import DenialError
from fireyard.gateway.http.messages import HttpRequest
from fireyard.gateway.http.upstreams import Host
from fireyard.model.destinations import parse_host
from fireyard.model.gateway import CredentialHeader
from fireyard.model.policy_entries import WebRequest
from fireyard.model.request_paths import RequestPath
from fireyard.serving.headers import without

_METHOD = re.compile(rb"[A-Za-z-]{1,32}")
_TARGET = re.compile(rb"/[!-~]*|\*")
_AUTHORITY = re.compile(rb"(\[[0-9A-Fa-f:.]+\]|[0-9A-Za-z._-]+)(?::([0-9]{1,5}))?")
# With these, a front end may serve another host, path or method than the one that was checked.
_OTHER_HOST = {b"forwarded", b"x-forwarded-host", b"x-host", b"x-http-host-override"}
_OTHER_PATH = {b"x-original-url", b"x-original-uri", b"x-rewrite-url", b"x-forwarded-uri"}
_OTHER_METHOD = {
    *(b"x-http-method", b"x-http-method-override"),
    *(b"x-method-override", b"x-forwarded-method"),
}
_OTHER_RESOURCE = _OTHER_PATH | _OTHER_METHOD
_METHOD_PARAMETER = re.compile(rb"(?:^|[&;])[_. +]method=([^&;]*)", re.IGNORECASE)
_ANY_PATH = RequestPath("/..")
_ENCODINGS = {
    *(b"accept-encoding", b"accept-charset"),
    *(b"grpc-accept-encoding", b"sec-websocket-extensions"),
}


def screen(request: HttpRequest, server_name: Host | None, port: int) -> tuple[Host, HttpRequest]:
    """Return the request's host, and the request to forward. Raise `DenialError` if invalid."""
    if request.method.upper() == b"CONNECT":
        raise DenialError("tunnels are not allowed")
    host = _read_authority(request.authority, port)
    if server_name and host != server_name:
        raise DenialError(f"the TLS handshake named {server_name}, and the request {host}")
    target = request.target
    if target.startswith((b"http://", b"https://")) and _TARGET.fullmatch(b"/" + target):
        try:
            url = urlsplit(target)
        except ValueError:
            raise _malformed() from None
        if _read_authority(url.netloc, port) != host:
            raise DenialError("tunnels are not allowed, and the URL names another host")
        target = (url.path or b"/") + (b"?" + url.query if url.query else b"")
    if not (_METHOD.fullmatch(request.method) and _TARGET.fullmatch(target)):
        raise _malformed()
    is_usual_port = port == (443 if server_name else 80) and b":" not in request.authority
    return host, replace(
        request,
        target=target,
        authority=(str(host) if is_usual_port else f"{host}:{port}").encode(),
        headers=without(request.headers, _OTHER_HOST),
    )


def as_rules_see(request: HttpRequest) -> WebRequest:
    """Return every method and path that a server could take a screened request to have."""
    methods = {request.method.decode()}
    path = RequestPath(request.target.partition(b"?")[0].decode())
    for name, value in overrides_of(request):
        if name in _OTHER_PATH:
            path = _ANY_PATH
        else:
            methods.update(part.strip() for part in value.decode("latin-1").upper().split(","))
    return WebRequest(frozenset(methods), path)


def overrides_of(request: HttpRequest) -> list[tuple[bytes, bytes]]:
    """Return the headers and query parameters with which a request names another method or path."""
    names = ((name.lower().replace(b"_", b"-"), value) for name, value in request.headers)
    found = [(name, value) for name, value in names if name in _OTHER_RESOURCE]
    if query := request.target.partition(b"?")[2]:
        found += [(b"_method", it) for it in _METHOD_PARAMETER.findall(unquote_to_bytes(query))]
    return found


def with_credentials(request: HttpRequest, credentials: list[CredentialHeader]) -> HttpRequest:
    """Add the credentials' headers, in place of any that the guest sent."""
    if not credentials:
        return request
    added = [(added.header.encode(), added.content.encode()) for added in credentials]
    unwanted = _OTHER_RESOURCE | {name.lower().replace(b"_", b"-") for name, _ in added}
    return replace(request, headers=[*without(request.headers, unwanted), *added])


def with_readable_reply(request: HttpRequest) -> HttpRequest:
    """Ask the host not to encode its reply, so that a value in the reply can be masked."""
    headers = [*without(request.headers, _ENCODINGS), (b"Accept-Encoding", b"identity")]
    return replace(request, headers=headers)


def _read_authority(authority: bytes, port: int) -> Host:
    match = _AUTHORITY.fullmatch(authority)
    try:
        host = parse_host(match[1].decode() if match else "")
    except ValueError:
        raise DenialError("the Host header is not a valid host", HTTPStatus.BAD_REQUEST) from None
    if isinstance(host, IPv6Address):
        raise DenialError("sandboxes have no IPv6")
    if match and match[2] and int(match[2]) != port:
        raise DenialError(f"the request names port {int(match[2])}, and came to port {port}")
    return host


def _malformed() -> DenialError:
    return DenialError("the method or path is malformed", HTTPStatus.BAD_REQUEST)
