"""A platform of two hosts in a sealed network, with test hosts for an internet."""

import secrets
from contextlib import ExitStack

import pytest

from fireyard.images.bundle import guest_bundle
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.template import base_template
from harness.guest_python import install_packages
from harness.internet import ADDRESSES, NAMESERVER, Internet
from harness.platform import FIREYARD, SHORT_LIMITS, Platform
from harness.sealed import forwarding, sealed_pair


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    cache = BuildCache(default_cache_dir())
    guest_bundle(cache), base_template(cache)  # Nothing can be downloaded in there.
    folder = tmp_path_factory.mktemp("sealed")
    (folder / "web").mkdir()
    with ExitStack() as stack:
        ours, theirs = stack.enter_context(sealed_pair(ADDRESSES))
        internet = stack.enter_context(Internet(ours, theirs, folder / "web").running())
        # As Windows would save it.
        authority = "\ufeff" + internet.authority.certificate.replace("\n", "\r\n")
        (folder / "ca.pem").write_text(authority)
        platform = Platform(
            folder / "data",
            program=[*ours.prefix, *FIREYARD],
            egress_nameservers=NAMESERVER,
            egress_public_nameservers=NAMESERVER,
            egress_ca_file=folder / "ca.pem",
            egress_open="10.77.0.0/16",
            egress_closed="api.platform.test, 10.77.200.0/24",
            egress_connections=24,
            egress_mib_per_second=8,
            gateway_processes=2,
            gateway_call_seconds=5,
            host_memory_mib=3 * 512,
            **SHORT_LIMITS,
        )
        stack.enter_context(forwarding(platform.port, ours))
        stack.enter_context(platform.cleaned_up())
        platform.up_with_workers(2)
        yield platform, internet, ours
    platform.assert_clean_logs("control", "gateway-1", "gateway-2", "worker-1", "worker-2")


@pytest.fixture(scope="package")
def platform(world):
    return world[0]


@pytest.fixture
def internet(world):
    world[1].forget()
    return world[1]


@pytest.fixture(scope="package")
def guest(platform):
    """One sandbox for most tests, each of which first sets its policy."""
    with platform.create() as box:
        yield box


@pytest.fixture
def credential(platform):
    """Makes credentials, and revokes them afterwards. Returns each with its value."""
    with ExitStack() as stack:

        def make(name="token", hosts=("allowed.test",), client=platform.client, **options):
            value = f"sk/{secrets.token_hex(16)}"
            made = client.credentials.create(name, hosts=hosts, value=value, **options)
            stack.callback(client.credentials.revoke, made.id)
            return made, value

        yield make


@pytest.fixture(scope="package")
def python(guest):
    return install_packages(guest, "certifi", "idna", "requests", "urllib3", "websockets")
