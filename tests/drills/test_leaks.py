"""runbooks/leaked-key.md, pasted into a shell."""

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
    return datetime.now(UTC).isoformat()


def test_a_leaked_key_is_traced_and_revoked_with_all_that_it_did(world):
    platform, _, _ = world
    owner = platform.new_tenant("acme")
    leaked = owner.create_key("ci", role="admin")
    finder = Client(platform.url, leaked.key)
    honest = Sandbox.create(client=finder)
    honest.run("echo kept >/dev/shm/note")
    since = now()
    decoy = Sandbox.create(client=owner, network=NETWORK)  # Another key does the same things.
    decoy.ports.expose(8000, public=True)
    spare_key = finder.create_key("backdoor", role="admin")
    rogue = Sandbox.create(client=Client(platform.url, spare_key.key), network=NETWORK)
    honest.update(network=NETWORK)
    honest.ports.expose(8000, public=True)
    assert honest.run("curl -fsSk https://allowed.test/loot").exit_code == 0
    known = {"LEAKED": leaked.key, "SINCE": since}

    found = paste(platform, "Trace an API key", **known)

    in_effect = found.partition("Still in effect:")[2].partition("Requests:")[0]
    listed = {tuple(line.split()[2:4]) for line in in_effect.strip().splitlines()[1:]}
    made = {("key", spare_key.id), ("sandbox", rogue.id)}
    assert listed == made | {("network", honest.id), ("port", honest.id)}
    assert ("run_command" in found, decoy.id in found) == (True, False)

    steps = ("Revoke the key", "Give the owner a new key", "Verify the key")
    owned = {"NAME": "ci", "ORG": "acme", "PROJECT": "default", "ROLE": "admin"}
    printed = paste(platform, *steps, **known, **owned)

    assert "Still in effect: nothing." in printed
    for key in (leaked, spare_key):
        with pytest.raises(AuthenticationError):
            Client(platform.url, key.key).identity()
    (new_key,) = (line for line in printed.splitlines() if line.startswith("e2b_"))
    renewed = Client(platform.url, new_key)
    honest = Sandbox.connect(honest.id, client=renewed)
    assert (honest.run("cat /dev/shm/note").stdout, list(honest.ports.list())) == ("kept\n", [])
    assert honest.run("curl -fsSk https://allowed.test/loot").exit_code != 0
    assert spare_key.id in Sandbox.connect(rogue.id, client=renewed).info.quarantine.reason
    assert decoy.run("curl -fsSk https://allowed.test/work").exit_code == 0
    assert [port.port for port in decoy.ports.list()] == [8000]


def test_a_leaked_credential_is_traced_replaced_and_withdrawn(world, tmp_path):
    platform, internet, _ = world
    owner = platform.new_tenant("globex")
    old, new = secrets.token_hex(8), secrets.token_hex(8)
    owner.credentials.create("github", hosts=["allowed.test"], value=old)
    running, suspended = (Sandbox.create(client=owner, network=NETWORK) for _ in range(2))

    def sent_by(box, path):
        assert box.run(f"curl -fsSk https://allowed.test/{path}").exit_code == 0
        return internet.web.requests[-1].headers.get("authorization")

    owner.credentials.create("decoy", hosts=["other.test"], value=secrets.token_hex(8))
    decoy = Sandbox.create(client=owner, network={"allow": ["other.test"]})
    assert decoy.run("curl -fsSk https://other.test/decoy").exit_code == 0
    sent_by(running, "before")
    known = {"FIREYARD_API_KEY": owner.key, "CREDENTIAL": "github"}
    assert sent_by(suspended, "odd") == f"Bearer {old}"
    suspended.suspend()

    found = paste(platform, "Trace a credential", **known)

    uses = {
        path: line for line in found.splitlines() for path in ("/before", "/odd") if path in line
    }
    assert (running.id in uses["/before"], suspended.id in uses["/odd"]) == (True, True)
    assert "/decoy" not in found

    (tmp_path / "value").write_text(f"{new}\n")
    paste(platform, "Replace the credential", **known, VALUE_FILE=str(tmp_path / "value"))
    suspended.resume()
    assert [sent_by(box, "after") for box in (running, suspended)] == [f"Bearer {new}"] * 2
    assert "/after" in paste(platform, "Verify the credential", **known)

    paste(platform, "Revoke the credential", "Verify the credential", **known)
    assert sent_by(running, "last") is None
