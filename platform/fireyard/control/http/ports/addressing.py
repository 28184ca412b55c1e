"""Pure functions that find the port that a request is for, and filter what the guest sees."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from starlette.types import Scope

from fireyard.model.errors import Code, NotFoundError
from fireyard.model.ports import PORT_HEADER, SANDBOX_HEADER, TOKEN_HEADER, TOKEN_PARAMETER
from fireyard.serving.headers import Headers, end_to_end, without

_TOKEN_IS = f"{TOKEN_PARAMETER}=".encode()
_PORT_AND_ID = re.compile(rb"([1-9][0-9]{0,4})-([a-z0-9]{1,64})")
_FORWARDED_ORIGIN = {b"x-forwarded-host", b"x-forwarded-proto", b"x-forwarded-port"}
_KEY_OR_TOKEN = re.compile(rb"(?i:bearer )?(e2b_[0-9a-f]{40}|fy1\.[a-z0-9.]+)")


@dataclass(frozen=True)
class AddressHeaders:
    """The names of the headers with which one API's clients address a port."""

    sandbox: str
    port: str
    token: str
    default_port: int | None = None


NATIVE_HEADERS = AddressHeaders(SANDBOX_HEADER, PORT_HEADER, TOKEN_HEADER)


@dataclass(frozen=True)
class PortRequest:
    """A request for a sandbox's port."""

    sandbox_id: str
    port: int
    is_by_name: bool
    """Whether the host name, `PORT-ID.domain`, addresses the port. Otherwise headers do."""
    scope: Scope
    address_headers: AddressHeaders = NATIVE_HEADERS
    """The headers that address the port, unless the host name does."""
    known_headers: tuple[AddressHeaders, ...] = (NATIVE_HEADERS,)
    """Every API's headers. The guest receives none of them."""
    host_mask: str | None = None
    """The Host header to send to the guest, in which `${PORT}` stands for the port."""
    keeps_host: bool = True
    """Whether the guest may get the host name that the client used."""

    @classmethod
    def recognise(
        cls, scope: Scope, ports_url: str | None, *other_headers: AddressHeaders
    ) -> Self | None:
        """Return the port that a request addresses, or None if the request is for the API.

        A malformed address is an error. The load balancer has routed such a request as a port's,
        so the request must never reach the API.
        """
        headers, known = dict(scope["headers"]), (NATIVE_HEADERS, *other_headers)
        label, used = _label_in_host(scope, ports_url), NATIVE_HEADERS
        is_by_name = label is not None
        if label is None:
            if not (sent := [names for names in known if _key(names.sandbox) in headers]):
                return None
            used = sent[0]
            port = headers.get(_key(used.port), str(used.default_port or "").encode())
            label = port + b"-" + headers[_key(used.sandbox)]
        if not (match := _PORT_AND_ID.fullmatch(label)):
            how = (
                "Use a host name that starts with PORT-SANDBOX_ID"
                if is_by_name
                else f"Send a sandbox's id in {used.sandbox}, and a number in {used.port}"
            )
            raise NotFoundError(Code.PORT_NOT_EXPOSED, f"The port's address is malformed. {how}.")
        return cls(match[2].decode(), int(match[1]), is_by_name, scope, used, known)

    def header(self, name: str) -> bytes:
        """Return the value of a request header, or empty bytes if the header is missing."""
        value: bytes = dict(self.scope["headers"]).get(_key(name), b"")
        return value

    @property
    def token_in_query(self) -> bytes | None:
        """The port token in the query string, if there is one."""
        return next(iter(_tokens(self.scope["query_string"].split(b"&"))), None)

    @property
    def tokens(self) -> list[bytes]:
        """Every port token that the request offers, by header, query string or cookie."""
        given = [self.header(TOKEN_HEADER), self.token_in_query]
        in_cookies = _tokens(self._cookies) if self.is_by_name and self._may_use_cookies else []
        return [*filter(None, given), *in_cookies]

    @property
    def target(self) -> bytes:
        """The path and query, without the token."""
        query = b"&".join(_not_tokens(self.scope["query_string"].split(b"&")))
        return bytes(self.scope["raw_path"]) + (b"?" + query if query else b"")

    @property
    def host(self) -> bytes:
        """The Host header for the guest. Development servers reject unknown hosts."""
        if self.host_mask:
            return self.host_mask.replace("${PORT}", str(self.port)).encode()
        is_kept = self.is_by_name and not self.poses_as_localhost
        return self.header("Host") if is_kept else b"localhost:%d" % self.port

    @property
    def poses_as_localhost(self) -> bool:
        """Whether the port's own origin is replaced. Servers accept any name under .localhost."""
        is_local = _host_name(self.header("Host")).endswith(b".localhost")
        return self.is_by_name and not (self.keeps_host or self.host_mask or is_local)

    @property
    def is_from_a_browser(self) -> bool:
        """Whether the client wants a page, and so follows redirects and keeps cookies."""
        return b"text/html" in self.header("Accept")

    def for_client(self, location: bytes) -> bytes:
        """Return a redirect's target, with the port's own origin instead of localhost."""
        if not self.poses_as_localhost:
            return location
        return _with_origin(location, self.host, b"//" + self.header("Host"))

    @property
    def headers(self) -> Headers:
        """The headers for the guest, without the platform's tokens and keys."""
        hidden = {
            _key(name) for api in self.known_headers for name in (api.sandbox, api.port, api.token)
        }
        kept = without(end_to_end(self.scope["headers"]), {*hidden, b"cookie"})
        if (cookies := _not_tokens(self._cookies)) and not self.is_from_another_sandbox:
            kept.append((b"cookie", b"; ".join(cookies)))
        if self.poses_as_localhost:  # A server compares these headers with Host, to stop CSRF.
            own, local = self.header("Host"), b"http://" + self.host
            kept = [
                (
                    name,
                    _with_origin(value, own, local) if name in (b"origin", b"referer") else value,
                )
                for name, value in without(kept, _FORWARDED_ORIGIN)
            ]
        return [(name, value) for name, value in kept if not _KEY_OR_TOKEN.fullmatch(value)]

    @property
    def is_from_another_sandbox(self) -> bool:
        """Whether another sandbox's page may have made this request, other than by a link.

        All ports are one site to a browser, so SameSite does not keep their cookies apart. Such a
        request therefore carries no cookies, and its response sets none.
        """
        if not self.is_by_name or self._is_navigation:
            return False
        headers = dict(self.scope["headers"])
        source = headers.get(b"origin") or headers.get(b"referer") or b""
        site = headers.get(b"sec-fetch-site")
        if site not in (None, b"same-site"):
            return False
        if b"://" not in source:  # A page can hide its address.
            return site is not None
        label, _, domain = _host_name(source.partition(b"://")[2].partition(b"/")[0]).partition(
            b"."
        )
        is_a_port = domain == _host_name(headers[b"host"]).partition(b".")[2]
        match = _PORT_AND_ID.fullmatch(label)
        return bool(is_a_port and match and match[2].decode() != self.sandbox_id)

    @property
    def _is_navigation(self) -> bool:
        """Whether a browser is loading this address as its page."""
        destination = dict(self.scope["headers"]).get(b"sec-fetch-dest")
        return (self.scope.get("method"), destination) == ("GET", b"document")

    @property
    def _may_use_cookies(self) -> bool:
        """Whether to accept a token cookie. Browsers also send it for other sandboxes' pages."""
        headers = dict(self.scope["headers"])
        if site := headers.get(b"sec-fetch-site"):
            return self._is_navigation or site in (b"same-origin", b"none")
        origin = headers.get(b"origin")
        return bool(origin is None or origin.partition(b"://")[2] == headers.get(b"host"))

    @property
    def _cookies(self) -> list[bytes]:
        lines = [value for name, value in self.scope["headers"] if name == b"cookie"]
        return [cookie.strip() for line in lines for cookie in line.split(b";")]


