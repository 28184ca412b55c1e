"""runbooks/key-rotation.md, pasted into a shell. Two replicas of control serve throughout."""

import json
import re
import secrets
import ssl
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.fernet import Fernet

from fireyard import AuthenticationError, Client, Sandbox
from fireyard.control.secrets.envelope import KeyFile, decrypt
from fireyard.control.secrets.worker_ca import new_control_context
from fireyard.local import programs
from fireyard.local.layout import DataDir
from fireyard.model.errors import UnavailableError
from fireyard.model.gateway import CREDENTIALS_PATH, CredentialRequest
from fireyard.model.hosts import HEARTBEAT_PATH
from fireyard.store.secrets import encrypted_values
from harness.http import assert_problem
from harness.link_authority import steal_link_authority
from harness.platform import free_port
from harness.project import Project
from harness.runbooks import Runbook
from harness.sealed import forwarding
from harness.sealed_platform import sealed_platform
from harness.waiting import PATIENCE_SECONDS, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

VALUE = secrets.token_hex(8)
URL = "https://allowed.test/"
AUTHORITY = "/usr/local/share/ca-certificates/fireyard.crt"
# Like most programs, it reads its trusted certificates once.
LONG_RUNNING_CLIENT = """
import socket, ssl, sys
tls = ssl.create_default_context()
print("started", flush=True)
sys.stdin.read()
tls.wrap_socket(socket.create_connection(("allowed.test", 443)), server_hostname="allowed.test")
"""


class Scene:
    """The runbook talks to one replica, and the sandboxes' owner to the other."""

    def __init__(self, platform, internet, namespace, other_url):
        self.platform, self.internet, self.namespace = platform, internet, namespace
        self.urls = (platform.url, other_url)
        self.client = Client(other_url, platform.api_key, retry_seconds=PATIENCE_SECONDS)
        self.client.credentials.create("token", hosts=["allowed.test"], value=VALUE)
        self.running, self.paused, self.suspended = self.boxes = [self.create() for _ in range(3)]

    def create(self):
        box = Sandbox.create(client=self.client, network={"allow": ["allowed.test"]})
        box.run("echo kept >/dev/shm/note")
        return box

    def paste(self, *headings):
        self.paused.pause()
        self.suspended.suspend()
        return Runbook("key-rotation").run(headings, self.platform)

    def assert_sandboxes_work(self, *others, trusting=f"--cacert {AUTHORITY}"):
        """Their first command shows their memory, and verifies the gateway's certificate.

        To load the whole bundle instead takes an emulated guest many seconds.
        """
        for box in (*self.boxes, *others):
            self.internet.forget()
            box.resume()
            done = box.run(f"cat /dev/shm/note; curl -fsS {trusting} -o /dev/null {URL}")
            assert (done.stdout, done.stderr) == ("kept\n", "")
            assert self.internet.web.requests[0].headers["authorization"] == f"Bearer {VALUE}"

    def fingerprints(self):
        return {key["name"]: key["fingerprint"] for key in self.keys()["keys"]}

    def keys(self):
        return json.loads(self.platform.cli("fleet", "keys", "--json").stdout)


