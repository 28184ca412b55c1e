import secrets
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from fireyard import Sandbox
from harness.waiting import eventually

SERVER = "python3 -m http.server 8000 --directory /etc"


def visit(platform, sandbox, port=8000, **headers):
    with httpx.Client(base_url=platform.url, trust_env=False, timeout=120) as client:
        return client.get("/hostname", headers={"Host": sandbox.get_host(port), **headers})


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)) / timedelta(seconds=1)


def test_a_sandbox_is_one_and_the_same_through_either_api(platform, e2b, create):
    label = {"run": secrets.token_hex(4), "odd key": "100% a&b/é"}
    ours = create(metadata=label, envs={"FROM": "e2b"})
    with platform.create(metadata=label, env={"FROM": "native"}) as native:
        pages = e2b.Sandbox.list(e2b.SandboxQuery(metadata=label), limit=1)
        listed = [pages.next_items(), pages.next_items()]
        said = e2b.Sandbox.connect(native.id).commands.run("echo $FROM").stdout
        assert native.refresh().expires_at is None
    seen = Sandbox.connect(ours.sandbox_id, client=platform.client)

    assert [[it.sandbox_id for it in page] for page in listed] == [[native.id], [ours.sandbox_id]]
    assert not pages.has_next
    assert (said, seen.run("echo $FROM").stdout) == ("native\n", "e2b\n")
    assert (seen.info.metadata, seen.info.network.mode) == (label, "internet")
    assert (ours.kill(), ours.kill(), ours.is_running()) == (True, False, False)


def test_connecting_lengthens_a_timeout_and_only_setting_it_shortens(platform, e2b, create):
    sandbox = create(timeout=1000)

    e2b.Sandbox.connect(sandbox.sandbox_id, timeout=10)
    assert 500 < seconds_left(sandbox) <= 1000
    e2b.Sandbox.connect(sandbox.sandbox_id, timeout=5000)
    assert seconds_left(sandbox) > 4000
    sandbox.set_timeout(0)

    assert not sandbox.is_running()
    with pytest.raises(e2b.NotFoundException):
        sandbox.get_info()
    eventually(lambda: not platform.traces_of(sandbox.sandbox_id))


@pytest.mark.slow
def test_a_pause_is_durable_and_only_connecting_ends_it(platform, e2b, create):
    sandbox = create()
    sleeper = sandbox.commands.run("sleep 1000", background=True, timeout=0)

    sandbox.pause()
    native = Sandbox.connect(sandbox.sandbox_id, client=platform.client).info
    paused = e2b.SandboxQuery(state=[e2b.SandboxState.PAUSED])

    assert (native.state, native.expires_at) == ("suspended", None)
    assert sandbox.sandbox_id in [it.sandbox_id for it in e2b.Sandbox.list(paused).next_items()]
    assert (sandbox.is_running(), visit(platform, sandbox).status_code) == (False, 502)
    with pytest.raises(e2b.SandboxException, match="is paused"):
        sandbox.commands.run("true")
    assert [it.pid for it in sandbox.connect(timeout=700).commands.list()] == [sleeper.pid]
    assert 350 < seconds_left(sandbox) <= 700


@pytest.mark.slow
def test_a_timeout_can_pause_and_traffic_resume(platform, newest, create):
    lifecycle = {"on_timeout": "pause", "auto_resume": True, "paused_retention": 7200}
    sandbox = create(lifecycle=lifecycle)
    native = Sandbox.connect(sandbox.sandbox_id, client=platform.client)
    server = sandbox.commands.run(SERVER, background=True, timeout=0)
    eventually(lambda: visit(platform, sandbox).status_code == 200)

    sandbox.set_timeout(0)
    with pytest.raises(newest.SandboxException):
        server.wait()
    eventually(lambda: native.refresh().state == "suspended")
    info = sandbox.get_info()

    assert (info.state, info.paused_expires_at - info.end_at) == ("paused", timedelta(hours=2))
    assert visit(platform, sandbox).text == f"{sandbox.sandbox_id}\n"
    assert seconds_left(sandbox) > 100


@pytest.mark.slow
def test_an_upload_that_is_under_way_does_not_undo_a_pause(platform, newest, create):
    sandbox = create()

    def content():
        yield bytes(2**20)
        eventually(lambda: sandbox.files.list("/tmp"))
        sandbox.pause()
        yield bytes(2**20)

    with httpx.Client(trust_env=False, timeout=120) as client:
        reply = client.post(sandbox.upload_url("/tmp/late"), content=content())

    assert (reply.status_code, sandbox.get_info().state) == (502, "paused")
    with pytest.raises(newest.NotFoundException):
        sandbox.set_timeout(100)


@pytest.mark.slow
def test_a_timeout_that_cannot_be_stored_still_stops_the_sandbox(platform, newest):
    tenant = platform.new_tenant(f"full-{secrets.token_hex(4)}", max_stored_mib=0)
    options = {"timeout": 1, "lifecycle": {"on_timeout": "pause"}, "api_key": tenant.key}

    with newest.Sandbox.create(**options) as sandbox:
        native = Sandbox.connect(sandbox.sandbox_id, client=tenant)
        eventually(lambda: native.refresh().state == "paused")

        assert sandbox.connect().commands.run("echo back").stdout == "back\n"


@pytest.mark.slow
def test_the_native_api_resumes_a_paused_sandbox_with_its_timeout_afresh(platform, create):
    sandbox = create(timeout=900)
    sandbox.pause()

    Sandbox.connect(sandbox.sandbox_id, client=platform.client).resume()

    assert sandbox.is_running()
    assert 450 < seconds_left(sandbox) <= 900


