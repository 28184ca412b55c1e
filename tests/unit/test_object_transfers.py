"""Transfers to and from a server that speaks enough of S3, and is slow in chosen ways."""

import io
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fireyard.model import limits
from fireyard.objects.folder import FolderStore
from fireyard.objects.s3 import S3Store
from harness.bucket import CREDENTIALS

CONTENT = random.Random(1).randbytes(2 * limits.MIB)
STEP = 256 * limits.KIB


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(CONTENT) - start))
        self.send_header("ETag", '"one"')
        self.end_headers()
        self.behave(start)

    def do_PUT(self):
        self.behave(None)

    def behave(self, start):
        self.close_connection = True
        with suppress(OSError):
            self.server.behaviour(self, start)

    def trickle(self, *_):
        while not self.server.ended.wait(0.02):
            self.wfile.write(b"H")

    def hang(self, *_):
        self.server.ended.wait()

    def accept(self, *_):
        self.server.received = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ended = threading.Event()
        endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        for name, value in (CREDENTIALS | endpoint | {"AWS_MAX_ATTEMPTS": "1"}).items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def bucket(stall_seconds):
    return S3Store("bucket", 5 * limits.MIB, stall_seconds)


@pytest.mark.parametrize("behaviour", [Handler.trickle, Handler.hang])
def test_a_transfer_that_trickles_or_hangs_fails(server, behaviour):
    server.behaviour, store = behaviour, bucket(0.2)

    with (
        pytest.raises(OSError, match=r"s3://bucket/key: .* no progress"),
        store.open("key") as data,
    ):
        data.read()
    with pytest.raises(OSError, match=r"s3://bucket/key: .* no progress"):
        store.put("key", io.BytesIO(CONTENT))


def test_a_download_continues_from_where_its_connection_broke(server):
    def send_a_little(handler, start):
        assert not start or handler.headers["If-Match"] == '"one"'
        handler.wfile.write(CONTENT[start : start + STEP + 1000])

    server.behaviour = send_a_little

    with bucket(60).open("key") as data:
        assert data.read() == CONTENT


def test_a_download_that_makes_progress_may_take_longer_than_the_limit(server):
    def send_slowly(handler, start):
        for offset in range(start, len(CONTENT), STEP):
            time.sleep(0.15)
            handler.wfile.write(CONTENT[offset : offset + STEP])

    server.behaviour = send_slowly

    with bucket(1).open("key") as data:
        assert data.read() == CONTENT


def test_an_upload_may_wait_for_its_source_longer_than_the_limit(server):
    class SlowSource(io.BytesIO):
        def read(self, size=-1):
            time.sleep(0 if self.tell() else 1.3)
            return super().read(size)

    server.behaviour = Handler.accept

    bucket(1).put("key", SlowSource(CONTENT))

    assert server.received == CONTENT


def test_two_hosts_can_write_the_same_object_to_a_folder_at_once(tmp_path):
    store = FolderStore(tmp_path)

    def put_and_read(_):
        store.put("bases/shared", io.BytesIO(CONTENT))
        with store.open("bases/shared") as data:
            return data.read() == CONTENT

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(put_and_read, range(12)))
    assert [path.name for path in (tmp_path / "bases").iterdir()] == ["shared"]
