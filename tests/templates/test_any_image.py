"""Sandboxes that start straight from an image in a real registry."""

import hashlib
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from fireyard import InvalidRequestError, NotFoundError, Sandbox
from fireyard.bench.image_registry import open_registry
from fireyard.model.limits import LAYER_BYTES, MIB
from fireyard.serving.certificates import FOR_SERVER, Issuer, new_private_key, private_key_pem
from harness import container_images
from harness.layers import busybox_layer, entry, tar_of, write_image
from harness.waiting import eventually

SHARED = random.Random(1).randbytes(12 * MIB)


@pytest.fixture(scope="module")
def push(tmp_path_factory):
    """Publishes an image that says its name, and returns its reference."""
    common = busybox_layer(entry("shared", SHARED))

    def push(name, **settings):
        own = tar_of(entry("name", name.encode()), entry("a/first", name.encode() * 9999))
        image = write_image(tmp_path_factory.mktemp(name), common, own, **settings)
        container_images.push(image, port, name)
        return f"127.0.0.1:{port}/{name}"

    with container_images.registry(tmp_path_factory.mktemp("public")) as port:
        yield push


def boot_snapshots(platform):
    return set(platform.data_dir.glob("volume/*/base-snapshots/*/" + "?" * 20))


def test_an_image_runs_with_no_build_and_no_boot_of_its_own(platform, push):
    image = push("plain", Env=["GREETING=hello"], WorkingDir="/a", User="1234")
    eventually(lambda: len(boot_snapshots(platform)) == 2)  # Each host boots `base` at its start.
    booted = boot_snapshots(platform)

    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: platform.create(image=image), range(2))

    with first, second:
        assert first.info.image.startswith(f"{image}@sha256:")
        assert first.run("cat /name; echo $GREETING; pwd; id -u").stdout == "plainhello\n/a\n1234\n"
        assert not first.files.exists("/usr/bin/apt-get")
        assert "fireyard" in first.run("cat /etc/hosts /proc/mounts").stdout
        first.files.write("/written", "first", user="root")
        assert not second.files.exists("/written")
    assert boot_snapshots(platform) == booted
    assert platform.cli("run", "--image", image, "--", "cat", "/name").stdout == "plain"


def test_a_pooled_vm_takes_the_image_and_keeps_it_through_fork_suspend_and_reboot(platform, push):
    image = push("pooled")

    def claim():
        box = platform.create(image=image)
        return box if box.info.source == "pool" else box.delete()

    with eventually(claim) as box:
        box.run("echo kept > /note")
        (child,) = box.fork()
        with child:
            assert child.run("cat /name /note").stdout == "pooledkept\n"
        for from_disk in (False, True):
            home = box.refresh().host
            box.suspend()
            platform.forget_local_snapshots()
            with platform.full(home):
                box.resume(from_disk=from_disk)
            assert box.run("cat /name /note").stdout == "pooledkept\n"


def test_images_that_share_a_layer_share_stored_blocks_on_every_host(platform, push):
    def stored_bytes():
        of_disks = "SELECT unnest(packs) FROM stored_objects WHERE kind = 'disk'"
        return int(platform.sql(f"SELECT sum(bytes) FROM packs WHERE id IN ({of_disks})"))

    platform.create(image=push("one")).delete()
    before = stored_bytes()
    image = push("another")

    for host in ("worker-1", "worker-2"):
        with platform.full(host):
            (box,) = Sandbox.create_batch(1, image=image, client=platform.client)
        with box:
            digest = hashlib.sha256(SHARED).hexdigest()
            assert box.run("busybox sha256sum /shared").stdout.startswith(digest)
            assert box.run("cat /name").stdout == "another"
    assert stored_bytes() - before < len(SHARED) / 10


def test_each_reason_why_an_image_cannot_run_is_named(platform, push, publish, tmp_path):
    image = push("foreign", architecture="arm64")

    with pytest.raises(InvalidRequestError, match="linux/arm64, not linux/amd64"):
        platform.create(image=image)
    with pytest.raises(NotFoundError, match=r"has no image .*foreign:missing"):
        platform.create(image=f"{image}:missing")
    with pytest.raises(NotFoundError, match="fireyard credential create"):
        platform.create(image=publish(write_image(tmp_path, busybox_layer()), "secret")["image"])


@pytest.mark.slow
def test_a_private_image_is_pulled_over_tls_with_a_stored_credential(spare_platform, tmp_path):
    name, login, key = "registry.localhost", ("puller", "correct horse"), new_private_key()
    authority = Issuer.new_root("Test registry", new_private_key())
    certificate = authority.certify(name, key.public_key(), FOR_SERVER)
    (tmp_path / "tls.pem").write_text(certificate + private_key_pem(key))
    (tmp_path / "ca.pem").write_text(authority.certificate)
    platform = spare_platform(private_registries=name)
    platform.env["SSL_CERT_FILE"] = str(tmp_path / "ca.pem")
    platform.up()

    with container_images.registry(tmp_path, login, tmp_path / "tls.pem") as port:
        layout = write_image(tmp_path / "image", busybox_layer(entry("name", b"ours")))
        container_images.push(layout, port, "team/app", login)
        image = f"{name}:{port}/team/app"
        with pytest.raises(NotFoundError, match="fireyard credential create"):
            platform.create(image=image)

        store = ("credential", "create", "registry", "--host", f"{name}:{port}")
        platform.cli(*store, "--username", login[0], input=login[1])

        assert platform.cli("run", "--image", image, "--", "cat", "/name").stdout == "ours"


def test_a_rate_limit_and_an_oversized_layer_are_named(platform):
    class Limiting(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/v2/" else 429)
            self.send_header("Retry-After", "0")
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Limiting) as server, open_registry() as registry:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with platform.http() as api:
            limited = api.post("/v1/sandboxes", json={"image": f"127.0.0.1:{server.server_port}/a"})
        server.shutdown()
        assert (limited.status_code, limited.json()["code"]) == (429, "registry_rate_limited")

        image = registry.add("large", busybox_layer())
        manifest = json.loads(registry.contents["large"])
        manifest["layers"][0]["size"] = LAYER_BYTES + MIB
        registry.contents["large"] = json.dumps(manifest).encode()
        with pytest.raises(InvalidRequestError, match="has 16385 MiB, and the limit is 16384"):
            platform.create(image=image)
