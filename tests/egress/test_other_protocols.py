"""Real clients that do not speak plain HTTP, or that bring their own trust."""

import re
import ssl
import subprocess
import threading
from pathlib import Path

import pytest

from fireyard import Sandbox
from fireyard.local.postgres import installed_versions
from fireyard.serving.certificates import FOR_SERVER, new_private_key
from fireyard.serving.tls import load_identity
from harness.internet import CDN, GREETING_PORT
from harness.postgres import running_postgres
from harness.servers import conda_environment, running
from harness.waiting import eventually

pytestmark = pytest.mark.slow

FETCH_IN_JAVA = """
class Fetch {
    public static void main(String[] urls) throws Exception {
        java.net.URI.create(urls[0]).toURL().openStream().transferTo(System.out);
    }
}
"""


@pytest.fixture(scope="module")
def guest(platform):
    """Not in the usual project, whose credentials would rule out pass-through."""
    with Sandbox.create(client=platform.new_tenant("other-protocols")) as box:
        yield box


def test_psql_reaches_a_database_by_name_over_tls(guest, internet):
    psql = f"/usr/lib/postgresql/{installed_versions()[-1]}/bin/psql"
    for path in (psql, *re.findall(r"/\S+", subprocess.check_output(["ldd", psql], text=True))):
        guest.files.upload(Path(path).resolve(), f"/tmp/psql/{Path(path).name}")
    guest.update(network={"allow": ["db.example.test:5432"]})
    query = "./ld-* --library-path . ./psql -U postgres -Atc 'SELECT ssl FROM pg_stat_ssl' -h"

    with running_postgres(internet.namespace):
        allowed = guest.run(f"{query} db.example.test", cwd="/tmp/psql")
        neighbour = guest.run(f"{query} db.another.test", cwd="/tmp/psql")

    assert (allowed.stdout, neighbour.stdout) == ("t\n", ""), allowed.stderr


def test_ssh_reaches_a_server_by_name(guest, internet, tmp_path):
    guest.update(network={"allow": ["git.example.test:22"]})
    key = guest.run("ssh-keygen -qt ed25519 -N '' -f /tmp/key; cat /tmp/key.pub").stdout
    (tmp_path / "keys").write_text(key)
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / "host"], check=True)
    settings = ["AuthorizedKeysFile=/mnt/keys", "StrictModes=no", "PidFile=none"]
    prefix = conda_environment("openssh=10")  # It was installed under another path.
    settings += [f"Sshd{it.title()}Path={prefix}/libexec/sshd-{it}" for it in ("session", "auth")]
    sshd = [prefix / "bin/sshd", "-De", "-f/dev/null", "-h/mnt/host"]
    sshd += [f"-o{setting}" for setting in settings]
    log = tmp_path / "log"
    # sshd wants an account and a directory of its own. Only its mount namespace gets them.
    (tmp_path / "passwd").write_text("root::0:0::/:/bin/sh\nsshd:x:900:900::/:/bin/false\n")
    mounts = (
        f"mount --bind {tmp_path} /mnt; "  # The folder may be under /var, which is hidden next.
        "mount --bind /mnt/passwd /etc/passwd; mount -t tmpfs none /var; mkdir /var/empty"
    )
    sshd = ["unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh", *sshd]

    with running([*internet.namespace.prefix, *sshd], log, lambda: "listening" in log.read_text()):
        ssh = "ssh -i /tmp/key -o StrictHostKeyChecking=no root@git.example.test"
        result = guest.run(f"{ssh} 'echo $SSH_CONNECTION'")

    assert result.stdout.split()[2:] == [CDN, "22"], (result.stderr, log.read_text())


def test_mutual_tls_works_only_with_pass_through(guest, internet):
    guest.run("openssl req -x509 -nodes -subj /CN=agent -keyout /tmp/my.key -out /tmp/my.crt")
    guest.files.write("/tmp/ca.pem", internet.authority.certificate)
    context, key = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), new_private_key()
    load_identity(context, key, internet.authority.certify("m.test", key.public_key(), FOR_SERVER))
    context.load_verify_locations(cadata=guest.files.read_text("/tmp/my.crt"))
    context.verify_mode = ssl.CERT_REQUIRED

    def answer_once(listener):
        with context.wrap_socket(listener.accept()[0], server_side=True) as link:
            link.recv(1 << 16)
            link.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")

    fetch = "curl -sS --cacert /tmp/ca.pem --cert /tmp/my.crt --key /tmp/my.key https://m.test:9443"
    guest.update(network={"allow": ["m.test:9443"]})
    assert "certificate" in guest.run(fetch).stderr

    guest.update(network={"passthrough": ["m.test:9443"]})
    with internet.namespace.listen(9443) as listener:
        threading.Thread(target=answer_once, args=[listener], daemon=True).start()
        assert guest.run(fetch).stdout == "hi"


def test_a_jdk_with_its_own_trust_store_fetches_an_allowed_name(guest, tmp_path):
    programs = conda_environment("openjdk=17") / "lib/jvm/bin"
    (tmp_path / "Fetch.java").write_text(FETCH_IN_JAVA)
    jlink = [programs / "jlink", "--add-modules=java.base,jdk.crypto.ec", "--output=jre"]
    for command in (jlink, [programs / "javac", "-d", "jre", "Fetch.java"]):
        subprocess.run(command, cwd=tmp_path, check=True)
    guest.files.upload(tmp_path / "jre", "/tmp/jre")
    guest.update(network={"allow": ["a.test"]})
    fetch = "bin/java -Xint Fetch https://a.test"

    with_options = guest.run(fetch, cwd="/tmp/jre", env={"JAVA_TOOL_OPTIONS": "-Xmx64m"})
    without_help = guest.run(f"env -u JAVA_TOOL_OPTIONS {fetch}", cwd="/tmp/jre")

    assert with_options.stdout == "hello\n", with_options.stderr
    assert "PKIX path building failed" in without_help.stderr


def test_a_read_that_was_blocked_at_a_suspend_fails_at_the_resume(guest):
    guest.update(network={"allow": [f"a.test:{GREETING_PORT}"]})
    guest.start("/.fireyard/busybox nc -l -p 9000 -e sleep 600")
    eventually(lambda: guest.run("grep -q :2328 /proc/net/tcp*").exit_code == 0)
    local = guest.start("cat </dev/tcp/127.0.0.1/9000")
    reading = guest.start(f"cat </dev/tcp/a.test/{GREETING_PORT} >/tmp/greeting")
    eventually(lambda: guest.run("cat /tmp/greeting").stdout)

    guest.suspend()
    guest.resume()

    assert "abort" in reading.wait().stderr
    assert local.info().exit is None


def test_the_suggested_policy_allows_the_same_run_and_no_more(platform):
    run = "curl -fs https://a.test/v1/x https://a.test/v1/y; curl -fs -d x https://b.test/upload"
    with platform.create(network={"allow": ["a.test", "GET b.test"]}) as box:
        assert box.run(run).stdout == "hello\n" * 2
        box.run("curl -s https://denied.test/x")

        policy = platform.client.suggest_network(box.id)
        box.update(network=policy)

        assert policy.allow == ["GET a.test/v1", "POST b.test/upload", "denied.test"]
        assert "GET a.test/v1" in platform.cli("sandbox", "egress", box.id, "--suggest").stdout
        assert box.run(run).stdout == "hello\n" * 3
        assert "`GET a.test/v1`" in box.run("curl -s https://a.test/v2").stdout
