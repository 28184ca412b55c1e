import base64
import json
import re
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from fireyard import Client, ForbiddenError, NotFoundError, Sandbox
from harness.internet import OTHER
from harness.waiting import eventually
from harness.web import GIT_USER

CURL = "curl -sSk"


@pytest.fixture
def box(guest):
    guest.update(network={"allow": ["*.test", "allowed.test:8443", "allowed.test:80"]})
    return guest


def sent(internet, header="authorization"):
    return [request.headers.get(header) for request in internet.web.requests]


def test_a_credential_goes_only_to_its_host_path_and_methods(box, internet, credential):
    _, value = credential(path_prefix="/v1/repos", methods=["get", "POST"])
    requests = {
        "https://allowed.test/v1/repos": True,
        "--http1.1 https://allowed.test/v1/repos/a?b=../c -d x -H 'Authorization: mine'": True,
        "https://allowed.test/v1/repos/a -X DELETE": False,
        "https://allowed.test/v1/repos-of-others": False,
        "https://allowed.test/v1/repos/../admin --path-as-is": False,
        "https://allowed.test/v1/repos/%2e%2e%2fadmin --path-as-is": False,
        "https://allowed.test:8443/v1/repos": False,
        "http://allowed.test/v1/repos": False,
        "https://sub.allowed.test/v1/repos": False,
    }

    box.run(";".join(f"{CURL} {request}" for request in requests))

    assert sent(internet) == [f"Bearer {value}" if gets else None for gets in requests.values()]


def test_it_is_sent_only_to_a_host_that_proves_its_name_in_any_mode(
    platform, guest, internet, credential
):
    made, value = credential(hosts=["allowed.test", "impostor.test"])
    guest.update(network={"mode": "internet"})

    guest.run(
        f"{CURL} https://impostor.test https://allowed.test --resolve allowed.test:443:{OTHER}"
    )

    (request,) = internet.web.requests
    assert (request.address != OTHER, request.headers["authorization"]) == (True, f"Bearer {value}")
    assert [use.host for use in platform.client.credentials.uses(made.id)] == ["allowed.test"]


@pytest.mark.slow
def test_it_does_not_follow_a_redirect_elsewhere(box, internet, credential):
    _, value = credential()

    box.run(f"{CURL} --location-trusted 'https://allowed.test/redirect?to=https://other.test/'")

    assert [request.host for request in internet.web.requests] == ["allowed.test", "other.test"]
    assert sent(internet) == [f"Bearer {value}", None]


def test_a_placeholder_stands_in_for_it_and_is_replaced(box, internet, credential):
    _, key = credential("key", header="X-Api-Key", env="SERVICE_KEY")
    _, token = credential("token", format="token {value}")

    result = box.run(f'echo $SERVICE_KEY; {CURL} -H "x-api-key: $SERVICE_KEY" https://allowed.test')

    assert result.stdout == "fireyard-placeholder-key\nhello\n"
    assert internet.web.requests[0].headers.getlist("x-api-key") == [key]
    assert sent(internet) == [f"token {token}"]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["--http1.1", "--http2 -H 'TE: trailers'"])
def test_a_value_that_the_host_echoes_is_masked(box, internet, credential, version):
    _, value = credential(path_prefix="/echo", methods=["GET"])
    url = f"{CURL} {version} --compressed https://allowed.test/echo"

    def echoed(how, options=""):
        return box.run(f"{url}/{how} {options}").stdout

    masked = f"Bearer {'*' * len(value)}"
    assert echoed("json", "-i").count(masked) == 2
    assert echoed("gzip") == echoed("bytewise") == masked
    assert base64.b64encode(value[2:20].encode()).decode() not in echoed("base64")
    assert "could hide a credential" in echoed("brotli")
    assert set(sent(internet)) == {f"Bearer {value}"}
    # This request is not for the credential's path, and its reply is masked all the same.
    assert set(json.loads(echoed("", "--request-target /%65cho/earlier"))) == {masked, None}


def test_another_sandbox_cannot_read_a_value_back_even_in_ranges(
    platform, box, internet, credential
):
    _, value = credential(path_prefix="/api", sandbox=box.id)
    box.run(f"{CURL} https://allowed.test/api")
    (internet.web.folder / "log").write_text(f"<{sent(internet)[-1]}>")
    read = f"for part in 0-19 20-; do {CURL} -r $part https://allowed.test/log; done"

    with platform.create(network={"mode": "internet"}) as other:
        assert other.run(read).stdout == f"<Bearer {'*' * len(value)}>"


