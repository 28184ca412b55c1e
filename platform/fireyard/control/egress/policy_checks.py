"""Rejecting a network policy that is too wide, or that a gateway could not enforce."""

from ipaddress import IPv4Network

from fireyard.control.settings import ControlSettings
from fireyard.model.address_space import PLATFORM_RULE, AddressSpace, is_this_host
from fireyard.model.credentials import Binding, ports_of
from fireyard.model.destinations import Destination, parse_destination
from fireyard.model.egress_rules import EgressRules
from fireyard.model.errors import Code, ForbiddenError, InvalidRequestError
from fireyard.model.network import NetworkPolicy
from fireyard.model.policy_entries import expand, expand_passthrough
from fireyard.store.database import Database
from fireyard.store.egress import credentials
from fireyard.store.leadership import require_no_replica_older_than

_REQUEST_RULES_SINCE_SCHEMA = 23
_USE_A_TUNNEL = "To reach a server on your own machine, use `fireyard sandbox forward ID -R PORT`."


def require_within(ceiling: NetworkPolicy | None, policy: NetworkPolicy, field: str) -> None:
    """Raise if `policy` allows more than the organisation's maximum network policy."""
    if ceiling and (excess := EgressRules(ceiling).find_excess(policy)):
        detail = (
            f"{field}: {excess} is outside the organisation's maximum network policy. "
            "An admin can widen that policy with `fireyard org network ceiling`."
        )
        raise ForbiddenError(Code.ABOVE_NETWORK_CEILING, detail, field)


class PolicyChecks:
    """Checks each policy that a request sets."""

    def __init__(self, database: Database, settings: ControlSettings) -> None:
        self.space = AddressSpace(settings.egress_open, settings.egress_closed)
        self._database = database

    async def require_usable(
        self,
        policy: NetworkPolicy,
        ceiling: NetworkPolicy | None,
        *owner_ids: str,
        field: str = "network",
    ) -> None:
        """Raise unless the policy can work. `owner_ids` own the credentials that are in scope."""
        require_within(ceiling, policy, field)
        for entry in expand([*policy.allow, *policy.ask, *policy.passthrough]):
            if reason := self._find_bar(entry.destination):
                detail = f"{field}: `{entry.written}` can never work: {reason}. {_USE_A_TUNNEL}"
                raise InvalidRequestError(Code.INVALID_REQUEST, detail, field)
        if policy.passthrough:
            for credential in await credentials.list_owned_by(self._database, *owner_ids):
                _require_no_passthrough_to(credential, policy, field)
        if policy.needs_new_gateway:  # An older replica would drop `ask` as it read the policy.
            await require_no_replica_older_than(
                self._database, _REQUEST_RULES_SINCE_SCHEMA, "rules for requests"
            )

    def _find_bar(self, destination: Destination) -> str | None:
        if reason := self.space.find_total_bar(destination):
            return reason
        host = destination.host
        is_own = isinstance(host, IPv4Network) and host.num_addresses == 1 and is_this_host(host[0])
        return PLATFORM_RULE if is_own else None


def _require_no_passthrough_to(credential: Binding, policy: NetworkPolicy, field: str) -> None:
    for passed in expand_passthrough(policy.passthrough):
        for host in map(parse_destination, credential.hosts):
            if passed.destination.meets(host, ports_of(host)):
                detail = (
                    f"{field}: TLS to `{passed.written}` cannot pass through, because the gateway "
                    f"must mask the credential `{credential.name}` in that host's replies. "
                    "Move the name to `allow`."
                )
                raise InvalidRequestError(Code.INVALID_REQUEST, detail, field)
