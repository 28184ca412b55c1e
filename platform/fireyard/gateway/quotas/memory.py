"""The account of the memory that one sandbox's traffic holds in the gateway.

Everything that is kept while the gateway waits, and whose size a guest or a remote host can choose,
has a `MemoryClaim`. A claim that would exceed the sandbox's limit raises, which ends only that
connection. Ordinary traffic stays below the limit, as nothing is read until it can be passed on.
"""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn, Self

from fireyard.model import limits

BULK_BYTES = limits.MIB
"""A connection that has carried this much gains from larger buffers."""

# The connection cap for which `limits.GATEWAY_MEMORY_BYTES` is enough.
_USUAL_CONNECTIONS = 256
# The share of the limit that is claimed. The rest covers settings, decisions and fragmentation.
_CLAIMED_SHARE = 7 / 8
_SPARE_DATA_BYTES = 4 * limits.MIB
_SPARE_MARGIN_BYTES = 6 * limits.MIB
_HANDSHAKE_MARGIN_BYTES = limits.MIB
_HANDSHAKE_RETRY_SECONDS = 0.02
_HANDSHAKE_WAIT_SECONDS = 5


class MemoryLimitError(OSError):
    """The sandbox's traffic would hold more memory than its limit."""


class MemoryAccount:
    """One sandbox's memory limit, and how much of the limit is claimed."""

    def __init__(
        self,
        connections: int = _USUAL_CONNECTIONS,
        on_denial: Callable[[str], None] = lambda rule: None,
    ) -> None:
        limit = limits.GATEWAY_MEMORY_BYTES * max(1, connections / _USUAL_CONNECTIONS)
        self.claimed = 0
        self.peak = 0
        self.rule = (
            f"the sandbox's connections hold {limit / limits.MIB:.0f} MiB of the gateway's memory, "
            "the limit. Close some connections"
        )
        self._claimable = int(limit * _CLAIMED_SHARE)
        self._data_bytes = 0
        self._handshake_bytes = 0
        self._handshake_turn = asyncio.Lock()
        self._on_denial = on_denial

    @property
    def has_spare(self) -> bool:
        """Whether traffic may use larger buffers than it needs, in order to go faster."""
        is_low = self.claimed < self._claimable - _SPARE_MARGIN_BYTES
        return is_low and self._data_bytes < _SPARE_DATA_BYTES

    @property
    def is_half_free(self) -> bool:
        """Whether less than half of the limit is claimed."""
        return self.claimed < self._claimable // 2

    def claim(self, size: int = 0, *, is_data: bool = False) -> "MemoryClaim":
        """Claim memory. `is_data` marks buffered traffic, as opposed to a connection's state."""
        claim = MemoryClaim(self._change_data if is_data else self._change)
        claim.resize(size)
        return claim

    async def claim_for_handshake(self, size: int) -> "MemoryClaim":
        """Wait for room, and claim it. Handshakes together take at most half of what is free.

        Raises `MemoryLimitError` if no room appears soon, and no other handshake can free any.
        """
        deadline = time.monotonic() + _HANDSHAKE_WAIT_SECONDS
        needed = size + _HANDSHAKE_MARGIN_BYTES
        async with self._handshake_turn:
            while self._claimable - self.claimed < needed + self._handshake_bytes:
                if not self._handshake_bytes and time.monotonic() > deadline:
                    self._deny()
                await asyncio.sleep(_HANDSHAKE_RETRY_SECONDS)
        claim = MemoryClaim(self._change_handshakes)
        claim.resize(size)
        return claim

    def _deny(self) -> NoReturn:
        self._on_denial(self.rule)
        raise MemoryLimitError(self.rule)

    def _change(self, growth: int) -> None:
        if growth > 0 and self.claimed + growth > self._claimable:
            self._deny()
        self.claimed += growth
        self.peak = max(self.peak, self.claimed)

    def _change_data(self, growth: int) -> None:
        self._change(growth)
        self._data_bytes += growth

    def _change_handshakes(self, growth: int) -> None:
        self._change(growth)
        self._handshake_bytes += growth


class MemoryClaim:
    """A number of bytes that counts against a sandbox's limit until the claim is released."""

    __slots__ = ("_change", "size")

    def __init__(self, change: Callable[[int], None]) -> None:
        self.size = 0
        self._change: Callable[[int], None] | None = change

    def resize(self, size: int) -> None:
        """Change the claim's size, or raise `MemoryLimitError`. Do nothing after `release`."""
        if self._change and size != self.size:
            self._change(size - self.size)
            self.size = size

    def release(self) -> None:
        """Return the claimed bytes to the account. A second call does nothing."""
        self.resize(0)
        self._change = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