@pytest.mark.slow
def test_a_websocket_gets_it_and_cannot_echo_it(box, internet, credential, python):
    _, value = credential()
    program = """
import websockets.sync.client
with websockets.sync.client.connect("wss://allowed.test/socket", open_timeout=None) as socket:
    print(socket.recv())
    socket.send(b"cba" * 100_000)
    print(socket.recv() == b"abc" * 100_000)
"""
    result = box.run([*python, program])

    assert result.stdout == f'{{"sent": "Bearer {"*" * len(value)}"}}\nTrue\n', result.stderr
    assert sent(internet) == [f"Bearer {value}"]


@pytest.mark.slow
def test_clone_and_push_to_a_private_git_server(box, internet, credential):
    repository = internet.web.folder / "private.git"
    subprocess.run(["git", "init", "--quiet", "--bare", "-b", "main", repository], check=True)
    clone = "git clone -q https://allowed.test/git/private.git"
    assert "could not read Username" in box.run(clone, env={"GIT_TERMINAL_PROMPT": "0"}).stderr
    _, internet.web.git_password = credential(username=GIT_USER, path_prefix="/git/private.git")

    result = box.run(
        f"""set -e; {clone} first; cd first; head -c 1500K /dev/urandom >data; git add data
        git -c user.name=a -c user.email=a@b.test commit -qm pushed; git push -q origin HEAD:main
        {clone} ../second; cmp data ../second/data; git rev-parse HEAD"""
    )

    pushed = subprocess.check_output(["git", "-C", repository, "rev-parse", "main"], text=True)
    assert result.stdout == pushed, result.stderr


@pytest.mark.slow
def test_the_nearest_scope_wins_and_no_other_tenant_is_served(platform, box, internet, credential):
    def fetched(sandbox):
        sandbox.run(f"{CURL} https://allowed.test")
        return (sent(internet)[-1] or "").removeprefix("Bearer ")

    client = platform.client
    client.create_project("far")
    client.create_organisation("stranger")
    far, stranger = (
        Client(platform.url, client.create_key("k", **owner).key)
        for owner in ({"project": "far"}, {"organisation": "stranger"})
    )
    network = {"allow": ["allowed.test"]}
    with (
        Sandbox.create(client=far, network=network) as in_far,
        Sandbox.create(client=stranger, network=network) as in_stranger,
    ):
        wide, of_organisation = credential(scope="organisation")
        near, of_project = credential()
        assert [fetched(b) for b in (box, in_far, in_stranger)] == [of_project, of_organisation, ""]
        own, of_sandbox = credential("another-name", sandbox=box.id)
        assert fetched(box) == of_sandbox
        client.credentials.revoke(own.id)
        assert fetched(box) == of_project
        in_far.update(credentials=[])
        assert fetched(in_far) == ""
        in_far.update(credentials=None)
        assert fetched(in_far) == of_organisation

        assert [found.id for found in far.credentials.list()] == [wide.id]
        assert [use.sandbox for use in far.credentials.uses(wide.id)] == [in_far.id] * 2
        with pytest.raises(ForbiddenError):
            far.credentials.revoke(wide.id)
        for outsider, hidden in ((far, near), (stranger, wide)):
            with pytest.raises(NotFoundError):
                outsider.credentials.update(hidden.id, value="stolen")


@pytest.mark.slow
def test_rotation_and_revocation_take_effect_at_once(platform, box, internet, credential):
    made, first = credential()
    # One connection, with a pause between its requests.
    client = box.start("openssl s_client -quiet -connect allowed.test:443", stdin=True)

    def ask():
        count = len(internet.web.requests)
        client.write("GET / HTTP/1.1\r\nHost: allowed.test\r\n\r\n")
        eventually(lambda: len(internet.web.requests) > count)

    ask()
    platform.cli("credential", "rotate", "token", input="second-value\n")
    ask()
    platform.cli("credential", "revoke", "token")
    client.wait()
    box.run(f"{CURL} https://allowed.test")

    assert sent(internet) == [f"Bearer {first}", "Bearer second-value", None]
    uses = json.loads(platform.cli("credential", "uses", made.id, "--json").stdout)
    assert [(use["version"], use["outcome"], use["sandbox"]) for use in uses] == [
        (2, "added", box.id),
        (1, "added", box.id),
    ]


