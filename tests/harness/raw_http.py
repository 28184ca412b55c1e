"""A client that sends exactly the bytes that a test gives it."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

from harness.waiting import PATIENCE_SECONDS


class RawConnection:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    @classmethod
    async def open(cls, url):
        address = urlsplit(url)
        return cls(*await asyncio.open_connection(address.hostname, address.port))

    def send_head(self, request_line, key=None, length=None, **headers):
        """Send a request's head. Underscores in a header's name stand for hyphens."""
        given = {"host": "control", "content_type": "application/json", "content_length": length}
        given |= {"authorization": key and f"Bearer {key}"} | headers
        lines = [f"{n.replace('_', '-')}: {v}\r\n" for n, v in given.items() if v is not None]
        self.writer.write(f"{request_line} HTTP/1.1\r\n{''.join(lines)}\r\n".encode())

    async def read_status(self):
        """Read one response that has a Content-Length, and return its status."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
            self.body = await self.reader.readexactly(int(head.split("-length:")[1].split()[0]))
        return int(head.split()[1])

    async def read_until_closed(self):
        async with asyncio.timeout(PATIENCE_SECONDS):
            with suppress(ConnectionError):
                return await self.reader.read()
        return b""
