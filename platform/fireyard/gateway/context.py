"""The state that is shared by one sandbox's connections, and by one process's sandboxes."""

from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from fireyard.gateway.approvals import SandboxApprovals
from fireyard.gateway.control_client import ControlClient, SandboxLink
from fireyard.gateway.credentials.client import SandboxCredentials
from fireyard.gateway.credentials.sent_values import SentValues
from fireyard.gateway.inbound.certificates import CertificateIssuer, TlsContextCache
from fireyard.gateway.inbound.resolved_names import ResolvedNames
from fireyard.gateway.journal import Attempt, Journal
from fireyard.gateway.outbound.dialer import Dialer
from fireyard.gateway.quotas.memory import MemoryAccount
from fireyard.gateway.quotas.rate_limiter import TrafficRateLimiter
from fireyard.gateway.routing import Router
from fireyard.gateway.settings import GatewaySettings
from fireyard.gateway.transport.poller import Poller
from fireyard.gateway.transport.resources import SandboxResources
from fireyard.model import limits
from fireyard.model.gateway import EgressSettings


@dataclass
class SharedContext:
    """The settings and services that all the sandboxes of one process share."""

    settings: GatewaySettings
    dialer: Dialer
    control: ControlClient
    journal: Journal
    poller: Poller = field(default_factory=Poller)
    issuer: CertificateIssuer | None = None
    sent_values: WeakValueDictionary[str, SentValues] = field(default_factory=WeakValueDictionary)
    """The fingerprints of each project, which all of its sandboxes here share."""


class SandboxContext:
    """One sandbox's policy, credentials and limits, which all of its connections share."""

    def __init__(self, sandbox_id: str, egress: EgressSettings, shared: SharedContext) -> None:
        settings = shared.settings
        self.id = sandbox_id
        self.shared = shared
        self.rate_limiter = TrafficRateLimiter(settings.egress_mib_per_second * limits.MIB)
        self.memory = MemoryAccount(
            settings.egress_connections,
            on_denial=lambda rule: shared.journal.record(
                sandbox_id, Attempt("tcp", "*"), False, rule
            ),
        )
        self.resources = SandboxResources(self.rate_limiter, self.memory, shared.poller)
        self.tls_contexts = TlsContextCache(self.memory)
        self._link = SandboxLink(sandbox_id, shared.control)
        self.credentials = SandboxCredentials(self._link, self.resources)
        self.approvals = SandboxApprovals(self._link)
        self.names = ResolvedNames(shared.dialer, self.resources)
        self.requests_in_flight = 0
        self.configure(egress)

    def configure(self, egress: EgressSettings) -> None:
        """Apply new egress settings to all later decisions."""
        self.router = Router(egress, self.shared.dialer.space)
        self._link.configure(egress)
        project_id = egress.project_id or self.id
        self.credentials.configure(self.shared.sent_values.setdefault(project_id, SentValues()))

    def record_decision(
        self, attempt: Attempt, is_allowed: bool, rule: str, credentials: tuple[str, ...] = ()
    ) -> None:
        """Record an egress decision for this sandbox."""
        self.shared.journal.record(self.id, attempt, is_allowed, rule, credentials)
