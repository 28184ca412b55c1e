"""A platform in a sealed network, with the `docker` recipe and a registry of one image."""

import os

import pytest

from fireyard.model.presets import PRESETS
from harness.sealed_platform import sealed_platform
from harness.small_image import REGISTRY, publish_small_image
from harness.waiting import PATIENCE_SECONDS


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    # Docker and its containers keep an emulated guest's agent waiting for longer than usual.
    settings = {"guest_silence_seconds": max(120, PATIENCE_SECONDS), "clock_check_seconds": 2}
    with sealed_platform(tmp_path_factory.mktemp("machine"), **settings) as world:
        yield world


@pytest.fixture(scope="package")
def platform(world):
    return world[0]


@pytest.fixture(scope="package")
def internet(world):
    publish_small_image(world[1].web.folder)
    return world[1]


def build_with_debian(platform, internet, name, *source, **size):
    """Build a template that boots systemd, or import its prebuilt files if there are any."""
    if folder := os.environ.get("FIREYARD_TEST_ARCHIVES"):
        archive = f"{folder}/{name}.tar"
        platform.client.templates.build(name, archive=archive, init="systemd", **size)
    else:
        internet.web.mirrored = PRESETS["debian"]
        platform.cli("template", "build", name, *source)
    return name


@pytest.fixture(scope="package")
def docker(platform, internet):
    """The name of the template that the recipe builds."""
    size = {"memory_mib": 1536, "disk_mib": 4096}
    return build_with_debian(platform, internet, "docker", "--recipe", "docker", **size)


@pytest.fixture(scope="package")
def systemd(platform, internet):
    """The name of a template that only adds systemd to `base`."""
    install = "apt-get update && apt-get install -y --no-install-recommends systemd dbus"
    source = ("--parent", "base", "--init", "systemd", "--allow", "debian:read", "--run", install)
    return build_with_debian(platform, internet, "systemd", *source)


@pytest.fixture
def docker_and_registry(platform, docker):
    """Limit "the internet" to the registry. Only the gateway trusts the test hosts' CA."""
    platform.client.set_network("default", ceiling={"allow": [REGISTRY]})
    yield
    platform.client.set_network("default", ceiling=None)
