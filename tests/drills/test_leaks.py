"""runbooks/leaked-key.md, pasted into a shell."""

import json
import secrets
from datetime import UTC, datetime

import pytest

from fireyard import AuthenticationError, Client, Sandbox
from harness.runbooks import Runbook
from harness.sealed_platform import sealed_platform

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

NETWORK = {"allow": ["allowed.test"]}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with sealed_platform(tmp_path_factory.mktemp("leaks"), pools="{}") as world:
        yield world


def paste(platform, *headings, **variables):
    variables = {"FIREYARD_URL": platform.url} | variables
    return Runbook("leaked-key").run(headings, platform, **variables)


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f")


def test_a_leaked_key_is_traced_and_revoked_with_all_that_it_made(world):
    platform, _, _ = world
    owner = platform.new_tenant("acme")
    leaked = owner.create_key("ci", role="admin")
    finder = Client(platform.url, leaked.key)
    honest = Sandbox.create(client=finder)
    honest.run("echo kept >/dev/shm/note")
    since = now()
    spare_key = finder.create_key("backdoor", role="admin")
    rogue = Sandbox.create(client=finder, network=NETWORK)
    known = {"LEAKED": leaked.key, "SINCE": since}

    found = paste(platform, "Trace an API key", **known)

    assert "create_key" in found
    listed = {json.loads(line)["id"] for line in found.splitlines() if line.startswith('{"id"')}
    assert listed == {spare_key.id, rogue.id}

    printed = paste(
        platform,
        *("Trace an API key", "Revoke the key", "Clean up after the key", "Verify the key"),
        **known,
        ROGUE_KEYS=spare_key.id,
        ROGUE_SANDBOXES=rogue.id,
    )

    for key in (leaked, spare_key):
        with pytest.raises(AuthenticationError):
            Client(platform.url, key.key).identity()
    assert sorted(key.name for key in owner.list_keys() if not key.revoked_at) == ["admin", "ci"]
    (new_key,) = (line for line in printed.splitlines() if line.startswith("e2b_"))
    renewed = Client(platform.url, new_key)
    assert Sandbox.connect(honest.id, client=renewed).run("cat /dev/shm/note").stdout == "kept\n"
    held = Sandbox.connect(rogue.id, client=renewed).info
    assert (held.state, leaked.id in held.quarantine.reason) == ("paused", True)


def test_a_leaked_credential_is_traced_replaced_and_withdrawn(world, tmp_path):
    platform, internet, _ = world
    owner = platform.new_tenant("globex")
    old, new = secrets.token_hex(8), secrets.token_hex(8)
    owner.credentials.create("github", hosts=["allowed.test"], value=old)
    running, suspended = (Sandbox.create(client=owner, network=NETWORK) for _ in range(2))

    def sent_by(box, path):
        assert box.run(f"curl -fsSk https://allowed.test/{path}").exit_code == 0
        return internet.web.requests[-1].headers.get("authorization")

    sent_by(running, "before")
    known = {"FIREYARD_API_KEY": owner.key, "CREDENTIAL": "github", "SINCE": now()}
    assert sent_by(suspended, "odd") == f"Bearer {old}"
    suspended.suspend()

    found = paste(platform, "Trace a credential", **known)

    assert f"1 {suspended.id}\tGET\tallowed.test\t/odd" in found
    assert running.id not in found

    (tmp_path / "value").write_text(f"{new}\n")
    paste(platform, "Replace the credential", **known, VALUE_FILE=str(tmp_path / "value"))
    suspended.resume()
    assert [sent_by(box, "after") for box in (running, suspended)] == [f"Bearer {new}"] * 2
    assert "/after" in paste(platform, "Verify the credential", **known)

    paste(platform, "Revoke the credential", "Verify the credential", **known)
    assert sent_by(running, "last") is None
