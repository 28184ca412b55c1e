"""A read-only OCI registry on loopback, whose images are made in memory."""

import gzip
import hashlib
import io
import json
import tarfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_TYPE = "application/vnd.oci.image"
_MANIFEST_TYPE = f"{_TYPE}.manifest.v1+json"


def layer_of(files: Mapping[str, bytes]) -> bytes:
    """Return a tar archive of executable files."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


class ImageRegistry:
    """Holds every blob and manifest under its digest, and each manifest under its tag too."""

    def __init__(self) -> None:
        self.address = ""
        self.contents = {"": b"{}"}

    def add(self, tag: str, *layers: bytes) -> str:
        """Publish an image, and return its reference."""
        rootfs = {"type": "layers", "diff_ids": list(map(_digest_of, layers))}
        settings = {"os": "linux", "architecture": "amd64", "config": {}, "rootfs": rootfs}
        packed = [gzip.compress(layer, compresslevel=0, mtime=0) for layer in layers]
        manifest = {
            "schemaVersion": 2,
            "config": self._store("config.v1+json", json.dumps(settings).encode()),
            "layers": [self._store("layer.v1.tar+gzip", layer) for layer in packed],
        }
        self.contents[tag] = json.dumps(manifest).encode()
        self._store("manifest.v1+json", self.contents[tag])
        return f"{self.address}/bench:{tag}"

    def _store(self, kind: str, content: bytes) -> dict[str, object]:
        self.contents[digest := _digest_of(content)] = content
        return {"mediaType": f"{_TYPE}.{kind}", "digest": digest, "size": len(content)}


@contextmanager
def open_registry() -> Iterator[ImageRegistry]:
    """Serve an empty registry for the block."""
    registry = ImageRegistry()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if (content := registry.contents.get(self.path.rpartition("/")[2])) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Type", _MANIFEST_TYPE)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
            return None

        def log_message(self, *_: object) -> None:
            """Keep requests out of the benchmark's output."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        registry.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        try:
            yield registry
        finally:
            server.shutdown()


def _digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"