@pytest.mark.slow
def test_a_pause_without_memory_keeps_files_and_no_process(create):
    sandbox = create()
    sandbox.files.write("kept", "unflushed")
    sandbox.commands.run("sleep 1000", background=True, timeout=0)

    sandbox.pause(mode="filesystem")
    sandbox.connect(request_timeout=300)

    assert (sandbox.files.read("kept"), sandbox.commands.list()) == ("unflushed", [])


@pytest.mark.slow
def test_snapshots_and_forks_carry_the_state(newest, create):
    sandbox, name = create(), f"Snap-{secrets.token_hex(4)}"
    sandbox.files.write("step", "one")
    first = sandbox.create_snapshot(name)
    sandbox.files.write("step", "two")
    second = sandbox.create_snapshot(name)
    (child,) = sandbox.fork(timeout=2000)

    with child:
        assert (child.files.read("step"), seconds_left(child) > 1000) == ("two", True)
    assert create(first.snapshot_id).files.read("step") == "one"
    assert create(name).files.read("step") == "two"
    listed = sandbox.list_snapshots().next_items()
    assert [it.snapshot_id for it in listed] == [second.snapshot_id, first.snapshot_id]
    deleted = [newest.Sandbox.delete_snapshot(it.snapshot_id) for it in (first, second, first)]
    assert deleted == [True, True, False]


@pytest.mark.slow
def test_metrics_are_the_guests_own(e2b, create):
    sandbox = create()
    total = sandbox.commands.run("awk '/MemTotal/ {print $2}' /proc/meminfo").stdout

    sample = sandbox.get_metrics()[-1]

    assert sample.mem_total == 1024 * int(total)
    assert 0 < sample.mem_used < sample.mem_total
    assert 0 < sample.disk_used < sample.disk_total
    assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []


@pytest.mark.slow
def test_a_private_port_takes_its_own_token_and_the_guest_sees_none(platform, create):
    network = {"allow_public_traffic": False, "mask_request_host": "app.test:${PORT}"}
    sandbox, other = create(network=network), create()
    echo = (
        "import http.server as s\n"
        "class H(s.BaseHTTPRequestHandler):\n"
        "  def do_GET(h): h.send_response(200); h.end_headers(); h.wfile.write(bytes(h.headers))\n"
        "s.HTTPServer(('', 8000), H).serve_forever()"
    )
    sandbox.files.write("echo.py", echo)
    sandbox.commands.run("python3 echo.py", background=True)
    token = {"e2b-traffic-access-token": sandbox.traffic_access_token}
    foreign = {"e2b-traffic-access-token": other.traffic_access_token}

    eventually(lambda: visit(platform, sandbox, **token).status_code == 200)
    heard = visit(platform, sandbox, **token, Copy=sandbox._envd_access_token).text

    assert "Host: app.test:8000" in heard
    assert "fy1." not in heard
    assert [visit(platform, sandbox, **it).status_code for it in ({}, foreign)] == [403, 403]
    assert [visit(platform, other, port).status_code for port in (8000, 49999)] == [502, 403]
    Sandbox.connect(other.sandbox_id, client=platform.client).ports.expose(8000)
    assert visit(platform, other, **token).status_code == 403


def test_tokens_open_one_sandbox_and_die_with_their_key(platform, newest, create):
    key = platform.client.create_key("short-lived")
    stranger = platform.new_tenant(f"e2b-{secrets.token_hex(4)}")
    sandbox = create()
    through_key = newest.Sandbox.connect(sandbox.sandbox_id, api_key=key.key)
    url = through_key.download_url("/etc/hostname")
    token = {"X-Access-Token": through_key._envd_access_token}

    with httpx.Client(base_url=platform.url, trust_env=False, timeout=120) as anyone:

        def answers():
            return [anyone.get(url).status_code, anyone.get("/health", headers=token).status_code]

        assert answers() == [200, 204]
        assert anyone.get("/health", headers=token | {"E2b-Sandbox-Id": "other"}).status_code == 401
        assert anyone.get("/health").status_code == 401
        for path in ("/metrics", "/v1/sandboxes"):
            assert anyone.get(path, headers={"E2b-Sandbox-Id": "any"}).status_code == 404
        platform.client.revoke_key(key.id)
        assert answers() == [401, 401]
    assert sandbox.is_running()
    with pytest.raises(newest.NotFoundException):
        newest.Sandbox.connect(sandbox.sandbox_id, api_key=stranger.key)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"mcp": {"duckduckgo": {}}, "template": "base"}, "mcp"),
        ({"network": {"egress_proxy": {"address": "proxy.test:1080"}}}, "egressProxy"),
        ({"network": {"https_ports": [8443]}}, "httpsPorts"),
        ({"network": {"dns_servers": ["192.0.2.1"]}}, "dnsServers"),
        ({"network": {"expose_localhost_ports": False}}, "exposeLocalhostPorts"),
        ({"network": {"deny_out": ["example.test"]}}, "denyOut"),
        ({"network": {"rules": {"a.test": [{"transform": {"headers": {"Host": "b"}}}]}}}, "rules"),
        ({"memory_mb": 1}, "memoryMB"),
        ({"template": "browser"}, "--recipe browser"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(newest, options, named):
    label = {"run": secrets.token_hex(4)}

    with pytest.raises(newest.SandboxException, match=named):
        newest.Sandbox.create(**options, metadata=label)

    assert newest.Sandbox.list(newest.SandboxQuery(metadata=label)).next_items() == []


def test_an_option_of_a_later_client_is_refused_by_name(api):
    reply = api.post("/v2/sandboxes", json={"templateID": "base", "gpus": 1})

    assert reply.json() == {"code": 400, "message": "gpus: Fireyard does not support this."}
