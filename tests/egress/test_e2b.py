"""E2B's network options, header rules and secrets, through its own client."""

import secrets

import e2b
import pytest

from harness.e2b_clients import aimed_at

EVERYTHING = "0.0.0.0/0"


@pytest.fixture(autouse=True)
def _aimed(platform):
    with aimed_at(platform):
        yield


def reached(sandbox):
    script = (
        "for h in allowed.test other.test; do curl -fkso /dev/null https://$h && echo $h; done; :"
    )
    return sandbox.commands.run(script).stdout.split()


def rule(**headers):
    return [{"transform": {"headers": headers}}]


@pytest.mark.slow
def test_the_internet_is_open_until_it_is_denied(internet):
    with e2b.Sandbox.create() as sandbox:
        assert reached(sandbox) == ["allowed.test", "other.test"]
        sandbox.update_network({"deny_out": [EVERYTHING], "allow_out": ["allowed.test"]})
        assert reached(sandbox) == ["allowed.test"]
        assert sandbox.get_info().network["allow_out"] == ["allowed.test"]
        sandbox.update_network({"allow_internet_access": False})
        assert reached(sandbox) == []


@pytest.mark.slow
def test_the_default_is_what_the_ceiling_allows_and_more_is_refused(platform, internet):
    name = f"capped-{secrets.token_hex(4)}"
    tenant = platform.new_tenant(name)
    tenant.set_network(name, ceiling={"allow": ["allowed.test"]})
    beyond = {"allow_out": ["other.test"]}

    with e2b.Sandbox.create(api_key=tenant.key) as sandbox:
        assert reached(sandbox) == ["allowed.test"]
    with pytest.raises(e2b.SandboxException, match="ceiling"):
        e2b.Sandbox.create(api_key=tenant.key, network=beyond)


@pytest.mark.slow
def test_rules_add_headers_and_secrets_that_the_guest_never_sees(platform, internet):
    name, first, second = (f"s-{secrets.token_hex(8)}" for _ in range(3))
    e2b.Secret.create(name, first)
    rules = {
        "allowed.test": rule(Authorization=f"Bearer {e2b.Secret.fill(name)}", Version="1"),
        "*.allowed.test": rule(Version="wide", Other="wide"),
        "api.allowed.test": rule(Version="exact"),
    }

    def sent(sandbox, host="allowed.test", flags=""):
        said = sandbox.commands.run(f"curl -sS {flags} https://{host}/echo/json").stdout
        assert first not in said
        headers = internet.web.requests[-1].headers
        return [headers.get(it) for it in ("authorization", "version", "other")]

    with e2b.Sandbox.create(network={"rules": rules}) as sandbox:
        assert sent(sandbox) == [f"Bearer {first}", "1", None]
        assert sent(sandbox, "api.allowed.test") == [None, "exact", None]
        assert e2b.Secret.update(name, second).version == 2
        with sandbox.fork(timeout=600)[0] as child:
            assert sent(child) == [f"Bearer {second}", "1", None]
        assert second not in platform.sql("TABLE e2b_secrets") + repr(e2b.Secret.get_info(name))
        e2b.Secret.destroy(name)
        assert "no secret" in sandbox.commands.run("curl -s https://allowed.test").stdout
        sandbox.update_network({})
        # With no rule, the guest sees the test host's own certificate.
        assert sent(sandbox, flags="--insecure") == [None] * 3
