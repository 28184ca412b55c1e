"""The certificates under which the gateway answers guests."""

import ssl
from datetime import date, timedelta
from functools import lru_cache
from ipaddress import IPv4Address

from fireyard.model.gateway import HostAuthority
from fireyard.serving.certificates import Issuer, new_private_key
from fireyard.serving.tls import load_identity

_LIFETIME = timedelta(days=30)
_CACHED = 2048


class Identities:
    def __init__(self, authority: HostAuthority) -> None:
        self._issuer = Issuer.load(authority.certificate, authority.private_key)
        self._key = new_private_key()
        self._cached = lru_cache(_CACHED)(self._make)

    def context_for(self, host: str | IPv4Address, offers_http2: bool) -> ssl.SSLContext:
        return self._cached(host, offers_http2, date.today())

    def _make(self, host: str | IPv4Address, offers_http2: bool, _day: date) -> ssl.SSLContext:
        certificate = self._issuer.certify(host, self._key.public_key(), lifetime=_LIFETIME)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        # From so near, TLS 1.3's tickets arrive just as a client writes its request. That can hang
        # one that reads on another thread, as the blocking client of `websockets` does.
        context.num_tickets = 0
        context.set_alpn_protocols(["h2", "http/1.1"] if offers_http2 else ["http/1.1"])
        load_identity(context, self._key, certificate + self._issuer.certificate)
        return context
