"""Fingerprints, by which a gateway recognises a credential's value without holding the value."""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

from pydantic import ConfigDict, Field

from fireyard.model.fields import Model

ANCHOR_LENGTHS = (2, 3, 4)

_DIGEST_BYTES = 16
_MIN_BASE64_CHARACTERS = 12
# How Go's encoder, among others, writes these characters in JSON.
_HTML_SAFE_JSON = {ord(character): f"\\u{ord(character):04x}" for character in "<>&"}


class Fingerprint(Model):
    """Identifies one encoding of a secret value.

    A weak value could be guessed from its fingerprint, so fingerprints are stored encrypted.
    """

    model_config = ConfigDict(ser_json_bytes="hex", val_json_bytes="hex")

    anchor: bytes = Field(repr=False)
    """The first bytes, which a gateway searches for. The digest then confirms a match."""
    length: int
    digest: bytes = Field(repr=False)


def digest_of(encoded: bytes) -> bytes:
    """Hash one encoding of a value, for `Fingerprint.digest`."""
    return hashlib.blake2b(encoded, digest_size=_DIGEST_BYTES).digest()


def fingerprints_of(values: Iterable[str]) -> list[Fingerprint]:
    """Return a fingerprint for each common encoding of each value."""
    return [
        Fingerprint(anchor=encoded[:size], length=len(encoded), digest=digest_of(encoded))
        for encoded, size in dict(
            pair for value in values for pair in _encodings_with_anchor_lengths(value)
        ).items()
    ]


def _encodings_with_anchor_lengths(value: str) -> Iterator[tuple[bytes, int]]:
    # An anchor is less secret than the rest of a value, so a short value gets a short anchor.
    size = min(max(len(value) // 4, ANCHOR_LENGTHS[0]), ANCHOR_LENGTHS[-1])
    raw, in_json = value.encode(), json.dumps(value)[1:-1]
    for text in (
        value,
        *(in_json, in_json.replace("/", "\\/"), in_json.translate(_HTML_SAFE_JSON)),
        *(quote(value), quote(value, safe=""), quote_plus(value)),
        html.escape(value),
    ):
        yield text.encode(), size
    for text in (raw.hex(), raw.hex().upper()):
        yield text.encode(), ANCHOR_LENGTHS[-1]
    # In base64 a value has three forms, by its offset. Their ends depend on the bytes around it.
    for offset in range(3):
        whole_groups = raw[offset : offset + (len(raw) - offset) // 3 * 3]
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            if len(form := encode(whole_groups)) >= _MIN_BASE64_CHARACTERS:
                yield form, size
