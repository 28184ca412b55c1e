"""Storing credentials. tests/egress has their use."""

import json

import pytest

from fireyard import ConflictError, NotFoundError
from fireyard.model import limits
from harness.http import assert_problem

VALUE = "the-value-itself"
GOOD = {"name": "good", "hosts": ["api.example.com"], "value": VALUE}


@pytest.mark.parametrize(
    ("changes", "field", "advice"),
    [
        ({"value": f"{VALUE}\r\nHost: other"}, "value", "one line"),
        ({"value": VALUE * limits.CREDENTIAL_BYTES}, "value", "the limit is"),
        ({"value": " \n"}, "value", "at least"),
        ({"value": None}, "body", "give `value`"),
        ({"secret": {"id": "a"}}, "body", "not both"),
        ({"hosts": [f"https://me:{VALUE}@api.example.com/v1"]}, "hosts.0", "'api.example.com'"),
        ({"hosts": ["192.0.2.1"]}, "hosts.0", "give a name"),
        ({"hosts": ["*.com"]}, "hosts.0", "too wide"),
        ({"path_prefix": "/a/../b"}, "path_prefix", "without `.`, `..`"),
        ({"header": "Content-Length"}, "header", "belongs to HTTP"),
        ({"format": "Bearer"}, "format", "{value}"),
        ({"scope": "sandbox"}, "body", "go together"),
    ],
)
def test_a_mistake_is_named_without_repeating_the_value(api, changes, field, advice):
    reply = api.post("/v1/credentials", json=GOOD | changes)

    assert advice in assert_problem(reply, 400, "invalid_request", field)["detail"]
    assert VALUE not in reply.text


def test_where_a_credential_may_go_cannot_be_changed(platform, api):
    once = {"json": GOOD, "headers": {"Idempotency-Key": "once"}}
    made = api.post("/v1/credentials", **once).json()
    path = f"/v1/credentials/{made['id']}"

    assert api.post("/v1/credentials", **once).json() == made
    other = once | {"json": GOOD | {"value": "another value"}}
    assert_problem(api.post("/v1/credentials", **other), 409, "already_exists")
    with pytest.raises(ConflictError, match="already has a credential 'good'"):
        platform.client.credentials.create(**GOOD)
    assert_problem(
        api.patch(path, json={"hosts": ["thief.example"]}), 400, "invalid_request", "hosts"
    )
    assert api.delete(path).status_code == api.delete(path).status_code == 204
    assert_problem(api.patch(path, json={"value": VALUE}), 404, "credential_not_found")
    assert platform.sql(f"SELECT sealed IS NULL FROM credentials WHERE id = '{made['id']}'") == "t"


def test_only_an_admin_may_refer_to_secrets_manager(platform, api):
    body = GOOD | {"value": None, "secret": {"id": "fireyard/dev/default/token"}}
    with platform.http(platform.client.create_key("plain").key) as user:
        assert_problem(user.post("/v1/credentials", json=body), 403, "forbidden", "secret")

    assert_problem(api.post("/v1/credentials", json=body), 400, "secret_unreadable", "secret")


def test_a_sandboxs_own_credentials_end_with_it(platform, box):
    made = platform.client.credentials.create(**GOOD, sandbox=box.id)
    with pytest.raises(NotFoundError, match="none named 'good'"):
        platform.create(credentials=["good"])

    box.delete()

    assert platform.client.credentials.get(made.id).revoked_at


def test_the_cli_takes_a_value_from_stdin_and_never_shows_it(platform):
    create = ("credential", "create", "from-cli", "--host", "a.example.com,B.example.com.")
    shown = platform.cli(*create, "--json", input=f"{VALUE}\n").stdout
    shown += platform.cli("credential", "limit", "from-cli", 5).stdout
    platform.cli("credential", "revoke", "from-cli")

    listed = platform.cli("credential", "list", "--revoked", "--json").stdout

    (found,) = [found for found in json.loads(listed) if found["name"] == "from-cli"]
    assert (found["hosts"], found["uses_per_minute"]) == (["a.example.com", "b.example.com"], 5)
    assert VALUE not in shown + listed
