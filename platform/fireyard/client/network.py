"""The arguments that describe network policies."""

from collections.abc import Sequence
from typing import TypedDict

from fireyard.model.network import Mode, NetworkPolicy


class NetworkOptions(TypedDict, total=False):
    """A network policy."""

    mode: Mode
    """`none` allows nothing, `allowlist` (the default) allows the entries of `allow`, and
    `internet` allows every public address.
    """
    allow: Sequence[str]
    """Host names, `*.wildcards`, addresses or CIDR ranges, each with an optional `:port`; rules for
    requests, such as `GET,HEAD api.example.com/v1`; or presets, such as `pypi` and `github:read`.
    """
    deny: Sequence[str]
    """Entries to deny, even if `allow` or the mode `internet` covers them."""
    ask: Sequence[str]
    """Entries whose requests are held until a person allows them. See `Client.approvals`."""
    ask_seconds: int
    """How long a held request waits for an answer. The default is 300."""
    passthrough: Sequence[str]
    """Names to allow without inspecting their TLS, for pinned certificates and mutual TLS."""


Network = NetworkOptions | NetworkPolicy


class OrganisationNetworkOptions(TypedDict, total=False):
    """An organisation's network policies. None removes a policy."""

    default: Network | None
    """The policy of sandboxes that are created without a policy."""
    ceiling: Network | None
    """The maximum network policy: no sandbox may reach more than this."""
