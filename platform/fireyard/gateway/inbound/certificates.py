"""The certificates that the gateway presents to guests when it terminates their TLS."""

import ssl
import weakref
from collections import OrderedDict
from datetime import date, timedelta
from ipaddress import IPv4Address

from fireyard.gateway.quotas.memory import MemoryAccount
from fireyard.model import limits
from fireyard.model.gateway import HostCa
from fireyard.serving.certificates import Issuer, new_private_key
from fireyard.serving.tls import load_identity

_LIFETIME = timedelta(days=30)
_CACHED_PER_SANDBOX = 32
_CONTEXT_BYTES = 18 * limits.KIB


class CertificateIssuer:
    """Issues a certificate for any name, signed by this host's intermediate egress CA."""

    def __init__(self, ca: HostCa) -> None:
        self._issuer = Issuer.load(ca.certificate, ca.private_key)
        self._key = new_private_key()

    def make_context(self, host: str | IPv4Address, offers_http2: bool) -> ssl.SSLContext:
        """Return a TLS server context with a new certificate for `host`."""
        certificate = self._issuer.certify(host, self._key.public_key(), lifetime=_LIFETIME)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        # With so little latency, TLS 1.3's tickets arrive just as a client writes its request. That
        # can hang a client that reads on another thread, as the blocking `websockets` client does.
        context.num_tickets = 0
        context.set_alpn_protocols(["h2", "http/1.1"] if offers_http2 else ["http/1.1"])
        load_identity(context, self._key, certificate + self._issuer.certificate)
        return context


class TlsContextCache:
    """The TLS contexts that one sandbox used last. They count against the sandbox's memory."""

    def __init__(self, memory: MemoryAccount) -> None:
        self._memory = memory
        self._contexts: OrderedDict[object, ssl.SSLContext] = OrderedDict()

    def context_for(
        self, issuer: CertificateIssuer, host: str | IPv4Address, offers_http2: bool
    ) -> ssl.SSLContext:
        """Return the cached TLS server context for `host`, or make a new context."""
        key = (issuer, host, offers_http2, date.today())
        if key not in self._contexts:
            context = issuer.make_context(host, offers_http2)
            # A connection keeps its context after the cache has dropped it.
            weakref.finalize(context, self._memory.claim(_CONTEXT_BYTES).release)
            self._contexts[key] = context
            if len(self._contexts) > _CACHED_PER_SANDBOX:
                self._contexts.popitem(last=False)
        self._contexts.move_to_end(key)
        return self._contexts[key]