@contextmanager
def second_replica(platform, namespace):
    data, port = DataDir(platform.data_dir), free_port()
    control = programs.control(data, data.read_config())
    env = platform.env | control.settings | {"FIREYARD_PORT": str(port)}
    with (
        (data.logs / "second.log").open("w") as log,
        subprocess.Popen([*namespace.prefix, *control.command], env=env, stderr=log) as process,
        forwarding(port, namespace),
    ):

        def is_ready():
            with suppress(httpx.TransportError):
                return httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success

        try:
            eventually(is_ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
    platform.assert_clean_logs("second")


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    with (
        sealed_platform(tmp_path_factory.mktemp("rotation")) as (platform, internet, namespace),
        second_replica(platform, namespace) as url,
    ):
        yield Scene(platform, internet, namespace, url)


def test_after_a_rotation_the_old_link_authority_commands_no_worker(scene):
    platform = scene.platform

    def connect_as(authority):
        """It does not mind whom it talks to, so only the worker can refuse."""
        tls = new_control_context(authority)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        connection = tls.wrap_socket(scene.namespace.socket())
        connection.connect(("127.0.0.1", int(platform.sql("SELECT url FROM hosts").split(":")[2])))
        return connection

    def is_obeyed(connection):
        with suppress(OSError):
            connection.sendall(b"POST /v1/decisions HTTP/1.1\r\nHost: worker\r\n\r\n")
            return connection.recv(4096).startswith(b"HTTP/1.1 204")
        return False

    old = steal_link_authority(platform)
    command = scene.running.start("read line; echo $line", stdin=True)
    with connect_as(old) as held_open:
        assert is_obeyed(held_open)

        scene.paste("Before you start", "Worker CA")

        assert not is_obeyed(held_open)
    scene.assert_sandboxes_work()
    with connect_as(old) as with_old, connect_as(steal_link_authority(platform)) as with_new:
        assert (is_obeyed(with_old), is_obeyed(with_new)) == (False, True)
    command.write("still here\n")
    assert command.wait().stdout == "still here\n"


def start_long_running_client(box):
    command = box.start(["python3", "-c", LONG_RUNNING_CLIENT], stdin=True)
    next(event for event in command.events() if getattr(event, "data", None))
    return command


def trusts(box, root):
    """Whether anything in the guest's bundle vouches for what that root signs."""
    bundle = x509.load_pem_x509_certificates(box.files.read("/etc/ssl/certs/ca-certificates.crt"))
    assert len(bundle) > 50, "the image's own authorities are gone"
    for issuer in bundle:
        with suppress(ValueError, TypeError, InvalidSignature):
            x509.load_pem_x509_certificate(root).verify_directly_issued_by(issuer)
            return True
    return False


def test_a_guest_authority_is_replaced_in_two_steps_for_every_sandbox(scene):
    old = scene.running.files.read(AUTHORITY)
    checkpoint = scene.running.checkpoint("before")
    scene.running.run("echo '# mine' | sudo tee -a /etc/resolv.conf")
    from_before = [start_long_running_client(scene.running) for _ in range(2)]

    scene.paste("Egress CA, step 1")

    from_before[0].close_stdin()
    assert from_before[0].wait().exit_code == 0
    assert trusts(scene.running, old)
    from_between = start_long_running_client(scene.running)

    scene.paste("Egress CA, step 2")

    with (
        scene.create() as new,
        Sandbox.create(client=scene.client, checkpoint=checkpoint.id) as clone,
    ):
        clone.update(network={"allow": ["allowed.test"]})
        scene.assert_sandboxes_work(new, clone, trusting="")
        assert [trusts(box, old) for box in (*scene.boxes, new, clone)] == [False] * 5
    for command in (from_before[1], from_between):
        command.close_stdin()
    assert from_between.wait().exit_code == 0
    assert "CERTIFICATE_VERIFY_FAILED" in from_before[1].wait().stderr
    assert "# mine" in scene.running.files.read_text("/etc/resolv.conf")


def test_a_leaked_guest_authority_is_replaced_at_once_even_in_a_guest_that_nobody_calls(scene):
    old = scene.running.files.read(AUTHORITY)
    scene.running.start(
        f"cp {AUTHORITY} /tmp/old; while cmp -s {AUTHORITY} /tmp/old; do sleep 2; done;"
        f"curl -s {URL}by-itself"
    )
    scene.running.run("until test -s /tmp/old; do sleep 1; done")

    scene.paste("Egress CA, after a leak")

    eventually(lambda: "/by-itself" in [request.path for request in scene.internet.web.requests])
    scene.assert_sandboxes_work()
    assert [trusts(box, old) for box in scene.boxes] == [False] * 3


def test_after_a_rotation_of_the_seed_no_replica_takes_an_old_token_or_gateway_key(scene):
    platform, box = scene.platform, scene.running
    box.start("python3 -m http.server 8000 --directory /dev/shm")
    old_port = box.ports.expose(8000)

    def gateway_key():
        (record,) = platform.data_dir.glob(f"volume/*/vms/*/{box.id}/record.json")
        return json.loads(record.read_text())["egress"]["key"]

    def answers(port, key):
        wish = CredentialRequest(nonce="n", host="allowed.test", port=443, method="GET", path="/")
        sealed = Fernet(key).encrypt(wish.model_dump_json().encode())
        grants = CREDENTIALS_PATH.format(sandbox_id=box.id)
        with httpx.Client(trust_env=False, timeout=PATIENCE_SECONDS) as http:
            return {
                (
                    http.get(f"{url}/note", headers=port.headers).status_code,
                    http.post(url + grants, content=sealed).status_code,
                )
                for url in scene.urls
            }

    old_key = gateway_key()
    eventually(lambda: answers(old_port, old_key) == {(200, 200)})

    scene.paste("Token seed")

    assert answers(old_port, old_key) == {(403, 401)}
    assert answers(*box.ports.list(), gateway_key()) == {(200, 200)}
    scene.assert_sandboxes_work()


async def test_after_a_rotation_the_old_master_key_opens_nothing_in_the_database(scene):
    platform = scene.platform
    secret = {"name": "theirs", "value": "an E2B secret"}
    with platform.http() as api:
        api.post(
            "/secrets", json=secret, headers={"X-API-Key": platform.api_key}
        ).raise_for_status()
    before = scene.fingerprints()

    scene.paste("Master key")

    tables = platform.sql(
        "SELECT table_name FROM information_schema.columns WHERE column_name LIKE 'sealed%'"
    )
    assert set(tables.split()) == {*encrypted_values.COLUMNS, "platform_secrets"}
    rows = platform.sql(
        "SELECT id, sealed FROM credentials UNION SELECT id, sealed FROM e2b_secrets "
        "UNION SELECT id, sealed FROM sealed_link_authority "
        "UNION SELECT 'platform', sealed FROM platform_secrets"
    ).splitlines()
    (old,), new = platform.data_dir.glob("master-key.until-*"), platform.data_dir / "master-key"
    assert (len(rows), len(new.read_text().split()), new.stat().st_mode & 0o077) == (4, 1, 0)
    for row_id, sealed in (row.split("|") for row in rows):
        assert await decrypt(KeyFile(new), json.loads(sealed), {"fireyard": row_id})
        with pytest.raises(UnavailableError):
            await decrypt(KeyFile(old), json.loads(sealed), {"fireyard": row_id})
    assert [name for name, now in scene.fingerprints().items() if now != before[name]] == [
        "master-key"
    ]
    scene.assert_sandboxes_work()


def test_a_value_that_does_not_open_keeps_the_old_master_key_in_its_file(scene):
    platform, file = scene.platform, scene.platform.data_dir / "master-key"
    spoilt = scene.client.credentials.create("spoilt", hosts=["other.test"], value="value")
    platform.sql(
        "UPDATE credentials SET sealed = (SELECT sealed FROM platform_secrets) "
        f"WHERE id = '{spoilt.id}'"
    )

    with pytest.raises(AssertionError, match=f"Keep the old key.*{spoilt.id}"):
        scene.paste("Master key")

    assert len(file.read_text().split()) == 2
    scene.assert_sandboxes_work()
    scene.client.credentials.revoke(spoilt.id)
    scene.paste("Master key")
    assert len(file.read_text().split()) == 1


def test_after_a_rotation_the_old_worker_token_is_refused(scene):
    platform = scene.platform
    old = (platform.data_dir / "worker-token").read_text().strip()
    heartbeat = {
        "host": "a",
        "vms": {},
        "snapshots": [],
        "has_gateway": True,
        "collected_after": None,
        "usage": {},
        "authorities": "",
    }
    with platform.http(old) as worker:
        assert_problem(worker.post(HEARTBEAT_PATH, json=heartbeat), 404, "not_found")

        scene.paste("Worker token")

        assert_problem(worker.post(HEARTBEAT_PATH, json=heartbeat), 401, "unauthenticated")
    last = scene.client.fleet.host("worker-1").last_heartbeat_at
    eventually(lambda: scene.client.fleet.host("worker-1").last_heartbeat_at > last)
    assert "Every host uses the current keys" in scene.paste("Verify")


def test_only_the_stacks_old_keys_are_revoked(scene):
    old = [scene.client.create_key(name, role="admin") for name in ("first", "smoke")]
    decoy = scene.platform.new_tenant("decoy").create_key("first", role="admin")

    Runbook("key-rotation").run("The stack's API keys", scene.platform)

    for key in old:
        with pytest.raises(AuthenticationError):
            Client(scene.platform.url, key.key).identity()
    assert scene.client.identity().name == "local"
    assert Client(scene.platform.url, decoy.key).identity().name == "first"


def test_a_rotation_that_could_do_harm_or_nothing_is_refused(scene):
    platform, before = scene.platform, scene.keys()["keys"]

    def rotate(name, key=None, **body):
        with platform.http(key) as api:
            return api.post(f"/v1/fleet/keys/{name}/rotate", json=body)

    assert_problem(rotate("token-seed", platform.new_tenant("acme").key), 403, "forbidden")
    assert_problem(rotate("everything"), 400, "invalid_request")
    assert "only guest-authority has steps" in rotate("token-seed", step="now").json()["detail"]
    assert "Run its `begin` step first" in rotate("guest-authority", step="finish").json()["detail"]
    assert "holds one key" in rotate("master-key").json()["detail"]
    assert scene.keys()["keys"] == before


def test_the_stack_draws_new_keys_and_a_new_certificate_and_then_settles(tmp_path):
    """The real engine, on the stand-in for AWS."""
    project = Project(tmp_path, "prod")
    before = project.run("up")["outputs"]
    renames = [
        block for block in Runbook("key-rotation").blocks(with_aws=True) if "state rename" in block
    ]

    without_up = re.sub(r"^pulumi up .*", "", "\n".join(renames), flags=re.MULTILINE)
    script = ["bash", "-euo", "pipefail", "-c", without_up]
    subprocess.run(script, cwd=tmp_path, env=project.env | {"STACK": "prod"}, check=True)
    after = project.run("up")

    changed = {name for name, value in after["outputs"].items() if value != before[name]}
    assert changed == {"apiKey", "caCertificate"}
    steps = {(step["kind"], step["name"]) for step in after["steps"]}
    assert steps >= {("SecretVersion", "smoke-key"), ("Secret", "keys")}
    assert steps >= {("SecretVersion", "control-database"), ("Secret", "control-database")}
    assert not {kind for kind, _ in steps} & {"Instance", "Key", "Group", "DaemonSet"}
    assert project.run("preview", "expect-no-changes")["steps"] == []
