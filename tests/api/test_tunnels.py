"""TCP in both directions, and OpenSSH's own clients."""

import hashlib
import os
import shlex
import signal
import socket
import subprocess
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from fireyard import ConflictError
from harness.waiting import PATIENCE_SECONDS, eventually

# It answers only after the client has closed its half of the connection.
HASHER = """
import hashlib, socketserver
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        data = self.rfile.read()
        self.wfile.write(hashlib.sha256(data).hexdigest().encode() + data)
server = socketserver.ThreadingTCPServer(("127.0.0.1", 7001), Handler)
open("/tmp/hashing", "w")
server.serve_forever()
"""


def exchange(port, data):
    with socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


@contextmanager
def local_server(body):
    """An HTTP server on this machine's loopback, which no network policy can allow."""

    def serve():
        while True:
            try:
                connection, _ = listener.accept()
            except OSError:
                return
            with connection:
                connection.recv(1 << 16)
                connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + body)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def hasher(shared_box):
    shared_box.start(["python", "-c", HASHER])
    eventually(lambda: shared_box.files.exists("/tmp/hashing"))
    return shared_box


def test_a_forward_carries_concurrent_connections_and_their_half_closes(hasher):
    payloads = [os.urandom(size) for size in (0, 1, 1_500_000, 70_000)]

    with hasher.ports.forward(7001) as port, ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda data: exchange(port, data), payloads))

    assert replies == [hashlib.sha256(data).hexdigest().encode() + data for data in payloads]
    with pytest.raises(ConnectionRefusedError):
        exchange(port, b"")


def test_a_connection_that_fails_is_reset_and_explained(hasher, caplog):
    with hasher.ports.forward(7002) as port, pytest.raises(ConnectionResetError):
        exchange(port, b"")

    eventually(lambda: "Nothing in the sandbox listens on port 7002" in caplog.text)


def test_a_sandbox_with_no_network_reaches_the_callers_server_only_during_the_block(hasher):
    body, fetch = os.urandom(600_000), "curl -s localhost:7003 | sha256sum"

    with local_server(body) as port, hasher.ports.reverse(7003, local_port=port):
        assert hasher.run(f"{fetch}; {fetch}").stdout.count(hashlib.sha256(body).hexdigest()) == 2

    eventually(lambda: hasher.run("curl -s localhost:7003").exit_code == 7)
    with pytest.raises(ConflictError, match="Address already in use"), hasher.ports.reverse(7001):
        pass


@pytest.mark.parametrize(
    ("route", "is_own_key", "status"),
    [
        ("connect?port=7001", False, 404),
        ("listen?port=7004", False, 404),
        ("connect?port=70000", True, 400),
        ("connect?port=7001&address=example.test", True, 400),
    ],
)
def test_a_tunnel_needs_access_and_a_valid_address(platform, hasher, route, is_own_key, status):
    key = platform.api_key if is_own_key else platform.new_tenant(route[:6]).key
    url = f"ws://127.0.0.1:{platform.port}/v1/sandboxes/{hasher.id}/tunnels/{route}"

    def status_with(**headers):
        with pytest.raises(InvalidStatus) as denied:
            connect(url, additional_headers=headers, proxy=None)
        return denied.value.response.status_code

    assert (status_with(), status_with(Authorization=f"Bearer {key}")) == (401, status)


@pytest.mark.slow
def test_the_cli_forwards_both_ways_across_a_restart_of_control(platform, box):
    box.start("echo page >index.html; python -m http.server 8000")
    eventually(lambda: box.run("curl -s localhost:8000").exit_code == 0)
    with local_server(b"model") as port:
        command = [*platform.program, "sandbox", "forward", box.id, "-L0:8000", f"-R9000:{port}"]
        with subprocess.Popen(command, env=platform.env, stdout=subprocess.PIPE, text=True) as cli:
            try:
                url, _ = f"http://{cli.stdout.readline().split()[0]}", cli.stdout.readline()
                assert urllib.request.urlopen(url).read() == b"page\n"
                assert box.run("curl -s localhost:9000").stdout == "model"

                platform.kill("control")

                assert urllib.request.urlopen(url).read() == b"page\n"
                eventually(lambda: box.run("curl -sm 5 localhost:9000").stdout == "model")
            finally:
                cli.send_signal(signal.SIGTERM)

    assert cli.returncode == 0
    assert "listen_for_tunnels" in platform.cli("audit").stdout


@pytest.mark.slow
def test_ssh_scp_and_rsync_work(platform, tmp_path):
    home = {"XDG_CONFIG_HOME": str(tmp_path / "a config")}
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/data").write_bytes(data := os.urandom(300_000))
    (tmp_path / "config").write_text(platform.cli("sandbox", "ssh-config", env=home).stdout)

    def run(*command):
        subprocess.run(command, env=platform.env | home, cwd=tmp_path, check=True)

    with platform.create(env={"NOTE": "it's $set\ntwice"}) as box:

        def ssh(*words, user=(), **options):
            return platform.cli("sandbox", "ssh", *user, box.id, *words, env=home, **options)

        done = ssh('echo "$NOTE"; whoami; cat; exit 3', input="in\n", check=False)
        assert (done.stdout, done.returncode) == ("it's $set\ntwice\nuser\nin\n", 3), done.stderr
        assert ssh("whoami", user=("-u", "root")).stdout == "root\n"
        assert "/dev/pts/" in ssh("-tt", input="tty; exit\n").stdout

        remote_shell = shlex.join([*platform.program, "sandbox", "ssh"])
        run("rsync", "-a", "-e", remote_shell, "tree/", f"{box.id}:synced")
        run("scp", "-F", "config", f"{box.id}.fireyard:synced/data", "back")

        assert (tmp_path / "back").read_bytes() == data
        eventually(lambda: box.run("ls -A /tmp").stdout == "")
