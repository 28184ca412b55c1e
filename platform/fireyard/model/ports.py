from datetime import datetime

from pydantic import Field

from fireyard.model.fields import Model, Request

SANDBOX_HEADER = "Fireyard-Sandbox"
PORT_HEADER = "Fireyard-Port"
TOKEN_HEADER = "Fireyard-Port-Token"
TOKEN_PARAMETER = "fireyard_token"


class ExposePort(Request):
    public: bool = Field(False, description="Let anyone who has the address in, with no token.")


class PortInfo(Model):
    port: int
    public: bool
    url: str | None = Field(description="Its own host name, if the platform has a domain for them.")
    token: str | None = Field(description="What a private port demands.")
    headers: dict[str, str] = Field(description="With these, the API's own address leads to it.")
    created_at: datetime

    @property
    def link(self) -> str | None:
        """The address to open in a browser."""
        return (
            f"{self.url}/?{TOKEN_PARAMETER}={self.token}" if self.url and self.token else self.url
        )