@pytest.mark.slow
def test_a_rate_limit_holds_across_hosts(platform, box, internet, credential):
    made, _ = credential(uses_per_minute=1)
    with ExitStack() as stack:
        other = box
        while other.info.host == box.info.host:
            other = stack.enter_context(platform.create(network={"allow": ["allowed.test"]}))
        both = [sandbox.start(f"{CURL} -i https://allowed.test") for sandbox in (box, other)]
        allowed, refused = sorted(command.wait().stdout for command in both)

    assert "hello" in allowed
    assert re.search(r"429.*retry-after: \d+.*limited to 1 uses a minute", refused, re.DOTALL)
    assert len(internet.web.requests) == 1
    outcomes = [use.outcome for use in platform.client.credentials.uses(made.id)]
    assert sorted(outcomes) == ["added", "rate_limited"]


@pytest.mark.slow
def test_a_credential_is_not_charged_for_a_request_that_another_one_stops(
    platform, box, internet, credential
):
    first, _ = credential("a", header="X-First", uses_per_minute=2)
    credential("b", path_prefix="/", methods=["GET"], uses_per_minute=1)

    box.run(f"{CURL} https://allowed.test https://allowed.test; {CURL} -I https://allowed.test")

    outcomes = [use.outcome for use in platform.client.credentials.uses(first.id)]
    assert (outcomes, len(internet.web.requests)) == (["added", "withheld", "added"], 2)


@pytest.mark.slow
def test_without_control_a_host_that_has_one_is_refused_and_others_pass(
    platform, box, internet, credential
):
    credential(path_prefix="/private")
    loop = box.start(
        f"while :; do {CURL} https://allowed.test/private https://public.test/public; done"
    )
    with platform.without("control"):
        eventually(lambda: internet.web.requests and internet.web.requests[-1].path == "/public")
        internet.forget()
        eventually(lambda: len(internet.web.requests) >= 2)
        paths = {request.path for request in internet.web.requests}
    loop.kill()

    assert paths == {"/public"}
    assert "the control plane did not supply it" in loop.wait().stdout


@pytest.mark.slow
def test_a_used_secret_is_nowhere_in_the_guest_the_database_or_the_logs(
    platform, box, internet, credential
):
    made, value = credential(username="someone", env="TOKEN")
    encoded = base64.b64encode(f"someone:{value}".encode())
    ways = " ".join(f"https://allowed.test/echo/{how}" for how in ("json", "decoded", "gzip"))
    box.run(
        f"{CURL} -i {ways} https://allowed.test/canary-$((6 * 7)) | tee saved; env >>saved; sync"
    )
    assert set(sent(internet)) == {f"Basic {encoded.decode()}"}
    box.files.write("control", "canary-42")
    box.run("sync")

    with platform.http() as api:
        replies = [
            api.get(f"/v1/credentials{path}") for path in ("", f"/{made.id}", f"/{made.id}/uses")
        ]
        replies += [api.get(f"/v1/sandboxes/{box.id}{path}") for path in ("", "/egress?limit=1000")]
    dump = ["pg_dumpall", "-h", f"/run/{platform.name}", "-U", "postgres"]
    folder = platform.traces_of(box.id)[-1]
    places = {
        "memory": memory_of(platform.vmm_of(box.id).pid),
        "disk": contents_of([folder / "root/root.ext4"]),
        "database": [subprocess.check_output(dump)],
        "database files": contents_of((platform.data_dir / "postgres").rglob("*")),
        "replies": [reply.content for reply in replies],
        "logs": contents_of([*(platform.data_dir / "logs").iterdir(), folder / "record.json"]),
    }
    found = {
        name: occurring([value.encode(), encoded, b"canary-42"], parts)
        for name, parts in places.items()
    }

    # The canary went everywhere that the secret must not, and so shows that the search can find.
    assert found == {name: set() if name == "logs" else {b"canary-42"} for name in places}


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if line.endswith("/memory"):
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                memory.seek(start)
                yield memory.read(end - start)


def contents_of(paths):
    for path in filter(Path.is_file, paths):
        with suppress(FileNotFoundError), path.open("rb") as file:
            tail = b""
            while part := file.read(64 << 20):
                yield tail + part
                tail = part[-256:]


def occurring(needles, parts):
    return {needle for part in parts for needle in needles if needle in part}


@pytest.mark.slow
def test_smoke_fetches_a_page_with_a_credential(platform, internet):
    platform.cli("smoke", "--url", "https://allowed.test/smoke")

    sent = [request.headers.get("x-fireyard-smoke", "") for request in internet.web.requests]
    assert [len(value) for value in sent] == [0, 32]
