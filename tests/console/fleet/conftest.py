import pytest

from harness.sealed_platform import sealed_platform


@pytest.fixture(scope="package")
def platform(tmp_path_factory):
    settings = {"pools": "{}", "host_memory_mib": 4096, "max_workers": 3, "fleet_seconds": 1}
    with sealed_platform(tmp_path_factory.mktemp("console"), 2, **settings) as (platform, _, _):
        platform.client.fleet.switch(growing="off", retiring="off")
        yield platform
