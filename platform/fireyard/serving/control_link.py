"""How workers and gateways connect to the control plane."""

import ssl

import aiohttp
from pydantic import FilePath

from fireyard.serving.settings import Settings


class ControlLinkSettings(Settings):
    """The control plane's address, and the CA of its certificate if the address is HTTPS."""

    control_url: str
    control_ca_file: FilePath | None = None


def open_control_session(settings: ControlLinkSettings) -> aiohttp.ClientSession:
    """Return an HTTP session that trusts only the control plane's CA, if there is one."""
    ca_file = settings.control_ca_file
    tls = ssl.create_default_context(cafile=ca_file) if ca_file else True
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls))
