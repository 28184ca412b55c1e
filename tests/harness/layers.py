"""OCI images made entry by entry, so that a test can put anything in a layer."""

import gzip
import hashlib
import io
import json
import tarfile
from pathlib import Path

_TYPE = "application/vnd.oci.image"
BUSYBOX = Path("/bin/busybox").read_bytes()
APPLETS = ("sh", "cat", "echo", "grep", "httpd", "id", "ls", "mkdir", "pwd", "stat", "wget")


def entry(name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    return member, content


def folder(name, **fields):
    return entry(name, type=tarfile.DIRTYPE, **{"mode": 0o755} | fields)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def tar_of(*entries, mode="w"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for member, content in entries:
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def busybox_layer(*more):
    links = [symlink(f"bin/{applet}", "busybox") for applet in APPLETS]
    return tar_of(folder("bin"), entry("bin/busybox", BUSYBOX, mode=0o755), *links, *more)


def write_image(path, *layers, architecture="amd64", **settings):
    """An OCI layout, whose one image is tagged `latest`."""
    (path / "blobs/sha256").mkdir(parents=True)

    def blob(kind, data):
        digest = hashlib.sha256(data).hexdigest()
        (path / "blobs/sha256" / digest).write_bytes(data)
        return {"mediaType": f"{_TYPE}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    hashes = [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers]
    configuration = {"os": "linux", "architecture": architecture, "config": settings}
    configuration["rootfs"] = {"type": "layers", "diff_ids": hashes}
    manifest = {
        "schemaVersion": 2,
        "config": blob("config.v1+json", json.dumps(configuration).encode()),
        "layers": [blob("layer.v1.tar+gzip", gzip.compress(layer, 1, mtime=0)) for layer in layers],
    }
    listed = blob("manifest.v1+json", json.dumps(manifest).encode())
    listed["annotations"] = {"org.opencontainers.image.ref.name": "latest"}
    (path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [listed]}))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return path
