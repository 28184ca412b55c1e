"""A platform in a sealed network."""

from contextlib import ExitStack, contextmanager

from fireyard.images.bundle import guest_bundle
from fireyard.images.cache import BuildCache, default_cache_dir
from fireyard.images.template import base_template
from harness.internet import ADDRESSES, NAMESERVER, Internet
from harness.platform import FIREYARD, SHORT_LIMITS, Platform
from harness.sealed import forwarding, sealed_pair


@contextmanager
def sealed_platform(folder, workers=1, **settings):
    """Yields it, its internet and its namespace."""
    cache = BuildCache(default_cache_dir())
    guest_bundle(cache), base_template(cache)  # Nothing can be downloaded in there.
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
            **SHORT_LIMITS | settings,
        )
        stack.enter_context(forwarding(platform.port, ours))
        stack.enter_context(platform.cleaned_up())
        platform.up_with_workers(workers)
        yield platform, internet, ours
    platform.assert_clean_logs("control", "gateway-1", "worker-1")