def port_url(ports_url: str | None, sandbox_id: str, port: int) -> str | None:
    """Return a port's URL, or None if the deployment has no domain for ports."""
    return ports_url and ports_url.rstrip("/").replace("://", f"://{port}-{sandbox_id}.", 1)


def is_under_ports_domain(scope: Scope, ports_url: str | None) -> bool:
    """Return whether the request's origin is a port's own origin, and so is not the API's."""
    return _label_in_host(scope, ports_url) is not None


def _label_in_host(scope: Scope, ports_url: str | None) -> bytes | None:
    host = _host_name(dict(scope["headers"]).get(b"host", b""))
    suffix = f".{urlsplit(ports_url).hostname}".encode() if ports_url else None
    return host.removesuffix(suffix) if suffix and host.endswith(suffix) else None


def _with_origin(url: bytes, host: bytes, origin: bytes) -> bytes:
    """Replace the URL's scheme and host with `origin`, if the URL is for `host`."""
    start = re.match(rb"https?://" + re.escape(host) + rb"(?=[/?#]|$)", url, re.IGNORECASE)
    return origin + url[start.end() :] if start else url


def _key(header_name: str) -> bytes:
    return header_name.lower().encode()


def _host_name(authority: bytes) -> bytes:
    return authority.lower().partition(b":")[0].removesuffix(b".")


def _tokens(pairs: list[bytes]) -> list[bytes]:
    return [pair.removeprefix(_TOKEN_IS) for pair in pairs if pair.startswith(_TOKEN_IS)]


def _not_tokens(pairs: list[bytes]) -> list[bytes]:
    return [pair for pair in pairs if not pair.startswith(_TOKEN_IS)]
