from contextlib import ExitStack

import pytest

from fireyard.images.bundle import guest_bundle
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.template import base_template
from harness.internet import ADDRESSES, NAMESERVER, Internet
from harness.platform import FIREYARD, SHORT_LIMITS, Platform
from harness.sealed import forwarding, sealed_pair


@pytest.fixture(scope="package")
def platform(tmp_path_factory):
    cache = BuildCache(default_cache_dir())
    guest_bundle(cache), base_template(cache)  # Nothing can be downloaded in there.
    folder = tmp_path_factory.mktemp("console")
    (folder / "web").mkdir()
    with ExitStack() as stack:
        ours, theirs = stack.enter_context(sealed_pair(ADDRESSES))
        internet = stack.enter_context(Internet(ours, theirs, folder / "web").running())
        (folder / "ca.pem").write_text(internet.authority.certificate)
        platform = Platform(
            folder / "data",
            program=[*ours.prefix, *FIREYARD],
            egress_nameservers=NAMESERVER,
            egress_public_nameservers=NAMESERVER,
            egress_ca_file=folder / "ca.pem",
            pools="{}",
            host_memory_mib=4096,
            max_workers=3,
            fleet_seconds=1,
            **SHORT_LIMITS,
        )
        stack.enter_context(forwarding(platform.port, ours))
        stack.enter_context(platform.cleaned_up())
        platform.up("--workers", 2)
        platform.client.fleet.switch(growing="off", retiring="off")
        yield platform
    platform.assert_clean_logs("control")
