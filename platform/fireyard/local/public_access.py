"""How other machines reach a platform on one server: its TLS listener and its public URLs."""

import re
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from fireyard.model.connection import DEFAULT_TLS_PORT, is_loopback
from fireyard.model.fields import Model
from fireyard.system.programs import HostError

Address = IPv4Address | IPv6Address

_HTTPS_PORT = 443
_HOST_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9][a-z0-9-]{0,62}\.)*(?!\d+$)[a-z0-9][a-z0-9-]{0,62}")


class Listener(Model):
    """The address and port on which the control plane serves TLS."""

    address: str
    port: int


class PublicAccess(Model):
    """The URLs that clients use, and the listener behind those URLs."""

    url: str
    ports_url: str | None
    """None if `url` has an IP address, which cannot take the prefix `PORT-ID.`."""
    listener: Listener | None
    """None if the operator's own proxy terminates TLS."""

    @property
    def host(self) -> str:
        """The host name or IP address in the public URL."""
        return urlsplit(self.url).hostname or ""

    @property
    def certificate_names(self) -> list[str]:
        """The API's host, and the wildcard for exposed ports if they use TLS."""
        ports = urlsplit(self.ports_url or "")
        return [self.host, *([f"*.{ports.hostname}"] if ports.scheme == "https" else [])]

    @property
    def is_beyond_loopback(self) -> bool:
        """Whether the platform is meant for other machines."""
        hosts = [self.host, *([self.listener.address] if self.listener else [])]
        return not all(map(is_loopback, hosts))


def plan_public_access(
    listen: str | None, public_url: str | None, ports_url: str | None, http_port: int
) -> PublicAccess | None:
    """Derive the listener and the URLs from the settings. Return None for a loopback platform."""
    url = _parse_public_url(public_url) if public_url else None
    listener = None
    if listen:
        address, port = _parse_listen(listen)
        port = port or ((urlsplit(url).port or _HTTPS_PORT) if url else DEFAULT_TLS_PORT)
        if port == http_port and (address.is_unspecified or str(address) == "127.0.0.1"):
            raise HostError(
                f"TLS cannot use port {port}, because the platform serves plain HTTP on "
                f"127.0.0.1:{port}. Give TLS another port, such as {DEFAULT_TLS_PORT}, or change "
                "--port (FIREYARD_PORT)."
            )
        if address.is_unspecified and not url:
            raise HostError(
                f"Listening on {address} needs the URL that clients use. Also set --public-url "
                "(FIREYARD_PUBLIC_URL), for example to https://fireyard.example.com."
            )
        listener = Listener(address=str(address), port=port)
        url = url or _https_url(str(address), port)
    if url is None:
        return None
    host = urlsplit(url).hostname or ""
    if ports_url:
        _check_ports_url(ports_url, host)
    default_ports_url = None if as_address(host) else url
    return PublicAccess(url=url, ports_url=ports_url or default_ports_url, listener=listener)


def as_address(host: str) -> Address | None:
    """Return the host as an IP address, or None if the host is a name."""
    try:
        return ip_address(host)
    except ValueError:
        return None


def _parse_listen(text: str) -> tuple[Address, int | None]:
    if address := as_address(text):
        return address, None
    with suppress(ValueError):
        parts = urlsplit(f"//{text}")
        if parts.netloc == text and "@" not in text and parts.port != 0:
            return ip_address(parts.hostname or ""), parts.port
    raise HostError(
        f"--listen (FIREYARD_LISTEN) is {text!r}. Give an IP address of this machine and, "
        "optionally, a port from 1 to 65535, such as 0.0.0.0, 192.0.2.7:8443 or [::]:8443."
    )


def _parse_public_url(text: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(text.rstrip("/"))
        host = parts.hostname or ""
        address = as_address(host)
        has_host = not address.is_unspecified if address else _HOST_NAME.fullmatch(host)
        has_more = parts.path or parts.query or parts.fragment or "@" in parts.netloc
        if parts.scheme == "https" and has_host and not has_more and parts.port != 0:
            return _https_url(host, parts.port or _HTTPS_PORT)
    raise HostError(
        "--public-url (FIREYARD_PUBLIC_URL) must be https://HOST or https://HOST:PORT, with no "
        "path. HOST is the server's IP address, or its ASCII name of at most 253 characters."
    )


def _check_ports_url(ports_url: str, api_host: str) -> None:
    domain = ""
    with suppress(ValueError):
        domain = urlsplit(ports_url).hostname or ""
    if not _HOST_NAME.fullmatch(domain):
        raise HostError("FIREYARD_PORTS_URL needs a host name, as in https://ports.example.com.")
    if api_host.endswith(f".{domain}"):
        raise HostError(
            f"FIREYARD_PORTS_URL reserves every name under {domain} for exposed ports, which "
            f"includes the API's name, {api_host}. Use another domain, such as ports.{domain}."
        )


def _https_url(host: str, port: int) -> str:
    bracketed = f"[{host}]" if ":" in host else host
    return f"https://{bracketed}" if port == _HTTPS_PORT else f"https://{bracketed}:{port}"
