"""Messages about sandboxes' networks between the control plane, a worker and its gateway."""

from typing import Literal

from pydantic import Field

from fireyard.model.approvals import ApprovalStatus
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
APPROVALS_PATH = "/internal/v1/approvals/{sandbox_id}"
DECISIONS_PATH = "/internal/v1/decisions"

MASK_LEASE_SECONDS = 0.5
"""How long a gateway may cache its list of sent values. A new value waits this long."""


class EgressSettings(Model):
    """Everything that a gateway needs to serve one sandbox. A higher version replaces a lower."""

    version: int
    policy: NetworkPolicy
    ceiling: NetworkPolicy | None
    """The organisation's maximum network policy."""
    credentials: list[Binding]
    key: str = Field(repr=False)
    """Encrypts the gateway's credential requests for this VM, and the control plane's replies."""
    masked_hosts: list[str] = []
    """The hosts to which any sandbox of the project has sent a credential."""
    masks_every_host: bool = False
    """Set instead of `masked_hosts` if there are too many hosts to list."""
    project_id: str | None = None
    """None if an older control plane sent the settings, as is `organisation_id`."""
    organisation_id: str | None = None
    full_policies: tuple[NetworkPolicy, NetworkPolicy | None] | None = None
    """The real `policy` and `ceiling`, if release 0.1.0 could not enforce them.

    `policy` then has the mode `none`, so an old worker or gateway fails closed.
    """

    @property
    def policies(self) -> tuple[NetworkPolicy, NetworkPolicy | None]:
        """The sandbox's policy, and the organisation's maximum policy."""
        return self.full_policies or (self.policy, self.ceiling)


class EgressInForce(Model):
    """A worker's reply: the version of a sandbox's egress settings that its gateway enforces."""

    version: int


class HostCa(Model):
    """The CA with which a host's gateway signs certificates. The egress CA signs this CA."""

    format_version: Literal[1] = 1
    certificate: str
    private_key: str = Field(repr=False)


class GatewayHello(Model):
    """The first message of a gateway process to its worker.

    Each gateway process serves the sandboxes whose ids hash to its shard.
    """

    shard: int
    shards: int
    namespaces: dict[str, int]
    """The inode of the network namespace of each sandbox that the process already serves."""
    wants_journal_file: bool = False


class Attachment(Model):
    """A sandbox for a gateway to serve, or new settings for a sandbox that it serves."""

    sandbox_id: str
    namespace: int
    """The inode of the sandbox's network namespace."""
    settings: EgressSettings


class GatewayRequest(Model):
    """A worker's request to a gateway process.

    If the gateway does not serve the attached namespace yet, the listening sockets are passed with
    the request.
    """

    has_journal_file: bool = False
    """Whether the file that keeps unreported decisions across a crash is passed too."""
    authority: HostCa | None = None
    attach: Attachment | None = None
    detach: list[str] = []
    """The ids of the sandboxes to stop serving."""


class GatewayReport(Model):
    """A gateway's reply to each completed request, with new egress decisions by sandbox id."""

    decisions: dict[str, list[EgressDecision]]


class DecisionBatch(GatewayReport):
    """Egress decisions that a worker forwards to the control plane."""

    host: str


class Nonced(Model):
    """A gateway's request to the control plane, or the reply, which repeats the nonce."""

    nonce: str


class CredentialRequest(Nonced):
    """A gateway's request for the credentials that one HTTP request should carry."""

    host: str
    port: int
    method: str
    path: str


class CredentialHeader(Model):
    """A header for the gateway to add. `id` and `name` identify the credential."""

    id: str
    name: str
    header: str
    content: str = Field(repr=False)
    secrets: list[str] = Field(repr=False)
    """The strings to mask in the response, so that the guest never sees them."""


class CredentialGrant(Nonced):
    """The reply to a `CredentialRequest`: headers to add, or an error in `refusal`."""

    headers: list[CredentialHeader] = []
    refusal: Problem | None = None
    retry_after: float | None = None
    is_masked: bool = False
    """Whether all the project's gateways mask these values. If not, no value is sent."""


class HeldRequest(Model):
    """What a gateway tells the control plane about a request that needs an approval."""

    method: str
    url: str
    headers: list[tuple[str, str]]
    credentials: list[str]
    body_start: str
    """In base64. It is longer than what is shown, so that a value at the cut can be masked."""
    body_bytes: int
    body_sha256: str
    rule: str
    seconds: float
    """How much longer the gateway will hold the request."""


class ApprovalPoll(Nonced):
    """A gateway's question whether a request is allowed. Each poll renews the approval's lease."""

    scope: str
    """A hash of the method, host and path, which is what an answer with `remember` allows."""
    approval_id: str | None = None
    """None asks only whether the scope is already allowed."""
    request: HeldRequest | None = None
    """Sent until the control plane has recorded the approval."""


class ApprovalOutcome(Nonced):
    """The reply to an `ApprovalPoll`."""

    status: ApprovalStatus | Literal["too_many"]
    approval_id: str | None = None
    is_remembered: bool = False


class SentValue(Model):
    """A credential value that was sent to one of `hosts`, any of which may echo the value."""

    format_version: Literal[1] = 1
    hosts: list[str]
    fingerprints: list[Fingerprint]


class SentValuesRequest(Nonced):
    """A gateway's request for the sent values that were recorded after the cursor `after`."""

    after: int


class SentValuesPage(Nonced):
    """One page of sent values. `cursor` is the next request's `after`."""

    values: list[SentValue]
    cursor: int
    is_last: bool
