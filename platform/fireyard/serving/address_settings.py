"""The operator's changes to the addresses that sandboxes may reach.

Gateways enforce these settings. Control reads them to reject policy entries that could never work.
"""

from ipaddress import IPv4Network
from typing import Annotated

from pydantic import AfterValidator

from fireyard.model.address_space import check_openable
from fireyard.model.destinations import parse_destination
from fireyard.serving.settings import Listed, Settings

OpenRange = Annotated[IPv4Network, AfterValidator(check_openable)]
ClosedEntry = Annotated[str, AfterValidator(lambda entry: str(parse_destination(entry)))]


class AddressSettings(Settings):
    """The private ranges that are open, and the names and addresses that are the platform's."""

    egress_open: Listed[OpenRange] = []
    egress_closed: Listed[ClosedEntry] = []
