"""Replace credential values with asterisks in what a host sends back."""

import re
from array import array
from collections.abc import Awaitable, Callable, Iterable, Iterator

from ahocorasick_rs import BytesAhoCorasick

from fireyard.gateway.quotas.memory import MemoryAccount
from fireyard.gateway.quotas.rate_limiter import TrafficRateLimiter
from fireyard.model import limits
from fireyard.model.destinations import Destination, parse_destination
from fireyard.model.fingerprints import ANCHOR_LENGTHS, digest_of
from fireyard.model.gateway import SentValue

# Everything up to the last byte that occurs in no encoding of a credential.
_UP_TO_CONTROL_CHARACTER = re.compile(rb".*[\x00-\x1f]", re.DOTALL)
# Data is searched in slices, because every byte of it may start an anchor.
_SLICE_BYTES = 4 * limits.KIB
# Confirming a candidate costs about as much CPU time as relaying its length and this many bytes.
_CANDIDATE_BYTES = 512
_UNPAID_BYTES = 256 * limits.KIB


class FingerprintIndex:
    """The fingerprints of a project's values, arranged for one pass over a reply."""

    def __init__(self, values: Iterable[SentValue] = ()) -> None:
        self.longest = 0
        self._lengths: dict[bytes, frozenset[int]] = {}
        self._hosts: dict[bytes, tuple[Destination, ...]] = {}
        self._anchors = BytesAhoCorasick([])
        self.add(values)

    def add(self, values: Iterable[SentValue]) -> None:
        """Index more values. A fingerprint is a short prefix (the anchor), a length and a hash."""
        known_anchors = len(self._lengths)
        for value in values:
            hosts = tuple(map(parse_destination, value.hosts))
            for found in value.fingerprints:
                lengths = self._lengths.get(found.anchor, frozenset())
                self._lengths[found.anchor] = lengths | {found.length}
                earlier = self._hosts.get(found.digest)
                self._hosts[found.digest] = tuple({*earlier, *hosts}) if earlier else hosts
                self.longest = max(self.longest, found.length)
        if len(self._lengths) > known_anchors:
            self._anchors = BytesAhoCorasick(self._lengths)

    def candidates(self, data: bytes) -> Iterator[tuple[int, int]]:
        """Yield the start and end of each place where a value may be. An end may be past `data`."""
        for offset in range(0, len(data), _SLICE_BYTES):
            for start in self._find_anchors(data, offset):
                for size in ANCHOR_LENGTHS:
                    for length in self._lengths.get(data[start : start + size], ()):
                        yield start, start + length

    def is_value(self, candidate: bytes, host: str) -> bool:
        """Return whether the bytes are the value of a credential for `host`, on any port."""
        return any(hosts.holds(host) for hosts in self._hosts.get(digest_of(candidate), ()))

    def _find_anchors(self, data: bytes, offset: int) -> Iterable[int]:
        part = data[offset : offset + _SLICE_BYTES + ANCHOR_LENGTHS[-1] - 1]
        if not (matches := self._anchors.find_matches_as_indexes(part, overlapping=True)):
            return ()
        return array("I", sorted({offset + at for _, at, _ in matches if at < _SLICE_BYTES}))


class Mask:
    """Masks the values that have been sent to one host.

    `current_index` must return an index with every value that was sent before the call.
    """

    def __init__(
        self,
        host: str,
        index: FingerprintIndex,
        current_index: Callable[[], Awaitable[FingerprintIndex]],
        rate_limiter: TrafficRateLimiter,
        memory: MemoryAccount,
    ) -> None:
        self.index = index
        self.memory = memory
        self._host = host
        self._current_index = current_index
        self._rate_limiter = rate_limiter

    async def refresh(self, held_bytes: int = 0) -> None:
        """Learn every value that data received so far can contain. Call this before masking it.

        The call may wait for control, while the caller holds `held_bytes` of data.
        """
        with self.memory.claim(held_bytes, is_data=True):
            self.index = await self._current_index()

    async def redact(self, data: bytes) -> bytes:
        """Mask a whole message. The length is unchanged, so the message's framing stays valid."""
        index, redacted, unpaid = self.index, None, 0
        with self.memory.claim(is_data=True) as claim:
            for start, end in index.candidates(data):
                if end <= len(data) and index.is_value(data[start:end], self._host):
                    redacted = redacted or bytearray(data)
                    redacted[start:end] = b"*" * (end - start)
                self._rate_limiter.charge(cost := _CANDIDATE_BYTES + end - start)
                # Few candidates are paid for at the next read, when no data is held.
                if (unpaid := unpaid + cost) > _UNPAID_BYTES:
                    unpaid = 0
                    claim.resize(3 * len(data) + 4 * _SLICE_BYTES)
                    await self._rate_limiter.throttle()
        return bytes(redacted) if redacted else data

    async def find_unfinished(self, data: bytes) -> int:
        """Return the start of the first candidate that runs past `data`, or else `len(data)`."""
        for start, end in self.index.candidates(data):
            if end > len(data):
                return start
            await self._rate_limiter.spend(_CANDIDATE_BYTES)
        return len(data)


class MaskedStream:
    """Masks a value even if it is split between pieces. Use it as a context manager.

    How much `feed` holds back does not depend on how closely the data resembles a value.
    Otherwise a guest could use a host that echoes to guess the value a character at a time.
    """

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._claim = mask.memory.claim(is_data=True)
        self._tail = b""
        """The last bytes as they arrived, in which a value may have begun."""
        self._held = b""
        """The end of the tail that has not been passed on, with earlier values masked."""

    @property
    def is_holding(self) -> bool:
        """Whether some bytes are being held back."""
        return bool(self._held)

    async def feed(self, data: bytes) -> bytes:
        """Add data, and return the masked bytes that can no longer be part of an unseen value."""
        raw = self._tail + data
        redacted = await self._mask.redact(raw)
        # A value that began before the tail is no longer visible in `raw`.
        passed = len(self._tail) - len(self._held)
        held = _overlay(self._held, redacted[passed : len(self._tail)])
        unsent = held + redacted[len(self._tail) :]
        start = max(0, len(raw) - max(0, self._mask.index.longest - 1))
        if safe := _UP_TO_CONTROL_CHARACTER.match(raw, start):
            start = safe.end()
        self._tail = raw[start:]
        self._claim.resize(2 * len(self._tail))
        ready = max(0, len(unsent) - len(self._tail))
        self._held = unsent[ready:]
        return unsent[:ready]

    async def pause(self) -> bytes:
        """Return the held bytes up to where a value may have begun, when the host pauses."""
        in_doubt = len(self._tail) - await self._mask.find_unfinished(self._tail)
        ready = max(0, len(self._held) - in_doubt)
        released, self._held = self._held[:ready], self._held[ready:]
        return released

    def finish(self) -> bytes:
        """Return all the held bytes. Call this at the end of the message."""
        held, self._held, self._tail = self._held, b"", b""
        return held

    def __enter__(self) -> "MaskedStream":
        return self

    def __exit__(self, *_: object) -> None:
        self._claim.release()


def _overlay(first: bytes, second: bytes) -> bytes:
    """Merge two maskings of the same bytes."""
    if first == second or b"*" not in first:
        return second
    return bytes(ord("*") if a == ord("*") else b for a, b in zip(first, second, strict=True))
