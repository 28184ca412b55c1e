"""How workers and gateways connect to the control plane."""

import ssl

from pydantic import FilePath

from fireyard.serving.settings import Settings


class ControlLinkSettings(Settings):
    """The control plane's address, and the CA of its certificate if the address is HTTPS."""

    control_url: str
    control_ca_file: FilePath | None = None

    def control_tls(self) -> ssl.SSLContext | bool:
        """Return aiohttp's `ssl` option for control. With a CA file, only that CA is trusted."""
        ca_file = self.control_ca_file
        return ssl.create_default_context(cafile=ca_file) if ca_file else True
