"""The origin: an HTTPS server, and a DNS server that resolves every name to that server."""

import asyncio
import ssl
import sys
from pathlib import Path

import dns.message
import dns.rrset
import uvloop
from aiohttp import web

from fireyard.model import limits
from fireyard.serving.certificates import Issuer, new_private_key
from fireyard.serving.tls import load_identity

NAME, ADDRESS, PORT = "origin.test", "198.51.100.2", 443
BULK_MIB = 100

_PAGE = b"x" * limits.KIB
_BLOCK = b"x" * limits.MIB


async def _page(request: web.Request) -> web.Response:
    return web.Response(body=_PAGE)


async def _bulk(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse()
    response.content_length = BULK_MIB * len(_BLOCK)
    await response.prepare(request)
    for _ in range(BULK_MIB):
        await response.write(_BLOCK)
    return response


class _NameServer(asyncio.DatagramProtocol):
    transport: asyncio.DatagramTransport

    def datagram_received(self, data: bytes, client: tuple[str, int]) -> None:
        reply = dns.message.make_response(dns.message.from_wire(data))
        reply.answer.append(dns.rrset.from_text(f"{NAME}.", 3600, "IN", "A", ADDRESS))
        self.transport.sendto(reply.to_wire(), client)


async def _serve(ca_file: str) -> None:
    ca, key = Issuer.new_root("Benchmark", new_private_key()), new_private_key()
    Path(ca_file).write_text(ca.certificate)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    load_identity(tls, key, ca.certify(NAME, key.public_key()))
    loop = asyncio.get_running_loop()
    transport, names = await loop.create_datagram_endpoint(_NameServer, (ADDRESS, 53))
    names.transport = transport
    app = web.Application()
    app.add_routes([web.get("/page", _page), web.get("/bulk", _bulk)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, ADDRESS, PORT, ssl_context=tls).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(_serve(*sys.argv[1:]))
