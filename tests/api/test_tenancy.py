import os
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from fireyard import (
    AuthenticationError,
    Client,
    ConflictError,
    ForbiddenError,
    NotFoundError,
    RateLimitError,
    Sandbox,
)
from fireyard.control.secrets.worker_ca import new_control_context
from fireyard.serving.certificates import certificate_request, new_private_key
from fireyard.serving.tls import configure_mutual_tls
from harness.http import assert_problem
from harness.link_authority import steal_link_authority
from harness.waiting import eventually


@pytest.fixture
def tenant(platform):
    """Makes a new organisation, and returns its name and an admin key."""

    def make(**quota):
        name = platform.client.create_organisation(f"org-{os.urandom(4).hex()}", **quota).name
        return name, platform.client.create_key("admin", role="admin", organisation=name).key

    return make


def test_another_organisations_sandbox_is_a_404_on_every_route(platform, shared_box, tenant):
    command = shared_box.start("true")
    with platform.http(tenant()[1]) as stranger:
        routes = [
            (method, path.format(sandbox_id=shared_box.id, command_id=command.id, port=80))
            for path, methods in stranger.get("/openapi.json").json()["paths"].items()
            for method in methods
            if "{sandbox_id}" in path
        ]
        assert len(routes) > 15
        for method, path in routes:
            body = {"reason": "spam"} if path.endswith("/quarantine") else {}
            assert_problem(stranger.request(method, path, json=body), 404, "sandbox_not_found")
        assert stranger.get("/v1/sandboxes").json()["items"] == []
    with (
        Sandbox.create(client=Client(platform.url, tenant()[1])) as theirs,
        pytest.raises(NotFoundError),
    ):
        Sandbox.connect(theirs.id, client=platform.client)


def test_every_route_but_the_health_checks_needs_a_key(platform):
    with platform.http("e2b_" + "0" * 40) as stranger:
        paths = stranger.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path] if "/v1" in path]
        for method, path in routes:
            assert_problem(stranger.request(method, path), 401, "unauthenticated")
        del stranger.headers["authorization"]
        assert stranger.get("/v1/sandboxes").headers["www-authenticate"] == "Bearer"
        assert stranger.get("/healthz").text == stranger.get("/readyz").text == "ok"
        counted = 'fireyard_http_response_seconds_count{operation="list_sandboxes",status="401"}'
        assert counted in stranger.get("/metrics").text


def test_a_user_sees_its_project_and_an_admin_its_organisation(platform, tenant):
    admin = Client(platform.url, tenant()[1])
    admin.create_project("other")
    user, neighbour = (
        Client(platform.url, admin.create_key("ci", project=project).key)
        for project in ("default", "other")
    )

    with Sandbox.create(client=user) as box:
        assert [info.id for info in admin.list_sandboxes()] == [box.id]
        assert list(neighbour.list_sandboxes()) == []
        with pytest.raises(NotFoundError):
            Sandbox.connect(box.id, client=neighbour)
    assert [project.name for project in admin.list_projects()] == ["default", "other"]
    with pytest.raises(ConflictError):
        admin.create_project("other")


def test_roles_bound_what_a_key_may_manage(platform, tenant):
    name, key = tenant()
    admin = Client(platform.url, key)
    user = Client(platform.url, platform.client.create_key("plain").key)

    for attempt in (
        lambda: user.create_key("more", role="admin"),
        lambda: user.create_project("more"),
        lambda: list(user.list_keys()),
        lambda: list(user.list_hosts()),
        lambda: admin.create_organisation("more"),
        lambda: admin.set_quota(name, max_sandboxes=None),
        lambda: list(admin.list_organisations()),
        lambda: list(admin.list_hosts()),
    ):
        with pytest.raises(ForbiddenError):
            attempt()
    for attempt in (
        lambda: admin.create_key("theirs", organisation="default"),
        lambda: admin.revoke_key(user.identity().id),
        lambda: admin.get_organisation("default"),
    ):
        with pytest.raises(NotFoundError):
            attempt()


def test_a_key_is_stored_only_as_a_hash(platform):
    made = platform.client.create_key("secret")

    dump = subprocess.check_output(["pg_dump", "-h", f"/run/{platform.name}", "-U", "postgres"])

    assert made.id.encode() in dump
    assert made.key.removeprefix("e2b_").encode() not in dump
    assert made.key not in repr(list(platform.client.list_keys()))
    assert not any(made.key in log.read_text() for log in (platform.data_dir / "logs").iterdir())


