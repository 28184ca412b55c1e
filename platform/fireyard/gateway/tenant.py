"""What all of one sandbox's connections have in common."""

from dataclasses import dataclass, field

from fireyard.gateway.allowance import Allowance
from fireyard.gateway.credentials import ControlLink, Credentials
from fireyard.gateway.identities import Identities, IdentityCache
from fireyard.gateway.journal import Attempt, Journal
from fireyard.gateway.memory import Memory
from fireyard.gateway.outside import Outside
from fireyard.gateway.poller import Poller
from fireyard.gateway.routing import Router
from fireyard.gateway.settings import GatewaySettings
from fireyard.gateway.share import Share
from fireyard.model import limits
from fireyard.model.gateway import EgressSettings


@dataclass
class Shared:
    """What all the sandboxes of one process have in common."""

    settings: GatewaySettings
    outside: Outside
    control: ControlLink
    journal: Journal
    poller: Poller = field(default_factory=Poller)
    identities: Identities | None = None


class Tenant:
    def __init__(self, sandbox_id: str, egress: EgressSettings, shared: Shared) -> None:
        settings = shared.settings
        self.id = sandbox_id
        self.shared = shared
        self.allowance = Allowance(settings.egress_mib_per_second * limits.MIB)
        self.memory = Memory(
            settings.egress_connections,
            on_refusal=lambda rule: shared.journal.note(
                sandbox_id, Attempt("tcp", "*"), False, rule
            ),
        )
        self.share = Share(self.allowance, self.memory, shared.poller)
        self.identity_cache = IdentityCache(self.memory)
        self.credentials = Credentials(sandbox_id, shared.control, self.share)
        self.requests_in_flight = 0
        self.configure(egress)

    def configure(self, egress: EgressSettings) -> None:
        self.router = Router(egress, self.shared.outside.space)
        self.credentials.configure(egress)

    def note(
        self, attempt: Attempt, is_allowed: bool, rule: str, credentials: tuple[str, ...] = ()
    ) -> None:
        self.shared.journal.note(self.id, attempt, is_allowed, rule, credentials)
