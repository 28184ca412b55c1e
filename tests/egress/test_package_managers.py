"""Real clients, with no setting, against small registries under the real ones' names."""

import hashlib
import io
import json
import subprocess
import tarfile
import zipfile

import pytest
from uv import find_uv_bin

from harness.servers import conda_environment


@pytest.fixture
def box(guest):
    guest.update(
        network={"allow": ["pypi:read", "npm:read", "debian:read", "github:read", "tools.test"]}
    )
    return guest


@pytest.fixture
def wheel(internet):
    name, folder = "tiny-1.0-py3-none-any.whl", internet.web.folder
    with zipfile.ZipFile(folder / name, "w") as packed:
        packed.writestr("tiny.py", "print('tiny works')")
        packed.writestr(
            "tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n"
        )
        packed.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        packed.writestr("tiny-1.0.dist-info/RECORD", "")
    (folder / "simple/tiny").mkdir(parents=True, exist_ok=True)
    link = f'<!DOCTYPE html><a href="https://files.pythonhosted.org/{name}">{name}</a>'
    (folder / "simple/tiny/index.html").write_text(link)
    return name


@pytest.mark.slow
def test_pip(box, wheel):
    result = box.run("pip install -q --target /tmp/pip tiny && python /tmp/pip/tiny.py")

    assert result.stdout == "tiny works\n", result.stderr


@pytest.mark.slow
def test_twine_cannot_upload(box, wheel, internet, tmp_path):
    version = box.run("python -V").stdout.split()[1]
    install = [find_uv_bin(), "pip", "install", "-q", "--python-version", version, "twine==6.2.0"]
    subprocess.run([*install, "--target", tmp_path], check=True)
    box.files.upload(tmp_path, "/tmp/twine")
    box.files.upload(internet.web.folder / wheel, f"/tmp/{wheel}")
    upload = (
        f"python -m twine upload --repository-url https://pypi.org/legacy/ -u a -p b ../{wheel}"
    )

    denied = box.run(upload, cwd="/tmp/twine")
    assert ("403" in denied.stdout, internet.web.requests) == (True, []), denied

    box.update(network={"allow": ["pypi"]})
    assert box.run(upload, cwd="/tmp/twine").exit_code == 0
    assert [request.method for request in internet.web.requests] == ["POST"]


@pytest.mark.slow
def test_git_clones_and_cannot_push(box, internet):
    repository = internet.web.folder / "open.git"
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", repository], check=True)
    commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m first"
    box.run(f"git init -q -b main /tmp/first; cd /tmp/first; {commit}")
    push = "git -C /tmp/first push -q https://github.com/public/open.git main"

    assert "403" in box.run(push).stderr
    assert {request.method for request in internet.web.requests} == {"GET"}

    box.update(network={"allow": ["github"]})
    assert box.run(push).exit_code == 0
    box.update(network={"allow": ["github:read"]})
    clone = "git clone -q https://github.com/public/open.git /tmp/second"
    assert box.run(f"{clone}; git -C /tmp/second log --format=%s").stdout == "first\n"


@pytest.mark.slow
def test_apt(box, internet, tmp_path):
    repository = internet.web.folder / "debian"
    repository.mkdir()
    control = "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: tiny\n"
    (tmp_path / "DEBIAN").mkdir()
    (tmp_path / "DEBIAN/control").write_text(control)
    subprocess.run(["dpkg-deb", "--build", tmp_path, repository / "tiny.deb"], check=True)
    package = (repository / "tiny.deb").read_bytes()
    digest = hashlib.sha256(package).hexdigest()
    (repository / "Packages").write_text(
        f"{control}Filename: tiny.deb\nSize: {len(package)}\nSHA256: {digest}\n"
    )
    source = "deb [trusted=yes] https://deb.debian.org/debian ./"
    box.files.write("/etc/apt/sources.list", source, user="root")

    result = box.run("cd /tmp; sudo apt-get -qq update; apt-get download tiny && sha256sum tiny_*")

    assert digest in result.stdout, result.stderr


@pytest.mark.slow
def test_uv(box, wheel):
    box.files.upload(find_uv_bin(), "/tmp/uv")

    result = box.run("/tmp/uv pip install --target /tmp/by-uv tiny && python /tmp/by-uv/tiny.py")

    assert result.stdout == "tiny works\n", result.stderr


@pytest.mark.slow
def test_npm_and_nodes_fetch(box, internet):
    folder = internet.web.folder
    with tarfile.open(folder / "node.tar", "w") as packed:
        for part in ("bin", "lib"):
            packed.add(conda_environment("nodejs=22") / part, part)
    with tarfile.open(folder / "tiny.tgz", "w:gz") as packed:
        files = {
            "package.json": '{"name": "tiny", "version": "1.0.0"}',
            "index.js": "console.log(7)",
        }
        for name, text in files.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(text)
            packed.addfile(entry, io.BytesIO(text.encode()))
    release = {
        "name": "tiny",
        "version": "1.0.0",
        "dist": {"tarball": "https://registry.npmjs.org/tiny.tgz"},
    }
    described = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}
    (folder / "tiny").write_text(json.dumps(described))

    result = box.run(
        """set -e; mkdir /tmp/node /tmp/project; cd /tmp/project; PATH=/tmp/node/bin:$PATH
        curl -sS https://tools.test/node.tar | tar -x -C /tmp/node
        npm install --silent --no-audit --no-update-notifier tiny
        node -e 'require("tiny"); fetch("https://tools.test").then(r => r.text()).then(console.log)'
        echo //registry.npmjs.org/:_authToken=token >.npmrc
        echo '{"name": "mine", "version": "1.0.0"}' >package.json
        npm publish --no-update-notifier >&2
        """,
        user="root",  # This build of Node looks for OpenSSL's settings under /root.
    )

    assert result.stdout.split() == ["7", "hello"], result.stderr
    assert "allows only `npm:read` for this host. - PUT" in result.stderr
    assert {request.method for request in internet.web.requests} == {"GET"}
