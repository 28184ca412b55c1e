"""The size and the price of a simulated host."""

from typing import NamedTuple


class HostType(NamedTuple):
    """An EC2 instance type, as the AWS stack sets it up."""

    memory_mib: int
    """The memory that the stack gives to sandboxes, without overcommit."""
    price: float
    """US dollars an hour, on demand in us-east-1, as in docs/reference/aws.md."""


HOST_TYPES = {"m6id.metal": HostType(379_420, 7.594), "m8id.2xlarge": HostType(19_464, 0.522)}
"""The types of the supplied stacks."""

DEFAULT_SANDBOX_MIB = 512
"""The memory of a sandbox of the `base` template."""
DEFAULT_MAX_SANDBOXES = 1000
"""The default of a worker's FIREYARD_MAX_SANDBOXES."""
