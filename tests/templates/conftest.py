import pytest

from harness import container_images
from harness.platform import SHORT_LIMITS, Platform

LOGIN = ("builder", "correct horse:battery")


@pytest.fixture(scope="package")
def platform(tmp_path_factory):
    """Two hosts, and objects that are removed as soon as nothing needs them."""
    settings = SHORT_LIMITS | {"object_retention_seconds": 1, "host_silence_seconds": 8}
    with Platform(tmp_path_factory.mktemp("templates"), **settings).cleaned_up() as platform:
        platform.up_with_workers(2)
        yield platform
    platform.assert_clean_logs("control", "worker-1", "worker-2")


@pytest.fixture
def templates(platform):
    return platform.client.templates


@pytest.fixture(scope="package")
def publish(tmp_path_factory):
    """Pushes an image to a real registry that asks for a password, and returns build options."""
    with container_images.registry(tmp_path_factory.mktemp("registry"), LOGIN) as port:

        def push(image, name):
            container_images.push(image, port, name, LOGIN)
            login = dict(zip(("username", "password"), LOGIN, strict=True))
            return {"image": f"127.0.0.1:{port}/{name}", "logins": {f"127.0.0.1:{port}": login}}

        yield push
