"""Exposed ports, through which outside clients reach a sandbox's HTTP and WebSocket servers."""

from datetime import datetime

from pydantic import Field

from fireyard.model.fields import Model, Request

SANDBOX_HEADER = "Fireyard-Sandbox"
PORT_HEADER = "Fireyard-Port"
TOKEN_HEADER = "Fireyard-Port-Token"
TOKEN_PARAMETER = "fireyard_token"


class ExposePort(Request):
    """A request to expose a port."""

    public: bool = Field(
        False, description="Allow anyone who knows the address to connect, with no token."
    )
    keep_host: bool = Field(
        False,
        description="Give the server the Host header that the client sent. By default the server "
        "gets `localhost`, because development servers reject other names.",
    )


class PortInfo(Model):
    """An exposed port, and how to reach it."""

    port: int
    public: bool = Field(description="Whether the port can be reached without a token.")
    keep_host: bool = Field(True, description="Whether the server gets the client's Host header.")
    url: str | None = Field(
        description="The port's own URL. Null if the platform has no domain for exposed ports."
    )
    token: str | None = Field(description="The token that a private port requires.")
    headers: dict[str, str] = Field(
        description="Headers that route a request from the API's own address to this port."
    )
    created_at: datetime

    @property
    def link(self) -> str | None:
        """The URL to open in a browser, with the token. None if the port has no `url`."""
        return (
            f"{self.url}/?{TOKEN_PARAMETER}={self.token}" if self.url and self.token else self.url
        )
