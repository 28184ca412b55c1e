"""A real S3-compatible server, behind a gate that a test can hold or shut."""

import asyncio
import socket
from contextlib import contextmanager, suppress

import boto3

from harness import servers
from harness.platform import free_port
from harness.sealed import in_background

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "minioadmin",
    "AWS_SECRET_ACCESS_KEY": "minioadmin",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextmanager
def minio(folder):
    """Yields its port."""
    port = free_port()
    command = [servers.conda_prefix() / "bin/minio", "server", "--quiet", folder / "s3"]
    command += ["--address", f"127.0.0.1:{port}", "--certs-dir", folder / "certificates"]
    env = {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(folder)}
    is_ready = servers.answers(f"http://127.0.0.1:{port}/minio/health/cluster")
    with servers.running(command, folder / "s3.log", is_ready, env):
        yield port


class GatedBucket:
    name = "fireyard"

    def __init__(self, port):
        self.held = 0
        """The requests for packs that are waiting at the gate."""
        self._port = port
        self._mode = "open"
        self._listener = socket.create_server(("127.0.0.1", 0))
        gate = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.env = CREDENTIALS | {"AWS_ENDPOINT_URL": gate}
        keys = {"aws_access_key_id": "minioadmin", "aws_secret_access_key": "minioadmin"}
        session = boto3.Session(**keys, region_name="us-east-1")
        self._s3 = session.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        self._s3.create_bucket(Bucket=self.name)

    def list(self, prefix=""):
        found = self._s3.list_objects_v2(Bucket=self.name, Prefix=prefix).get("Contents", [])
        return {item["Key"] for item in found}

    def read(self, key):
        return self._s3.get_object(Bucket=self.name, Key=key)["Body"].read()

    def write(self, key, content):
        if content is None:
            self._s3.delete_object(Bucket=self.name, Key=key)
        else:
            self._s3.put_object(Bucket=self.name, Key=key, Body=content)

    @contextmanager
    def gate(self, mode):
        """`held` delays every transfer of a pack; `shut` resets every connection."""
        self._mode = mode
        try:
            yield
        finally:
            self._mode = "open"

    def running(self):
        async def serve():
            await (await asyncio.start_server(self._join, sock=self._listener)).serve_forever()

        return in_background(serve)

    async def _join(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(self._copy(reader, far_writer), self._copy(far_reader, writer))

    async def _copy(self, reader, writer):
        with suppress(OSError):
            while (data := await reader.read(1 << 20)) and self._mode != "shut":
                if data.startswith((b"GET /fireyard/packs/", b"PUT /fireyard/packs/")):
                    self.held += 1
                    while self._mode == "held":
                        await asyncio.sleep(0.02)
                    self.held -= 1
                writer.write(data)
                await writer.drain()
        writer.close()