def test_the_cli_revokes_a_key_by_its_value(platform):
    leaked = platform.client.create_key("leaked")

    assert leaked.id in platform.cli("key", "revoke", leaked.key).stderr

    with pytest.raises(AuthenticationError):
        Client(platform.url, leaked.key).identity()


def test_revoking_a_key_refuses_its_requests_and_ends_its_streams(platform, shared_box):
    made = platform.client.create_key("leaked")
    box = Sandbox.connect(shared_box.id, client=Client(platform.url, made.key))
    events = box.stream("sleep 60")
    next(events)

    platform.client.revoke_key(made.id)

    with pytest.raises(AuthenticationError):
        box.refresh()
    with pytest.raises(AuthenticationError, match="revoked"):
        next(events)


def test_a_quota_holds_under_concurrent_creates_and_is_given_back(platform, tenant):
    name, key = tenant(max_sandboxes=2)
    with platform.http(key) as api, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: api.post("/v1/sandboxes"), range(8)))

        made = [reply.json()["id"] for reply in replies if reply.status_code == 201]
        assert len(made) == 2
        for reply in replies:
            if not reply.is_success:
                assert "2 sandboxes" in assert_problem(reply, 429, "quota_exceeded")["detail"]
        assert platform.client.get_organisation(name).used_memory_mib == 1024
        for sandbox_id in made:
            api.delete(f"/v1/sandboxes/{sandbox_id}")
    assert platform.client.get_organisation(name).used_sandboxes == 0


def test_each_limit_of_a_quota_is_set_on_its_own(platform, tenant):
    name, key = tenant(max_vcpus=1)
    client = Client(platform.url, key)

    changed = platform.client.set_quota(name, max_memory_mib=600)

    assert (changed.max_vcpus, changed.max_memory_mib) == (1, 600)
    with pytest.raises(RateLimitError, match="1 vCPUs"):
        Sandbox.create(client=client, vcpus=2)
    with pytest.raises(RateLimitError, match="600 MiB"):
        Sandbox.create(client=client, memory_mib=1024)
    assert platform.client.set_quota(name, max_vcpus=None).max_vcpus is None


def test_a_rate_limit_refuses_one_organisation_and_the_sdk_waits_it_out(platform, api, tenant):
    name, key = tenant(requests_per_second=1)
    with platform.http(key) as limited:
        refused = eventually(lambda: [r for r in [limited.get("/v1/identity")] if r.is_error])[0]

    assert_problem(refused, 429, "rate_limited")
    assert refused.headers["retry-after"] == "1"
    assert api.get("/v1/identity").is_success
    assert Client(platform.url, key).identity().organisation == name


def test_a_worker_accepts_only_control(platform, api):
    url = platform.sql("SELECT url FROM hosts WHERE name = 'worker-1'") + "/v1/sandboxes/none"
    key = new_private_key()
    registration = {
        "host": "control",
        "url": "https://127.0.0.1:9",
        "certificate_request": certificate_request(key),
        "gateway_certificate_request": certificate_request(key),
        "loads": {},
        "vmm": "qemu",
        "vmm_version": "0",
        "worker_release": "0",
        "memory_mib": 0,
        "max_sandboxes": 0,
    }
    assert_problem(api.post("/internal/v1/register", json=registration), 401, "unauthenticated")
    with platform.http((platform.data_dir / "worker-token").read_text()) as worker:
        admission = worker.post("/internal/v1/register", json=registration).json()
    platform.sql("DELETE FROM hosts WHERE name = 'control'")

    def call(certificate):
        tls = ssl.create_default_context(cadata=admission["authority"])
        tls.check_hostname, tls.verify_flags = False, ssl.VERIFY_DEFAULT
        if certificate:
            configure_mutual_tls(tls, key, certificate, admission["authority"])
        return httpx.delete(url, params={"generation": 1}, verify=tls, trust_env=False)

    for certificate in (None, admission["certificate"]):
        with pytest.raises((httpx.TransportError, ssl.SSLError)):
            call(certificate)
    as_control = new_control_context(steal_link_authority(platform))
    as_control.check_hostname = False
    assert httpx.delete(
        url, params={"generation": 1}, verify=as_control, trust_env=False
    ).is_success
