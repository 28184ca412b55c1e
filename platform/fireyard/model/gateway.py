"""What control, a worker and its gateway say to each other about sandboxes' networks."""

from typing import Literal

from pydantic import Field

from fireyard.model.credentials import Binding
from fireyard.model.errors import Problem
from fireyard.model.fields import Model
from fireyard.model.fingerprints import Fingerprint
from fireyard.model.network import EgressDecision, NetworkPolicy

# From 192.0.0.0/29, which is reserved for use inside one host and so hides no real address.
GATEWAY_ADDRESS = "192.0.0.1"
GUEST_ADDRESS = "192.0.0.2"

CREDENTIALS_PATH = "/internal/v1/credentials/{sandbox_id}"
SENT_VALUES_PATH = "/internal/v1/credentials/{sandbox_id}/sent"
DECISIONS_PATH = "/internal/v1/decisions"

MASK_LEASE_SECONDS = 0.5
"""How long a gateway may use its list of sent values, and so how long a new value must wait."""


class EgressSettings(Model):
    """All that a gateway needs to serve one sandbox. A higher version supersedes a lower."""

    version: int
    policy: NetworkPolicy
    ceiling: NetworkPolicy | None
    credentials: list[Binding]
    key: str = Field(repr=False)
    """Seals this placement's requests for credentials, and control's replies."""
    masked_hosts: list[str] = []
    """The hosts to which the project has sent a credential, whether or not this sandbox has it."""
    masks_every_host: bool = False
    """Set instead of `masked_hosts` if there are too many to list."""
    project_id: str | None = None
    organisation_id: str | None = None


class EgressInForce(Model):
    version: int


class HostCa(Model):
    """What a host's gateway signs certificates with."""

    format_version: Literal[1] = 1
    certificate: str
    private_key: str = Field(repr=False)


class GatewayHello(Model):
    """A gateway process serves the sandboxes whose ids hash to its shard."""

    shard: int
    shards: int
    namespaces: dict[str, int]
    """The sandboxes that it already serves, each with its network namespace's inode."""
    wants_journal_file: bool = False


class Attachment(Model):
    sandbox_id: str
    namespace: int
    settings: EgressSettings


class GatewayRequest(Model):
    """An attachment for a namespace that the gateway does not serve comes with its listeners."""

    has_journal_file: bool = False
    """The order comes with the file in which unreported decisions outlive a gateway's crash."""
    authority: HostCa | None = None
    attach: Attachment | None = None
    detach: list[str] = []


class GatewayReport(Model):
    """The reply to each order, once it is carried out."""

    decisions: dict[str, list[EgressDecision]]


class DecisionBatch(GatewayReport):
    host: str


class Nonced(Model):
    """A request to control, or the answer, which repeats the request's nonce."""

    nonce: str


class CredentialRequest(Nonced):
    host: str
    port: int
    method: str
    path: str


class CredentialHeader(Model):
    id: str
    name: str
    header: str
    content: str = Field(repr=False)
    secrets: list[str] = Field(repr=False)
    """What must not come back to the guest."""


class CredentialGrant(Nonced):
    headers: list[CredentialHeader] = []
    refusal: Problem | None = None
    retry_after: float | None = None
    is_masked: bool = False
    """Every gateway of the project masks these values. A gateway sends no value without this."""


class SentValue(Model):
    """A value that has been sent to one of `hosts`, any of which may repeat it."""

    format_version: Literal[1] = 1
    hosts: list[str]
    fingerprints: list[Fingerprint]


class SentValuesRequest(Nonced):
    after: int


class SentValuesPage(Nonced):
    values: list[SentValue]
    cursor: int
    is_last: bool
